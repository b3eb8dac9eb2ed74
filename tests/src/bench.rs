//! What the benchmarks have in common: they time a server from outside, over HTTP.

use std::fmt;

use plimsoll_client::Endpoint;
use plimsoll_client::bench::{Bench, Workload};

use crate::PATIENCE;
use crate::server::Server;

/// What some runs gave.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(figures: I) -> Self {
        let mut figures = Vec::from_iter(figures);
        figures.sort_by(f64::total_cmp);
        Self { least: figures[0], median: figures[figures.len() / 2], most: figures[figures.len() - 1] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { least, median, most }, digits) = (self, if self.least < 10.0 { 2 } else { 0 });
        f.pad(&format!("{median:.digits$} ({least:.digits$} to {most:.digits$})"))
    }
}

/// Measures `runs` times, prints the median and the range, and returns the median.
pub fn report(what: &str, unit: &str, runs: usize, measure: impl FnMut() -> f64) -> f64 {
    let spread: Spread = std::iter::repeat_with(measure).take(runs).collect();
    println!("{what:<34}{spread:>24} {unit}");
    spread.median
}

/// Output tokens each second, with `clients` streams at once. The time includes their prompts.
pub fn output_rate(server: &Server, clients: usize, prompt: usize, output: usize, runs: usize) -> f64 {
    let what = format!("{clients} at once, {prompt} in, {output} out");
    report(&what, "tokens/s", runs, || (clients * output) as f64 / seconds(&server.api, clients, prompt, output))
}

/// Prompt tokens each second.
pub fn prefill_rate(server: &Server, prompt: usize, runs: usize) -> f64 {
    report(&format!("prefill of {prompt}"), "prompt tokens/s", runs, || {
        prompt as f64 / seconds(&server.api, 1, prompt, 1)
    })
}

/// What `ask` gets from the server at `api`, which need not be ours.
pub fn with_endpoint<T>(api: &str, ask: impl AsyncFnOnce(&Endpoint) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { ask(&Endpoint::open(api.parse().unwrap(), None, None, PATIENCE).await.unwrap()).await })
}

/// The time of one batch of `plimsoll bench`, all of whose tokens must have been read and generated.
pub fn seconds(api: &str, clients: usize, prompt: usize, output: usize) -> f64 {
    let workload = Workload {
        sequence_length: prompt,
        decode_length: output,
        batch_size: clients,
        requests: clients,
        request_rate: None,
    };
    let summary =
        with_endpoint(api, async |endpoint| Bench::prepare(endpoint).await.unwrap().run(workload, &|_| {}).await);
    assert!(summary.failed == 0 && summary.warnings.is_empty(), "{summary}");
    summary.seconds
}
