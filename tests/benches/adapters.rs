//! Times a batch that mixes 8 LoRA adapters of rank 16 against the base alone, on SmolLM2-135M-Instruct and 2 threads.
//! Run it on a quiet machine. `RUNS` says how often to time each.
#![allow(clippy::unwrap_used)]

use plimsoll_tests::adapters::write_random;
use plimsoll_tests::bench::{Spread, decode_rate};
use plimsoll_tests::models::{SMOLLM2, smollm2};
use plimsoll_tests::server::Server;
use serde_json::json;

const ADAPTERS: u64 = 8;
const RANK: usize = 16;
const PROMPT: usize = 128;
const STEPS: usize = 24;

fn main() {
    let runs: usize = std::env::var("RUNS").map_or(5, |runs| runs.parse().expect("RUNS is a count"));
    let (folder, names) =
        (tempfile::tempdir().unwrap(), Vec::from_iter((0..ADAPTERS).map(|seed| format!("tuned-{seed}"))));
    let adapters = String::from_iter(names.iter().zip(0..).map(|(name, seed)| {
        write_random(smollm2(), &folder.path().join(name), RANK, seed);
        format!(" --adapter {name}={}", folder.path().join(name).display())
    }));
    let [base, adapted] = ["", &adapters].map(|flags| {
        Server::serve(smollm2(), &format!("--device cpu --threads 2 --draft-tokens 0 --kv-tokens 32768 {flags}"))
    });

    println!(
        "{SMOLLM2}, 2 threads, {ADAPTERS} adapters of rank {RANK} on every matrix: decode tokens/s in {runs} runs"
    );
    println!("{:<8}{:>8}{:>8}{:>22}", "streams", "base", "mixed", "ratio");
    for streams in [8, 32, 64] {
        let in_turn = |_| {
            let rate = |server, model| decode_rate(server, &vec![PROMPT; streams], &json!({"model": model}), STEPS);
            let [alone, mixed] = [rate(&base, None), rate(&adapted, Some(&names))];
            [alone, mixed, mixed / alone]
        };
        let figures = Vec::from_iter((0..runs).map(in_turn));
        let [alone, mixed, ratio] = [0, 1, 2].map(|column| Spread::from_iter(figures.iter().map(|run| run[column])));
        println!("{streams:<8}{:>8.0}{:>8.0}{ratio:>22}", alone.median, mixed.median);
    }
}
