//! What the cluster tests are written in.

mod api;
mod gpus;
mod model;
mod namespace;
mod pod;
mod second_node;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use api::{Api, client};
pub use gpus::{GKE_LIBRARIES, NodesGpus, SimulatedGpu};
pub use model::Model;
pub use namespace::{Namespace, SMOLLM2, TINY};
pub use plimsoll_tests::program::root as repository;
pub use pod::Pod;
pub use second_node::SecondNode;
use serde_json::Value;

pub const NODE: &str = "node-1";
pub const OPERATOR_NAMESPACE: &str = "plimsoll-system";
const PATIENCE: Duration = Duration::from_secs(180);

/// A copy of SmolLM2 that pods can read.
pub fn model_folder() -> PathBuf {
    std::env::var_os("PLIMSOLL_TEST_MODEL").expect("PLIMSOLL_TEST_MODEL is not set: run scripts/test-cluster").into()
}

/// Runs a program in the repository, and returns its output, or its complaint.
pub fn run(program: &str, args: &[&str], input: &str) -> Result<String, String> {
    let throwaway = std::env::var("CLUSTER_DIR").map(|folder| format!("{folder}/kubeconfig"));
    assert!(
        throwaway.is_ok() && throwaway == std::env::var("KUBECONFIG"),
        "these tests change the cluster, so they run only on the throwaway one: use scripts/test-cluster"
    );
    let mut command = Command::new(program);
    command.args(args).current_dir(repository()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    child.stdin.take().expect("it is piped").write_all(input.as_bytes()).expect("it reads its input");
    let output = child.wait_with_output().expect("it ends");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[track_caller]
pub fn kubectl(args: &[&str]) -> String {
    run("kubectl", args, "").unwrap_or_else(|complaint| panic!("kubectl {}: {complaint}", args.join(" ")))
}

/// Returns once the operator's pods have gone. The next operator has only what is stored to go by.
pub fn restart_operator() {
    let operator = "--selector=app.kubernetes.io/name=plimsoll-operator";
    let deleted = kubectl(&["delete", "pods", operator, "--namespace", OPERATOR_NAMESPACE, "--ignore-not-found"]);
    assert!(deleted.contains("deleted"), "no operator was found");
}

/// Polls until `check` passes. If it never does, its last error is the test's.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < PATIENCE, "after {PATIENCE:?}: {last}"),
        }
        // Each look starts a kubectl, which takes the processor from what is awaited.
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(400), Duration::from_secs(1)));
    }
}

/// Polls until what `read` gives satisfies `holds`.
#[track_caller]
pub fn until<T: std::fmt::Debug>(mut read: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    eventually(|| {
        let value = read();
        if holds(&value) { Ok(value) } else { Err(format!("it is still {value:#?}")) }
    })
}

/// The URL of a port at a pod's or a Service's address, which may be of either family.
#[track_caller]
pub fn url_at(address: &str, port: u16) -> String {
    format!("http://{}", SocketAddr::new(address.parse().expect("it has an address"), port))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}
