//! What the benchmarks have in common: they time a server from outside, over HTTP.

use plimsoll_client::Endpoint;
use plimsoll_client::bench::{Bench, Workload};

use crate::PATIENCE;
use crate::server::Server;

/// Measures `runs` times, prints the median and the range, and returns the median.
pub fn report(what: &str, unit: &str, runs: usize, measure: impl FnMut() -> f64) -> f64 {
    let mut figures: Vec<f64> = std::iter::repeat_with(measure).take(runs).collect();
    figures.sort_by(f64::total_cmp);
    let digits = if figures[0] < 10.0 { 2 } else { 0 };
    let [least, median, most] = [0, runs / 2, runs - 1].map(|run| format!("{:.digits$}", figures[run]));
    println!("{what:<34}{median:>7} {unit:<17}({least} to {most})");
    figures[runs / 2]
}

/// Output tokens each second, with `clients` streams at once. The time includes their prompts.
pub fn output_rate(server: &Server, clients: usize, prompt: usize, output: usize, runs: usize) -> f64 {
    let what = format!("{clients} at once, {prompt} in, {output} out");
    report(&what, "tokens/s", runs, || (clients * output) as f64 / seconds(server, clients, prompt, output))
}

/// Prompt tokens each second.
pub fn prefill_rate(server: &Server, prompt: usize, runs: usize) -> f64 {
    report(&format!("prefill of {prompt}"), "prompt tokens/s", runs, || prompt as f64 / seconds(server, 1, prompt, 1))
}

/// One batch of `plimsoll bench`.
fn seconds(server: &Server, clients: usize, prompt: usize, output: usize) -> f64 {
    let workload = Workload {
        sequence_length: prompt,
        decode_length: output,
        batch_size: clients,
        requests: clients,
        request_rate: None,
    };
    let summary = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let endpoint = Endpoint::open(server.api.parse().unwrap(), None, None, PATIENCE).await.unwrap();
        Bench::prepare(&endpoint).await.unwrap().run(workload, &|_| {}).await
    });
    assert!(summary.failed == 0 && summary.warnings.is_empty(), "{summary}");
    summary.seconds
}
