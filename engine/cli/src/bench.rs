//! `plimsoll bench`.

use std::cell::Cell;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressStyle};
use plimsoll_client::bench::{Bench, Progress, Summary, Workload};
use plimsoll_client::{Endpoint, printable};
use plimsoll_protocol::Failure;
use serde_json::json;

use crate::commands::{failed, print};
use crate::remote::Remote;

/// With a rate and no batch size, this many requests may be open.
const OPEN_AT_A_RATE: usize = 1024;
/// With no number of requests, each place in the batch gets this many, or else they arrive for this many seconds.
const ROUNDS: usize = 3;
const SECONDS_AT_A_RATE: f64 = 10.0;
/// Each chunk's time is kept, in 16 bytes.
const MAX_TOKENS: usize = 50_000_000;

#[derive(Args)]
pub struct BenchFlags {
    /// Tokens in each prompt
    #[arg(short, long, value_name = "N", default_value_t = 128, value_parser = up_to(10_000_000))]
    sequence_length: usize,
    /// Tokens to generate for each
    #[arg(short, long, value_name = "N", default_value_t = 64, value_parser = up_to(1_000_000))]
    decode_length: usize,
    /// Requests that are open at once; give several to measure each [default: 1, or with a rate 1024]
    #[arg(short, long = "batch-size", value_name = "N", value_delimiter = ',', value_parser = up_to(65_536))]
    batch_sizes: Vec<usize>,
    /// Start this many requests a second, at random times, and not as earlier ones end
    #[arg(long, value_name = "RATE", value_parser = rate)]
    request_rate: Option<f64>,
    /// Requests in each measurement [default: 3 times the batch size, or with a rate 10 seconds' worth]
    #[arg(long, value_name = "N", value_parser = up_to(1_000_000))]
    requests: Option<usize>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.001..=100_000.0).contains(rate)).ok_or("it must be from 0.001 to 100000")
}

impl BenchFlags {
    fn workloads(&self) -> Vec<Workload> {
        let Self { sequence_length, decode_length, request_rate, .. } = *self;
        let usual = [if request_rate.is_some() { OPEN_AT_A_RATE } else { 1 }];
        let workload = |&batch_size: &usize| {
            let at_a_rate = request_rate.map(|rate| ROUNDS.max((rate * SECONDS_AT_A_RATE) as usize));
            let requests = self.requests.or(at_a_rate).unwrap_or(ROUNDS * batch_size);
            Workload { sequence_length, decode_length, batch_size, requests, request_rate }
        };
        if self.batch_sizes.is_empty() { &usual[..] } else { &self.batch_sizes }.iter().map(workload).collect()
    }
}

pub fn run(flags: BenchFlags) -> Result<(), Failure> {
    let workloads = flags.workloads();
    if workloads.iter().any(|workload| workload.requests * workload.decode_length > MAX_TOKENS) {
        return Err(failed(format!("one measurement can time {MAX_TOKENS} tokens: lower --requests")));
    }
    // Each open request is a connection. If this fails, the requests that find no room say so.
    plimsoll_host::raise_open_file_limit();

    let summaries = flags.remote.with(async |endpoint| measure(endpoint, &workloads, flags.json).await)?;
    let failures: usize = summaries.iter().map(|summary| summary.failed).sum();
    let requests: usize = workloads.iter().map(|workload| workload.requests).sum();
    match summaries.iter().flat_map(|summary| &summary.errors).max_by_key(|(_, count)| **count) {
        Some((commonest, _)) => Err(failed(format!("{failures} of {requests} requests failed: {commonest}"))),
        None => Ok(()),
    }
}

async fn measure(endpoint: &Endpoint, workloads: &[Workload], as_json: bool) -> Result<Vec<Summary>, Failure> {
    let bench = Bench::prepare(endpoint).await.map_err(failed)?;
    if !as_json {
        print(format!("{} at {}\n", printable(&endpoint.model), endpoint.address))?;
    }
    let mut summaries = Vec::new();
    for &workload in workloads {
        let summary = with_progress(&bench, workload).await;
        if !as_json {
            print(&summary)?;
        }
        summaries.push(summary);
    }
    if as_json {
        print(format!(
            "{:#}",
            json!({"url": endpoint.address.to_string(), "model": endpoint.model, "results": summaries})
        ))?;
    }
    Ok(summaries)
}

/// A bar of tokens on a terminal. In a log, a line for each tenth of the requests.
async fn with_progress(bench: &Bench<'_>, workload: Workload) -> Summary {
    let Workload { requests, decode_length, .. } = workload;
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} tokens{msg}, {elapsed}");
    let bar = ProgressBar::new((requests * decode_length) as u64).with_style(style.expect("the template is valid"));
    bar.tick();
    let ended = Cell::new(0);
    let show = |progress| match progress {
        Progress::Chunk => bar.inc(1),
        Progress::Ended => {
            let before = ended.replace(ended.get() + 1);
            bar.set_message(format!(", {}/{requests} requests", ended.get()));
            if bar.is_hidden() && ended.get() * 10 / requests > before * 10 / requests {
                tracing::info!("{} of {requests} requests have ended", ended.get());
            }
        }
    };
    let summary = bench.run(workload, &show).await;
    bar.finish_and_clear();
    summary
}
