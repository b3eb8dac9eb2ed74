//! Races the CPU back end against llama-server, on two sizes of SmolLM2 and 2 threads. Run it on a quiet machine.
//! `ONLY` keeps the races whose titles have it, and `RUNS` says how often to run each. If `CHART` names a file, it
//! draws the smaller model's results there.
#![allow(clippy::unwrap_used)]

mod chart;
mod peer;
mod work;

use std::path::Path;

use plimsoll_checkpoint::read_model;
use plimsoll_cpu::Kernels;
use plimsoll_tests::bench::{Spread, seconds, with_endpoint};
use plimsoll_tests::models::{SMOLLM2, pulled, quantized_to_awq};
use plimsoll_tests::program::root;
use plimsoll_tests::server::{COMPLETIONS, Server, peak_memory};
use serde_json::json;

use crate::peer::Peer;
use crate::work::{Format, RACES, Work};

const THREADS: usize = 2;

/// How one kind of work went. The rates are in tokens each second.
struct Outcome {
    work: Work,
    ours: Spread,
    peers: Spread,
    /// From the best that the machine did between the runs.
    limit: f64,
    /// The most that each server had resident, in bytes.
    memory: [u64; 2],
}

impl Outcome {
    fn ratio(&self) -> f64 {
        self.ours.median / self.peers.median
    }
}

/// With no drafts: answers to random prompts repeat themselves, and looking them up would flatter the engine.
fn serve(folder: &Path, format: Format) -> Server {
    let quantize = if format == Format::Int8 { "--quantize int8" } else { "" };
    Server::serve(folder, &format!("--device cpu --threads {THREADS} --draft-tokens 0 {quantize}"))
}

/// The servers take turns, and the machine is measured between them, so that a slow minute slows all three.
fn race(work: Work, runs: usize) -> Outcome {
    let (folder, peer) = (pulled(work.model), Peer::start(&work));
    let (model, awq) =
        (&read_model(&folder).unwrap(), (work.format == Format::Int4).then(|| quantized_to_awq(&folder)));
    let server = serve(awq.as_ref().map_or(&folder, |awq| awq.path()), work.format);
    if work.format == Format::Half {
        assert_eq!(answer(&server.api), answer(&peer.api), "the two do not serve the same model");
    }
    let rate = |api| work.counted_tokens() / seconds(api, work.clients, work.prompt, work.output);
    let run = || {
        let speed = Kernels::best().speed(THREADS).unwrap();
        [rate(&server.api), rate(&peer.api), work.counted_tokens() / work.least_seconds(model, speed)]
    };
    let runs: Vec<[f64; 3]> = std::iter::repeat_with(run).take(runs).collect();
    let [ours, peers, limit] = [0, 1, 2].map(|column| runs.iter().map(|run| run[column]).collect::<Spread>());
    let memory = [peak_memory(server.process.pid()) + peak_memory(server.worker()), peak_memory(peer.process.pid())];
    Outcome { work, ours, peers, limit: limit.most, memory }
}

fn answer(api: &str) -> String {
    let request = json!({"prompt": "The three primary colours are", "max_tokens": 12, "temperature": 0});
    with_endpoint(api, async |endpoint| {
        endpoint.post(COMPLETIONS, request).await.unwrap()["choices"][0]["text"].to_string()
    })
}

fn print(outcome @ Outcome { work, ours, peers, limit, memory }: &Outcome) {
    let (ratio, target) = (outcome.ratio(), work.target);
    let [our_share, peers_share] = [ours, peers].map(|rate| 100.0 * rate.median / limit);
    let [our_memory, peers_memory] = memory.map(|bytes| bytes >> 20);
    println!(
        "\n{}, {work}: {ratio:.2} times llama-server, {} the target of {target}",
        work.model,
        if ratio < target { "BELOW" } else { "meeting" }
    );
    println!("  Plimsoll     {ours:>20} {our_share:>4.0}% of the limit {our_memory:>5} MiB at its peak");
    println!("  llama-server {peers:>20} {peers_share:>4.0}% of the limit {peers_memory:>5} MiB at its peak");
    println!("  the limit    {limit:>20.0}");
}

fn processor() -> String {
    let all = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| all.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()));
    format!("{} (family {})", field("model name").unwrap_or("?"), field("cpu family").unwrap_or("?"))
}

fn main() {
    let (kernels, only) = (Kernels::best(), std::env::var("ONLY").unwrap_or_default());
    let runs: usize = std::env::var("RUNS").map_or(9, |runs| runs.parse().expect("RUNS is a count"));
    let speed = kernels.speed(THREADS).unwrap();
    println!("{THREADS} threads of {}, with {}, which reach {speed}", processor(), kernels.name());
    println!("Rates are in tokens/s: the median of {runs} runs, and their range");

    let chosen = RACES.into_iter().filter(|work| format!("{}, {work}", work.model).contains(&only));
    let mut outcomes: Vec<Outcome> = chosen.map(|work| race(work, runs)).inspect(print).collect();
    if let Some(file) = std::env::var_os("CHART") {
        outcomes.retain(|outcome| outcome.work.model == SMOLLM2);
        std::fs::write(root().join(file), chart::draw(&outcomes)).unwrap();
    }
}
