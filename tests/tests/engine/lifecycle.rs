//! Starting, clients that leave, and orders to stop.

use std::process::Command;

use plimsoll_tests::models::{TIED, copy_of, smollm2, tiny};
use plimsoll_tests::pod::Pod;
use plimsoll_tests::program::{plimsoll, run, wrapped};
use plimsoll_tests::server::{COMPLETIONS, Server, Signal, anonymous_memory, idle_connections, probe, signal};
use serde_json::{Value, json};

fn long_request(max_tokens: usize) -> Value {
    json!({"prompt": "Once upon a time", "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 0})
}

#[test]
fn a_client_that_leaves_frees_its_work() {
    let server = Server::serve(smollm2(), "--kv-tokens 8192");
    let mut stream = server.stream(COMPLETIONS, &long_request(8000));
    stream.next().unwrap();
    assert_ne!(server.report()["kv"]["usedTokens"], 0);
    drop(stream);
    server.await_report("no KV is held", |report| report["kv"]["usedTokens"] == 0);
    assert!(server.admin("/metrics").1.contains("plimsoll_generations_total{outcome=\"cancelled\"} 1\n"));
}

#[test]
fn probes_are_answered_whatever_idle_connections_are_open_and_no_stream_is_cut() {
    let server = Server::serve(&tiny(TIED), "--stall-after 600");
    signal(server.worker(), Signal::STOP);
    let (stream, before) = (server.stream(COMPLETIONS, &long_request(20)), anonymous_memory(server.process.pid()));
    // More than either port keeps.
    let _idle = [idle_connections(&server.api, 3000), idle_connections(&server.admin, 1500)];
    let probes = [(&server.api, "/health"), (&server.admin, "/livez"), (&server.admin, "/readyz")];
    assert_eq!(probes.map(|(address, route)| probe(address, route)), [200; 3]);
    // With buffers, each of them would take up to 32 KiB.
    let taken = anonymous_memory(server.process.pid()).saturating_sub(before);
    assert!(taken < 10 << 20, "they take {taken} bytes");
    signal(server.worker(), Signal::CONT);
    assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "length");
}

#[test]
fn idle_connections_leave_files_to_start_a_process_with() {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -n 512 && exec "$0" "$@""#]);
    let server = Server::start(&mut wrapped(shell, plimsoll("serve").arg(tiny(TIED)))).ready();
    let _idle = [idle_connections(&server.api, 600), idle_connections(&server.admin, 600)];
    assert_eq!([probe(&server.api, "/health"), probe(&server.admin, "/readyz")], [200; 2]);
    assert_eq!(server.complete(&json!({"prompt": "a", "structured_outputs": {"regex": "b"}}))["text"], "b");
}

#[test]
fn sigterm_lets_open_requests_finish_and_leaves_no_worker() {
    let mut server = Server::serve(smollm2(), "--kv-tokens 512 --stall-after 600");
    let (worker, stream) = (server.worker(), server.stream(COMPLETIONS, &long_request(20)));
    signal(worker, Signal::STOP);
    signal(server.process.pid(), Signal::TERM);
    server.await_report("it drains", |report| report["state"] == "Draining");
    assert_eq!((server.get("/health").0, server.post(COMPLETIONS, &long_request(1)).0), (503, 503));
    signal(worker, Signal::CONT);
    assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "length");
    server.await_end(worker);
}

#[test]
fn a_sidecar_is_ready_only_while_it_has_a_worker_and_the_worker_goes_with_it() {
    let pod = Pod::start(&tiny(TIED), "");
    pod.sidecar.allow_faults();
    assert_eq!(pod.sidecar.admin("/livez").0, 200);
    assert_eq!(pod.sidecar.admin("/readyz"), (503, "not ready: it is waiting for the worker\n".into()));
    assert_eq!(pod.sidecar.post(COMPLETIONS, &long_request(1)).1["error"]["type"], "not_ready");

    let first = pod.start_engine();
    pod.await_state("Serving");
    drop(first);
    pod.await_state("Recovering");
    assert_eq!(pod.sidecar.admin("/readyz").0, 503);

    let _second = pod.start_engine();
    assert_eq!(pod.await_state("Serving")["restarts"], 1);
    pod.sidecar.complete(&long_request(1));
    let worker = pod.sidecar.worker();
    drop(pod);
    plimsoll_tests::eventually("the worker is gone", || std::fs::read_link(format!("/proc/{worker}/exe")).err());
}

#[test]
fn a_pods_worker_drains_on_sigterm() {
    let pod = Pod::start(smollm2(), "--kv-tokens 512");
    let mut worker = pod.start_engine();
    pod.await_state("Serving");
    let stream = pod.sidecar.stream(COMPLETIONS, &long_request(40));
    signal(worker.pid(), Signal::TERM);
    assert_eq!(stream.count(), 40);
    assert!(worker.exit().success());
}

#[test]
fn a_sidecar_reports_why_its_worker_cannot_start() {
    let pod = Pod::start(&tiny(TIED), "--host-memory 2Mi");
    pod.sidecar.allow_faults();
    let _engine = pod.start_engine();
    let report = pod.await_state("Failed");
    assert_eq!((&report["failure"]["reason"], &report["plan"]["fits"]), (&json!("HostMemoryTooSmall"), &json!(false)));
    let advice = |field: &str| report["failure"][field].as_str().unwrap().split_once("It fits with ").unwrap().1;
    assert!(advice("message").contains("--host-memory "), "{report}");
    assert!(advice("specMessage").contains("spec.resources.limits.memory: "), "{report}");
    assert!(pod.sidecar.admin("/readyz").1.contains("too little"));
}

#[test]
fn weights_that_give_no_token_are_never_ready() {
    let model = copy_of(TIED);
    let file = model.path().join("model.safetensors");
    let mut bytes = std::fs::read(&file).unwrap();
    bytes.iter_mut().rev().take(64).for_each(|byte| *byte = 0xff);
    std::fs::write(file, bytes).unwrap();
    run(plimsoll("serve --port 0 --admin-port 0").arg(model.path())).assert_refused(2, "its results are not finite");
}

#[test]
fn a_port_in_use_is_named() {
    let server = Server::serve(&tiny(TIED), "");
    let port = server.api.rsplit(':').next().unwrap();
    run(plimsoll(&format!("serve --admin-port 0 --port {port}")).arg(tiny(TIED)))
        .assert_refused(1, &format!("{port} (see"));
}
