//! Times a start with the files cached, against reading them into fresh memory, and a worker's restart in mid-stream.
//! Run it on a quiet machine. `MODEL` names another model, and `RUNS` says how often to time each.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use plimsoll_tests::bench::report;
use plimsoll_tests::models::{SMOLLM2_LARGE, pulled};
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::server::{COMPLETIONS, Server, Signal, signal};
use serde_json::json;

fn main() {
    let runs: usize = std::env::var("RUNS").map_or(7, |runs| runs.parse().expect("RUNS is a count"));
    let model = std::env::var("MODEL").unwrap_or(SMOLLM2_LARGE.into());
    let folder = pulled(&model);
    let start = || {
        let flags = "serve --device cpu --threads 2 --draft-tokens 0 --max-context 2048 --kv-tokens 2048";
        let server = Server::start(plimsoll(flags).arg(&folder));
        while server.get("/health").0 != 200 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        server
    };
    println!("{model}, 2 threads");
    report("reading its weights into fresh memory", "ms", runs, || milliseconds(|| read_weights(&folder)).0);
    report("from start to ready", "ms", runs, || {
        let (time, mut server) = milliseconds(start);
        server.stop();
        time
    });

    let server = start();
    server.allow_faults();
    let request = json!({"prompt": "Once upon a time", "max_tokens": 40, "ignore_eos": true, "temperature": 0});
    report("from a kill to the next token", "ms", runs, || {
        let (worker, mut stream) = (server.worker(), server.stream(COMPLETIONS, &request));
        // Just after a token, so that the next is not on its way yet.
        stream.nth(3);
        signal(worker, Signal::KILL);
        let time = milliseconds(|| stream.next()).0;
        stream.for_each(drop);
        time
    });
}

fn read_weights(folder: &Path) -> Vec<Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|it| it.extension().is_some_and(|it| it == "safetensors")).map(|it| fs::read(it).unwrap()).collect()
}

fn milliseconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = black_box(work());
    (start.elapsed().as_secs_f64() * 1e3, result)
}
