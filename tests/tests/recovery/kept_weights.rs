//! On the CPU, the weights outlive their worker.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use plimsoll_tests::models::{TIED, copy_of, smollm2, tiny};
use plimsoll_tests::program::{plimsoll, wrapped};
use plimsoll_tests::server::{COMPLETIONS, Server, Signal, signal};
use serde_json::{Value, json};

use crate::await_worker;

fn scores(server: &Server) -> Value {
    let request = json!({"prompt": "The tide comes in", "max_tokens": 4, "temperature": 0, "logprobs": 2});
    server.answer(COMPLETIONS, &request)["choices"].take()
}

/// Returns how much the next worker has read.
fn restart(server: &Server) -> u64 {
    let restarts = server.report()["restarts"].as_u64().unwrap();
    signal(server.worker(), Signal::KILL);
    await_worker(server, restarts + 1);
    plimsoll_host::process_usage(server.worker()).unwrap().read.0
}

#[test]
fn the_next_worker_reads_none_unless_one_bit_of_them_has_changed() {
    let (server, size) = (Server::serve(smollm2(), "--kv-tokens 1024"), 269_000_000);
    server.allow_faults();
    let wanted = scores(&server);
    assert!(restart(&server) < size / 10);
    assert_eq!(scores(&server), wanted);

    let environment = fs::read_to_string(format!("/proc/{}/environ", server.worker())).unwrap();
    let path = environment.split('\0').find_map(|it| it.strip_prefix("PLIMSOLL_KEPT_WEIGHTS=")).unwrap();
    let (kept, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    kept.read_exact_at(&mut byte, size / 2).and_then(|()| kept.write_all_at(&[byte[0] ^ 1], size / 2)).unwrap();
    assert!(restart(&server) > size && server.process.log().contains("the kept weights are damaged"));
    assert!(restart(&server) < size / 10);
    assert_eq!(scores(&server), wanted);
}

#[test]
fn files_that_have_been_written_since_are_read_again() {
    let model = copy_of(TIED);
    let server = Server::serve(model.path(), "");
    server.allow_faults();
    let (before, path) = (scores(&server), model.path().join("model.safetensors"));
    let mut weights = fs::read(&path).unwrap();
    let half = weights.len() / 2;
    weights[half..].fill(0x2c);
    fs::write(path, weights).unwrap();
    restart(&server);
    assert_eq!(scores(&server), scores(&Server::serve(model.path(), "")));
    assert_ne!(scores(&server), before);
}

#[test]
fn another_build_of_the_program_reads_them_again() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("plimsoll");
    // By a child, so that no other test's fork inherits the file while it is open for writing.
    let install =
        || assert!(Command::new("install").arg(plimsoll("").get_program()).arg(&program).status().unwrap().success());
    install();
    let server = Server::start(Command::new(&program).args(["serve", "--device=cpu"]).arg(tiny(TIED))).ready();
    server.allow_faults();
    install();
    restart(&server);
    assert!(server.process.log().contains("of another build"));
}

#[test]
fn a_limit_on_the_size_of_files_does_not_stop_a_start() {
    let mut limited = Command::new("prlimit");
    limited.arg("--fsize=100000");
    let server = Server::start(&mut wrapped(limited, plimsoll("serve --kv-tokens 512").arg(smollm2()))).ready();
    assert!(scores(&server)[0]["text"].is_string() && server.process.log().contains("will not outlive"));
}
