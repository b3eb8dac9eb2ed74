//! What a sidecar does once a worker says that its GPU computes wrongly. Most tests play the keeper and that worker.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use plimsoll_protocol::{Exit, Failure, FromKeeper, Reason, ToKeeper, ToSidecar, ToWorker, VERSION, frame};
use plimsoll_tests::eventually;
use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use plimsoll_tests::pod::Pod;
use plimsoll_tests::server::{COMPLETIONS, Server, Signal, signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::request;

const WRONG: &str = "the kernel rms_norm gave a wrong result";

struct Socket(UnixStream);

impl Socket {
    fn open(pod: &Pod, hello: &impl Serialize) -> Self {
        let path = pod.engine().get_args().last().unwrap().to_owned();
        let mut socket = Self(eventually("the sidecar listens", || UnixStream::connect(&path).ok()));
        socket.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.send(hello);
        socket
    }

    fn send(&mut self, message: &impl Serialize) {
        let mut buffer = Vec::new();
        frame::encode(message, &mut buffer).unwrap();
        self.0.write_all(&buffer).unwrap();
    }

    fn receive<T: DeserializeOwned>(&mut self) -> T {
        frame::read(&mut self.0, &mut Vec::new()).unwrap()
    }
}

fn keeper(pod: &Pod) -> Socket {
    Socket::open(pod, &FromKeeper::Hello { version: VERSION })
}

/// Runs one worker, which fails its self-test. Returns its keeper.
fn fail_self_test(pod: &Pod) -> Socket {
    let mut keeper = keeper(pod);
    assert_eq!(keeper.receive::<ToKeeper>(), ToKeeper::Start);
    let mut worker = Socket::open(pod, &ToSidecar::Hello { version: VERSION, pid: 1 });
    assert!(matches!(worker.receive(), ToWorker::Load(_)));
    worker.send(&ToSidecar::Failed(Failure::new(Reason::DeviceSelfTestFailed, WRONG)));
    assert!(matches!(keeper.receive(), ToKeeper::End { .. }));
    keeper.send(&FromKeeper::Ended(Exit { description: "it exited".into(), was_oom_killed: false }));
    keeper
}

#[track_caller]
fn assert_refuses(pod: &Pod) {
    let report = pod.await_state("Failed");
    assert_eq!((&report["failure"]["reason"], &report["beyondRepair"]), (&json!("DeviceSelfTestFailed"), &json!(null)));
    let (probe, (status, refusal)) = (pod.sidecar.admin("/readyz"), pod.sidecar.post(COMPLETIONS, &request("a", 1)));
    assert!(probe.0 == 503 && probe.1.contains(WRONG), "{probe:?}");
    assert!(status == 503 && refusal["error"]["message"].as_str().unwrap().contains(WRONG), "{refusal}");
}

#[test]
fn the_pod_refuses_requests_and_starts_no_other_worker_even_for_a_new_container() {
    let pod = Pod::start(&tiny(LLAMA3_ROPE), "");
    let mut first = fail_self_test(&pod);
    assert_refuses(&pod);

    // Any other failure is tried again after half a second.
    first.0.set_read_timeout(Some(Duration::from_millis(1500))).unwrap();
    assert!(frame::read::<ToKeeper>(&mut first.0, &mut Vec::new()).is_err());
    first.send(&FromKeeper::ToldToStop);
    first.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(first.receive::<ToKeeper>(), ToKeeper::Dismiss);
    drop(first);

    let mut second = keeper(&pod);
    assert_refuses(&pod);
    second.send(&FromKeeper::ToldToStop);
    assert_eq!(second.receive::<ToKeeper>(), ToKeeper::Dismiss);
}

#[test]
fn requests_that_were_held_for_the_worker_end_at_once_with_its_words() {
    let pod = Pod::start(&tiny(LLAMA3_ROPE), "--device cpu");
    pod.sidecar.allow_faults();
    let engine = pod.start_engine();
    pod.await_state("Serving");
    signal(pod.sidecar.worker(), Signal::STOP);
    let stream = pod.sidecar.stream(COMPLETIONS, &request("a", 50));
    drop(engine);
    pod.sidecar.await_report("it is held", |report| report["heldRequests"] == 1);

    let _keeper = fail_self_test(&pod);
    let error = stream.last().unwrap()["error"].take();
    assert!(error["type"] == "worker_died" && error["message"].as_str().unwrap().contains(WRONG), "{error}");
    assert_refuses(&pod);
}

#[test]
fn a_variant_that_was_wrong_once_does_not_come_back_with_the_next_worker() {
    let gpu = Gpu::new("");
    gpu.inject("wrong-result=attend_decode_rope");
    let server = Server::start(&mut gpu.command(&tiny(LLAMA3_ROPE), "--max-sequences 2 --max-step-tokens 16"));
    server.allow_faults();
    let server = server.ready();
    let first = server.report()["kernels"].take();
    assert_eq!(first["failed"], json!(["attend_decode_rope"]));

    gpu.inject("");
    signal(server.worker(), Signal::KILL);
    let again = server.await_report("it serves again", |it| it["restarts"] == 1 && it["state"] == "Serving");
    assert_eq!((&again["kernels"]["warnings"], &again["kernels"]["choices"]), (&first["warnings"], &first["choices"]));
}

#[test]
fn a_keeper_that_went_before_it_was_met_is_passed_over() {
    let pod = Pod::start(&tiny(LLAMA3_ROPE), "");
    let path = std::path::PathBuf::from(pod.engine().get_args().last().unwrap());
    eventually("the sidecar listens", || path.exists().then_some(()));
    // They queue while the sidecar cannot meet them.
    signal(pod.sidecar.process.pid(), Signal::STOP);
    drop(keeper(&pod));
    let mut last = keeper(&pod);
    signal(pod.sidecar.process.pid(), Signal::CONT);
    assert_eq!(last.receive::<ToKeeper>(), ToKeeper::Start);
}
