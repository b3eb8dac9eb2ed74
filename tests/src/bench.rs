//! What the benchmarks have in common: they time a server from outside, over HTTP.

use std::fmt;
use std::time::Instant;

use plimsoll_client::Endpoint;
use plimsoll_client::bench::{Bench, Workload};
use serde_json::{Value, json};

use crate::metrics::metric;
use crate::models::merged;
use crate::server::{COMPLETIONS, Server};
use crate::{PATIENCE, eventually};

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

/// The room in the context that each stream of [`decode_rate`] asks for.
pub const MOST_DECODED: usize = 4096;

/// Output tokens each second while a stream for each of `prompts` decodes, over `steps` steps or two seconds.
/// No prompt is in that time, so every step has the same rows. `settings` are the requests' own, such as `top_p`.
/// If they have a list as their `model`, the streams take its names in turn.
pub fn decode_rate(server: &Server, prompts: &[usize], settings: &Value, steps: usize) -> f64 {
    let request = json!({"max_tokens": MOST_DECODED, "temperature": 0, "ignore_eos": true, "stream": true});
    let request = merged(request, settings);
    let mishaps = || ["generations_total", "refusals_total", "preemptions_total"].map(|name| metric(server, name));
    let begun = || metric(server, "time_to_first_token_seconds_count") as usize;
    let (mishaps_before, begun_before) = (mishaps(), begun());
    let assert_all_go_on = || assert_eq!(mishaps(), mishaps_before, "streams ended, were refused or were preempted");
    let model = |index: usize| settings["model"].as_array().map_or(&settings["model"], |all| &all[index % all.len()]);
    let send = |(index, &length): (usize, &usize)| {
        let prompt = Vec::from_iter((0..length).map(|_| fastrand::u8(..)));
        server.send_unread(COMPLETIONS, &merged(request.clone(), &json!({"prompt": prompt, "model": model(index)})), 1)
    };
    let clients: Vec<_> = prompts.iter().enumerate().map(send).collect();
    eventually("every stream has begun", || {
        assert_all_go_on();
        (begun() == begun_before + prompts.len()).then_some(())
    });

    let sample = || (metric(server, "time_between_tokens_seconds_count") as usize, Instant::now());
    // A window that opens and closes just after a step holds whole steps, however slow they are.
    let after_a_step = |(tokens, _)| eventually("a step ends", || Some(sample()).filter(|now| now.0 > tokens));
    let (first, start) = after_a_step(sample());
    let is_enough = |&(tokens, _): &_| tokens - first >= steps * prompts.len() || start.elapsed().as_secs() >= 2;
    let (last, end) = after_a_step(eventually("enough steps have run", || Some(sample()).filter(is_enough)));
    assert_all_go_on();

    drop(clients);
    eventually("every stream has ended", || {
        let has_ended = metric(server, "generations_total") == mishaps_before[0] + prompts.len() as u64;
        (has_ended && metric(server, "kv_used_tokens") == 0).then_some(())
    });
    (last - first) as f64 / (end - start).as_secs_f64()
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
