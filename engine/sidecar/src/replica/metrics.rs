//! What `/metrics` serves. Gauges are read from the report when they are scraped, so the two cannot disagree.

use plimsoll_grammar::Cause;
use plimsoll_plan::BLOCK_TOKENS;
use plimsoll_protocol::{OomKind, Pressure, Report, State};
use plimsoll_telemetry::{LATENCY_BUCKETS, UsageCounters, User};
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result,
    TextEncoder,
};

use crate::text::Usage;

pub(crate) struct Metrics {
    pub preemptions: IntCounter,
    pub resumes: IntCounter,
    pub drafted: IntCounter,
    pub accepted: IntCounter,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub whole_request: Histogram,
    ooms: IntCounterVec,
    grammar_deaths: IntCounterVec,
    refusals: IntCounterVec,
    generations: IntCounterVec,
    tokens: IntCounterVec,
    usage: UsageCounters,
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("plimsoll")
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let by = |label, name, help| IntCounterVec::new(opts(name, help), &[label]);
        let ooms = by("kind", "ooms_total", "Times that a worker ran out of memory, as far as the sidecar saw.")?;
        // A series that appears at 1 shows no increase.
        ["host", "device"].iter().for_each(|kind| ooms.with_label_values(&[kind]).reset());
        let deaths = opts("grammar_deaths_total", "Times that a process which runs constraints has died.");
        let grammar_deaths = IntCounterVec::new(deaths, &["process", "cause"])?;
        for process in ["checks", "masks"] {
            Cause::ALL.iter().for_each(|cause| grammar_deaths.with_label_values(&[process, cause.name()]).reset());
        }
        let latency =
            |name, help| Histogram::with_opts(HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into()));
        Ok(Self {
            ooms,
            grammar_deaths,
            first_token: latency("time_to_first_token_seconds", "From a request's arrival to its first token.")?,
            between_tokens: latency("time_between_tokens_seconds", "Between the tokens of one choice.")?,
            whole_request: latency("request_seconds", "From arrival to the last token, of the requests that succeed.")?,
            resumes: IntCounter::with_opts(opts("resumes_total", "Times that a request outlasted its worker."))?,
            preemptions: IntCounter::with_opts(opts(
                "preemptions_total",
                "Times that a request gave up its KV blocks.",
            ))?,
            drafted: IntCounter::with_opts(opts("draft_tokens_total", "Draft tokens that steps have checked."))?,
            accepted: IntCounter::with_opts(opts("draft_tokens_accepted_total", "Draft tokens that were right."))?,
            refusals: by("reason", "refusals_total", "Requests that were not accepted.")?,
            generations: by("outcome", "generations_total", "Requests that were accepted, by how they ended.")?,
            tokens: by("kind", "tokens_total", "Tokens of the requests that have ended.")?,
            usage: UsageCounters::new(opts)?,
        })
    }

    pub(crate) fn count_oom(&self, kind: OomKind) {
        self.ooms.with_label_values(&[if kind == OomKind::Host { "host" } else { "device" }]).inc();
    }

    /// One of the worker's process. Those of the sidecar's own are counted when they are scraped.
    pub(crate) fn count_grammar_death(&self, cause: &str) {
        self.grammar_deaths.with_label_values(&["masks", cause]).inc();
    }

    pub(crate) fn count_refusal(&self, reason: &str) {
        self.refusals.with_label_values(&[reason]).inc();
    }

    pub(crate) fn count_generation(&self, user: &User, usage: Usage, outcome: &str) {
        self.usage.count(user, usage.counts());
        self.generations.with_label_values(&[outcome]).inc();
        for (kind, tokens) in [("prompt", usage.prompt), ("cached", usage.cached), ("output", usage.output)] {
            self.tokens.with_label_values(&[kind]).inc_by(tokens.0 as u64);
        }
    }

    pub(crate) fn render(&self, report: &Report) -> Result<String> {
        for cause in plimsoll_grammar::take_check_deaths() {
            self.grammar_deaths.with_label_values(&["checks", cause.name()]).inc();
        }
        let registry = Registry::new();
        let add = |collector: Box<dyn Collector>| registry.register(collector);
        [&self.preemptions, &self.resumes, &self.drafted, &self.accepted]
            .into_iter()
            .try_for_each(|counter| add(Box::new(counter.clone())))?;
        [&self.ooms, &self.grammar_deaths, &self.refusals, &self.generations, &self.tokens, &self.usage.series]
            .into_iter()
            .try_for_each(|counter| add(Box::new(counter.clone())))?;
        [&self.first_token, &self.between_tokens, &self.whole_request]
            .into_iter()
            .try_for_each(|histogram| add(Box::new(histogram.clone())))?;
        for gauge in for_the_inference_extension(report)? {
            add(Box::new(gauge))?;
        }

        let restarts = IntCounter::with_opts(opts("worker_restarts_total", "Workers that have followed the first."))?;
        restarts.inc_by(report.restarts.into());
        add(Box::new(restarts))?;
        let is_taking_requests =
            report.state == State::Serving && report.pressure < Pressure::Critical && !report.has_no_keys;
        for (name, help, value) in [
            ("ready", "1 while requests are taken.", usize::from(is_taking_requests)),
            ("pressure", "Memory pressure: 0 is normal, 1 high and 2 critical.", report.pressure as usize),
            ("plan_steps_down", "How many steps the plan has been lowered by.", report.steps_down as usize),
            ("requests_held", "Requests that wait for a worker to be restarted.", report.held_requests),
            ("requests_running", "Requests that hold KV blocks.", report.requests.running),
            ("requests_waiting", "Requests that wait for their turn.", report.requests.waiting),
            ("kv_used_tokens", "What open requests hold of the KV cache.", report.kv.used_tokens.0),
            ("kv_capacity_tokens", "The size of the KV cache.", report.kv.total_tokens.0),
        ] {
            let gauge = IntGauge::with_opts(opts(name, help))?;
            gauge.set(value as i64);
            add(Box::new(gauge))?;
        }

        let planned = IntGaugeVec::new(opts("plan_bytes", "Each item of the memory plan."), &["memory", "item"])?;
        let ledgers =
            report.plan.iter().flat_map(|plan| [("host", Some(&plan.host)), ("device", plan.device.as_ref())]);
        for (memory, ledger) in ledgers {
            for (item, size) in ledger.iter().flat_map(|ledger| &ledger.items) {
                let item = serde_json::json!(item);
                planned.with_label_values(&[memory, item.as_str().unwrap_or_default()]).set(size.0 as i64);
            }
        }
        add(Box::new(planned))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

/// The Gateway API Inference Extension looks for vLLM's names unless it is told others.
fn for_the_inference_extension(report: &Report) -> Result<Vec<Gauge>> {
    let (kv, requests) = (report.kv, report.requests);
    let cache = Opts::new("vllm:cache_config_info", "The KV cache's blocks.")
        .const_label("block_size", BLOCK_TOKENS.to_string())
        .const_label("num_gpu_blocks", kv.total_tokens.blocks().0.to_string());
    let used = kv.used_tokens.0 as f64 / kv.total_tokens.0.max(1) as f64;
    [
        (Opts::new("vllm:num_requests_running", "Requests that hold KV blocks."), requests.running as f64),
        (Opts::new("vllm:num_requests_waiting", "Requests that wait for their turn."), requests.waiting as f64),
        (Opts::new("vllm:kv_cache_usage_perc", "The used part of the KV cache, from 0 to 1."), used),
        (cache, 1.0),
    ]
    .into_iter()
    .map(|(opts, value)| Gauge::with_opts(opts).inspect(|gauge| gauge.set(value)))
    .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_inference_extension_gets_the_load_under_vllms_names() {
        let report = json!({"kv": {"usedTokens": 128, "totalTokens": 512}, "requests": {"running": 2, "waiting": 3}});
        let text = Metrics::new().unwrap().render(&serde_json::from_value(report).unwrap()).unwrap();
        let lines: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("vllm:")).collect();
        let cache = r#"cache_config_info{block_size="16",num_gpu_blocks="32"} 1"#;
        assert_eq!(lines, [cache, "kv_cache_usage_perc 0.25", "num_requests_running 2", "num_requests_waiting 3"]);
    }
}
