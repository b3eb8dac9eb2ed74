//! Streams through the gateway outlive their pods.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use plimsoll_tests::models::merged;
use plimsoll_tests::server::Signal;
use serde_json::json;

use crate::gateway::url_of;
use crate::harness::{Api, Namespace, Pod, SecondNode, TINY, until};

const STREAMS: usize = 200;
const TOKENS: u32 = 300;

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn streams_keep_their_text_through_a_lost_node_a_forced_delete_a_short_grace_and_a_killed_sidecar() {
    let namespace = Namespace::with_tiny("resume");
    let (limits, node) = (json!({"threads": 1, "draftTokens": 0}), SecondNode::join("localhost/plimsoll:dev"));
    let pod = merged(node.preferred(), &json!({"terminationGracePeriodSeconds": 6}));
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "limits": limits, "pod": pod}));
    model.serves();
    let api = Api::new(url_of(&model), "chat");
    let wanted = Vec::from_iter(api.stream(TOKENS));
    let delete = |pod: &Pod, flags: &[&str]| _ = namespace.kubectl(&[&["delete", "pod", &pod.name], flags].concat());
    let faults: [&dyn Fn(&Pod); 4] = [
        &|pod| {
            assert!(node.runs(&pod.get()));
            node.cut_off();
            // Kubernetes would do so in 5 minutes. No kubelet hears of it, so the streams' connections stay open.
            delete(pod, &["--wait=false"]);
        },
        &|pod| delete(pod, &["--force", "--grace-period=0"]),
        &|pod| delete(pod, &[]),
        &|pod| pod.cgroup("sidecar").signal_first(Signal::KILL),
    ];

    let counts = [const { AtomicUsize::new(0) }; STREAMS];
    let progress = || counts.each_ref().map(|count| count.load(Relaxed));
    thread::scope(|scope| {
        let (mut engine, mut before) = (model.pod().cgroup("engine"), progress());
        for count in &counts {
            scope.spawn(|| {
                assert_eq!(Vec::from_iter(api.stream(TOKENS).inspect(|_| _ = count.fetch_add(1, Relaxed))), wanted)
            });
        }
        for (index, fault) in faults.iter().enumerate() {
            // With one replica, and its worker stopped, each fault meets streams that are under way.
            let has_moved = |(now, then): (usize, usize)| now > then || now == wanted.len();
            plimsoll_tests::eventually("all have gone on", || {
                progress().into_iter().zip(before).all(has_moved).then_some(())
            });
            engine.signal_worker(Signal::STOP);
            let pod = model.pod();
            assert!(progress().iter().any(|&count| count < wanted.len()), "all have ended before fault {index}");
            fault(&pod);
            before = progress();
            if index + 1 < faults.len() {
                let name =
                    until(|| model.pod_names().into_iter().find(|name| *name != pod.name), Option::is_some).unwrap();
                engine = Pod { namespace: &namespace, name }.cgroup("engine");
            }
        }
    });
}
