//! The card's limits, and the targets that follow from them.

use std::process::Command;

use plimsoll_checkpoint::read_model;
use plimsoll_cuda::{Gpu, Speed};
use plimsoll_model::Model;
use plimsoll_tests::gpu::is_small;
use plimsoll_tests::models::LLAMA_8B;
use plimsoll_tests::program::{root, run};

use crate::figures::Workload;

/// The flag that makes this program print the card's limits.
pub const MEASURE: &str = "--measure-limits";
/// The limits of the H100 SXM that the targets were set for.
const H100: Speed = Speed { bytes_per_second: 3.0e12, flops: 790e12 };

/// A rate in tokens each second, for Llama-3-8B in bf16 on that H100.
pub struct Target(Workload, f64);

pub const ONE_STREAM: Target = Target(Workload { streams: 1, prompt: 8, output: 256 }, 185.0);
pub const MANY_STREAMS: Target = Target(Workload { streams: 256, prompt: 1000, output: 1000 }, 8500.0);
pub const PREFILL: Target = Target(Workload { streams: 1, prompt: 4096, output: 1 }, 40_000.0);

impl Target {
    pub fn workload(&self) -> Workload {
        self.0
    }

    /// The same share of the ceiling, for what really ran.
    pub fn scaled(&self, model: &Model, workload: Workload, card: Speed) -> f64 {
        let llama = read_model(&root().join(LLAMA_8B)).unwrap();
        self.1 / ceiling(&llama, self.0, H100) * ceiling(model, workload, card)
    }
}

/// The rate if each step took only as long as its bytes or its arithmetic, whichever is longer, all in 16 bits.
fn ceiling(model: &Model, workload: Workload, card: Speed) -> f64 {
    let [streams, prompt, output] = [workload.streams, workload.prompt, workload.output].map(|count| count as f64);
    let (head, program) = ((model.vocab * model.hidden) as f64, model.program());
    let layers = program.weight_counts().all as f64 - head * if model.tied_embeddings { 1.0 } else { 2.0 };
    let seconds = |bytes: f64, flops: f64| (bytes / card.bytes_per_second).max(flops / card.flops);
    let attention = 4.0 * (program.cache.layers * program.cache.heads[0].query_width()) as f64;
    let cached = 4.0 * (program.cache.layers * program.cache.heads[0].kv_width()) as f64;

    let prefill = seconds(2.0 * (layers + head), streams * prompt * (2.0 * layers + attention * prompt / 2.0));
    let keys = streams * (prompt + output / 2.0);
    let step = seconds(2.0 * (layers + head) + cached * keys, 2.0 * streams * (layers + head) + attention * keys);
    workload.tokens() / (prefill + (output - 1.0) * step)
}

/// In a process of its own, since a context in this one would take memory from the server.
pub fn measure() -> Speed {
    let mut child = Command::new(std::env::current_exe().unwrap());
    // The simulator would take days over the large GEMM.
    child.arg(MEASURE).envs(is_small().then_some(("SIMULATED_GPU_SKIP_ARITHMETIC", "1")));
    let [bytes_per_second, flops] = serde_json::from_str(&run(&mut child).success()).unwrap();
    Speed { bytes_per_second, flops }
}

pub fn measure_here() {
    let speed = Speed::measure(&Gpu::open().unwrap()).unwrap();
    println!("{:?}", [speed.bytes_per_second, speed.flops]);
}
