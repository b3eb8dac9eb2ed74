//! On the machine's GPU: memory planned beside measured, and the speed of the 8B shape beside the card's own limits.
//! `scripts/gpu-check` runs it.
#![allow(clippy::unwrap_used)]

use plimsoll_checkpoint::ModelConfig;
use plimsoll_cuda::{Gpu, Probed, Speed};
use plimsoll_plan::{Bytes, Item, Plan};
use plimsoll_tests::bench::{output_rate, prefill_rate};
use plimsoll_tests::program::{plimsoll, root, run};
use plimsoll_tests::server::{Server, peak_memory};

/// The second is for cards that cannot hold the first.
const SHAPES: [&str; 2] = ["tests/models/llama-3-8b-instruct", "tests/models/yi-6b-200k"];
const MOST_CLIENTS: usize = 256;
/// Random weights soon repeat themselves, and drafts would then hide what a step takes.
const FLAGS: &str = "--random-weights --draft-tokens 0";

fn print_memory(plan: &Plan, worker_peak: Bytes) {
    let (device, measured) = (plan.device.as_ref().unwrap(), plan.measured.as_ref().unwrap());
    let row = |what: &str, planned: String, measured: String| println!("{what:<34}{planned:>12}{measured:>12}");
    row("", "planned".into(), "measured".into());
    let allowance = measured.planned_runtime_bytes - measured.margin_bytes;
    row("driver, libraries and graphs", allowance.to_string(), measured.runtime_bytes.to_string());
    row("KV cache, in tokens", measured.planned_kv_tokens.to_string(), plan.limits.kv_tokens.to_string());
    row("the worker's host memory", plan.worker_bytes().to_string(), worker_peak.to_string());
    println!(
        "In all {} of the card's {}, with {} of weights",
        device.total_bytes,
        device.budget_bytes,
        device.item(Item::Weights)
    );
}

/// On the most cards that can share it, if there are several.
fn share(model: &str) {
    let divides = |gpus: &usize| run(plimsoll(&format!("plan --gpus {gpus}")).arg(model)).code == 0;
    let mut there = [8, 4, 2].into_iter().filter(|&gpus| Probed::find_several(gpus).is_ok());
    let Some(gpus) = there.find(divides) else { return println!("SKIPPED: sharing it needs several cards") };
    println!("On {gpus} GPUs");
    let mut server = Server::start(plimsoll(&format!("serve --gpus {gpus} {FLAGS}")).arg(model)).ready();
    let plan: Plan = serde_json::from_value(server.report()["plan"].take()).unwrap();
    output_rate(&server, 1, 8, 256, 3);
    prefill_rate(&server, 4096.min(plan.limits.max_context.0 - 1), 3);
    let worker_peak = Bytes(peak_memory(server.worker()));
    print_memory(&plan, worker_peak);
    server.stop();
    assert!(worker_peak <= plan.worker_bytes(), "on {gpus} GPUs, the worker took more host memory than was planned");
}

fn main() {
    let model = SHAPES.into_iter().find(|shape| run(plimsoll("plan --device cuda").arg(shape)).code == 0);
    let model =
        model.expect("no GPU with room for the 8B or the 6B shape was found: see `plimsoll plan --device cuda`");
    println!("{model}, with random weights");
    let mut server = Server::start(plimsoll(&format!("serve --device cuda {FLAGS}")).arg(model)).ready();
    let plan: Plan = serde_json::from_value(server.report()["plan"].take()).unwrap();

    let one_stream = output_rate(&server, 1, 8, 256, 3);
    let prefill = prefill_rate(&server, 4096.min(plan.limits.max_context.0 - 1), 3);
    output_rate(&server, (plan.limits.kv_tokens.0 / 2000).clamp(1, MOST_CLIENTS), 1000, 1000, 1);
    let worker_peak = Bytes(peak_memory(server.worker()));
    print_memory(&plan, worker_peak);
    server.stop();
    share(model);

    let gpu = Gpu::open().unwrap();
    let speed = Speed::measure(&gpu).unwrap();
    // A token reads every weight but the embedding table. A prompt's tokens skip the head too.
    let shape = ModelConfig::read(&root().join(model)).unwrap().shape;
    let [decoded, prefilled] = [1, 2].map(|tables| (shape.parameters() - tables * shape.vocab * shape.hidden) as f64);
    println!("{gpu}: {speed}");
    println!(
        "One stream reaches {:.0}% of that bandwidth",
        100.0 * one_stream * 2.0 * decoded / speed.bytes_per_second
    );
    println!("Prefill reaches {:.0}% of that GEMM rate", 100.0 * prefill * 2.0 * prefilled / speed.flops);
    assert!(worker_peak <= plan.worker_bytes(), "the worker took more host memory than was planned");
}
