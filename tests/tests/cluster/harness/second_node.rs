//! A node for one test, in a network namespace of its own.

use std::process::Command;

use plimsoll_tests::program::{root, run};
use serde_json::{Value, json};

const NAME: &str = "node-2";

/// Dropping it stops it.
pub struct SecondNode;

fn cluster(folder: &str, args: &[&str]) -> Command {
    let mut command = Command::new(root().join("scripts/cluster"));
    command.env("CLUSTER_DIR", format!("{}/{folder}", std::env::var("CLUSTER_DIR").expect("it is set"))).args(args);
    command
}

impl SecondNode {
    /// It can run the engine's `image`.
    pub fn join(image: &str) -> Self {
        let node = Self;
        run(&mut cluster("", &["join", image])).success();
        node
    }

    /// A `spec.pod` that goes to it while it takes pods, and otherwise to the first node.
    pub fn preferred(&self) -> Value {
        let here = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}]});
        let nodes = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": here}]});
        json!({"affinity": {"nodeAffinity": nodes}, "tolerations": [{"key": "spare", "operator": "Exists"}]})
    }

    pub fn runs(&self, pod: &Value) -> bool {
        pod["spec"]["nodeName"] == NAME
    }

    /// Nobody is told, and it takes no more pods.
    pub fn cut_off(&self) {
        super::kubectl(&["cordon", NAME]);
        run(&mut cluster(NAME, &["exec", "ip", "link", "set", "node0", "down"])).success();
    }
}

impl Drop for SecondNode {
    fn drop(&mut self) {
        _ = cluster(NAME, &["down"]).status();
        _ = super::run("kubectl", &["delete", "node", NAME], "");
    }
}
