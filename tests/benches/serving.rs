//! Times the CPU back end on SmolLM2-135M-Instruct and 2 threads. Run it on a quiet machine.
#![allow(clippy::unwrap_used)]

use std::time::Instant;

use plimsoll_tests::bench::{output_rate, prefill_rate, report};
use plimsoll_tests::models::{SMOLLM2, smollm2};
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::server::{Server, peak_memory};

const RUNS: usize = 5;

fn main() {
    smollm2();
    let serve = || Server::start(plimsoll("serve --device cpu --threads 2").arg(SMOLLM2)).ready();
    println!("{SMOLLM2}, 2 threads: the median of {RUNS} runs, and their range");
    report("start to ready, model cached", "s", RUNS, || {
        let (start, _server) = (Instant::now(), serve());
        start.elapsed().as_secs_f64()
    });

    let server = serve();
    output_rate(&server, 1, 8, 128, RUNS);
    prefill_rate(&server, 1024, RUNS);
    output_rate(&server, 16, 128, 64, RUNS);
    output_rate(&server, 64, 32, 32, RUNS);

    let planned = server.report()["plan"]["host"]["totalBytes"].as_u64().unwrap();
    let peak = peak_memory(server.process.pid()) + peak_memory(server.worker());
    println!("peak memory of both halves: {} MiB, of {} MiB planned", peak >> 20, planned >> 20);
}
