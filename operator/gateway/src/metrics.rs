//! What `/metrics` serves. Each model has series of its own, which go when it does.

use plimsoll_telemetry::{LATENCY_BUCKETS, UsageCounters};
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder};

use crate::{Gateway, ModelId};

pub(crate) struct Metrics {
    pub requests: IntCounterVec,
    pub retries: IntCounterVec,
    pub resumes: IntCounterVec,
    pub usage: UsageCounters,
    pub prefix_hits: IntCounter,
    pub first_byte: Histogram,
    pub hold: Histogram,
    held: IntGauge,
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("plimsoll_gateway")
}

impl Metrics {
    pub fn new(model: &ModelId) -> Self {
        Self::named(model).expect("the names are valid, and a label may have any value")
    }

    fn named(model: &ModelId) -> Result<Self> {
        let of =
            |name, help| opts(name, help).const_label("namespace", &model.namespace).const_label("model", &model.name);
        let latency =
            |name, help| Histogram::with_opts(HistogramOpts::from(of(name, help)).buckets(LATENCY_BUCKETS.into()));
        let metrics = Self {
            requests: IntCounterVec::new(of("requests_total", "Requests that have ended, by status."), &["code"])?,
            retries: IntCounterVec::new(of("retries_total", "Times that a replica was passed over."), &["cause"])?,
            resumes: IntCounterVec::new(of("resumes_total", "Times that a stream lost its replica."), &["outcome"])?,
            usage: UsageCounters::new(of)?,
            prefix_hits: IntCounter::with_opts(of(
                "prefix_hits_total",
                "Requests sent where their beginning had been.",
            ))?,
            first_byte: latency("first_byte_seconds", "From a request's arrival to the first byte of its answer.")?,
            hold: latency("hold_seconds", "How long the requests that were held waited for a replica.")?,
            held: IntGauge::with_opts(of(
                "requests_held",
                "Requests that wait for a replica, and may wake the model.",
            ))?,
        };
        // A series that first appears at 1 shows no increase, so the first failure would raise no alert.
        for code in ["200", "429", "500", "502", "503"] {
            metrics.requests.with_label_values(&[code]);
        }
        for cause in ["full", "unavailable", "broken_off", "unreachable"] {
            metrics.retries.with_label_values(&[cause]);
        }
        for outcome in ["ok", "failed"] {
            metrics.resumes.with_label_values(&[outcome]);
        }
        Ok(metrics)
    }

    fn register(&self, registry: &Registry) -> Result<()> {
        let all: [Box<dyn Collector>; _] = [
            Box::new(self.requests.clone()),
            Box::new(self.retries.clone()),
            Box::new(self.resumes.clone()),
            Box::new(self.usage.series.clone()),
            Box::new(self.prefix_hits.clone()),
            Box::new(self.first_byte.clone()),
            Box::new(self.hold.clone()),
            Box::new(self.held.clone()),
        ];
        all.into_iter().try_for_each(|collector| registry.register(collector))
    }
}

pub(crate) fn render(gateway: &Gateway) -> Result<String> {
    let registry = Registry::new();
    registry.register(Box::new(gateway.unrouted.requests.clone()))?;
    for model in gateway.directory.all() {
        if let Some(metrics) = model.metrics.get() {
            metrics.held.set(model.held.count() as i64);
            metrics.register(&registry)?;
        }
    }
    for (name, help, size, pool) in [
        ("buffered_bytes", "The request bodies that are kept.", gateway.settings.max_buffered, &gateway.buffer),
        ("resumable_bytes", "What is kept of open streams.", gateway.settings.max_resumable, &gateway.journals),
    ] {
        let taken = IntGauge::with_opts(opts(name, help))?;
        taken.set((size.as_usize() - pool.available_permits()) as i64);
        registry.register(Box::new(taken))?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
