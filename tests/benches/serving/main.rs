//! Races the CPU back end against llama-server and OpenVINO GenAI, on 2 threads. Run it on a quiet machine.
//! `ONLY` keeps the races whose titles have it, and `RUNS` says how often to run each. If `CHART` names a file, it
//! draws the smallest model's results there.
#![allow(clippy::unwrap_used)]

mod chart;
mod peer;
mod work;

use std::path::Path;

use plimsoll_checkpoint::read_model;
use plimsoll_cpu::Kernels;
use plimsoll_tests::bench::{Spread, seconds};
use plimsoll_tests::models::{SMOLLM2, pulled, quantized_to_awq};
use plimsoll_tests::program::root;
use plimsoll_tests::server::{Server, peak_memory};

use crate::peer::Peer;
use crate::work::{Format, RACES, Target, Work};

const THREADS: usize = 2;

/// How one kind of work went. The rates are in tokens each second.
struct Outcome {
    work: Work,
    /// Ours first, and then llama-server.
    entrants: Vec<Entrant>,
    /// From the best that the machine did before or after the runs.
    limit: f64,
}

struct Entrant {
    name: &'static str,
    rate: Spread,
    /// The most that it had resident, in bytes.
    memory: u64,
}

impl Outcome {
    fn fastest_peer(&self) -> &Entrant {
        self.entrants[1..].iter().max_by(|a, b| a.rate.median.total_cmp(&b.rate.median)).unwrap()
    }
}

/// With no drafts: answers to random prompts repeat themselves, and looking them up would flatter the engine.
fn serve(folder: &Path, work: &Work) -> Server {
    let quantize = if work.format == Format::Int8 { "--quantize int8" } else { "" };
    let cache = if work.model == SMOLLM2 { "" } else { "--kv-tokens 2048" };
    Server::serve(folder, &format!("--device cpu --threads {THREADS} --draft-tokens 0 {quantize} {cache}"))
}

/// We take turns with a peer, so that a slow minute slows both. The machine is measured before and after all the turns,
/// since the memory that this frees could slow whoever came next.
/// The peers come one after the other, since together they can take over 20 GiB.
fn race(work: Work, runs: usize) -> Outcome {
    let folder = pulled(work.model);
    let (model, awq) =
        (&read_model(&folder).unwrap(), (work.format == Format::Int4).then(|| quantized_to_awq(&folder)));
    let server = serve(awq.as_ref().map_or(&folder, |awq| awq.path()), &work);
    let (mut ours, tokens) = (Vec::new(), work.counted_tokens());
    let limit = || tokens / work.least_seconds(model, Kernels::best().speed(THREADS).unwrap());
    let limit_before = limit();
    let against = |mut peer: Peer| {
        if work.format == Format::Half {
            assert_eq!(peer::answer(&server.api), peer.answer, "{} does not serve the same model", peer.name);
        }
        let run = || {
            ours.push(tokens / seconds(&server.api, work.clients, work.prompt, work.output));
            tokens / peer.seconds(&work)
        };
        let rate = std::iter::repeat_with(run).take(runs).collect();
        Entrant { name: peer.name, rate, memory: peak_memory(peer.process.pid()) }
    };
    let mut entrants = Vec::from_iter(Peer::start_each(&work).map(against));
    let memory = peak_memory(server.process.pid()) + peak_memory(server.worker());
    entrants.insert(0, Entrant { name: "Plimsoll", rate: ours.into_iter().collect(), memory });
    Outcome { work, entrants, limit: limit_before.max(limit()) }
}

fn print(outcome @ Outcome { work, entrants, limit }: &Outcome) {
    let (peer, target) = match work.target {
        Target::OfLlama(target) => (&entrants[1], target),
        Target::OfFaster(target) => (outcome.fastest_peer(), target),
    };
    let ratio = entrants[0].rate.median / peer.rate.median;
    let verdict = if ratio < target { "BELOW" } else { "meeting" };
    println!("\n{}, {work}: {ratio:.2} times {}, {verdict} the target of {target}", work.model, peer.name);
    for Entrant { name, rate, memory } in entrants {
        let (share, memory) = (100.0 * rate.median / limit, memory >> 20);
        println!("  {name:<14} {rate:>20} {share:>4.0}% of the limit {memory:>5} MiB at its peak");
    }
    println!("  the limit      {limit:>20.0}");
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
