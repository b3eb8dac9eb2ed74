//! The operator's Prometheus metrics. Those of the models are read from their status at each scrape.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounterVec, IntGauge, Opts, Result, TextEncoder, exponential_buckets};

use crate::resource::model::ModelResource;

const CONDITION: &str = "plimsoll_model_condition";
const REPLICAS: &str = "plimsoll_model_replicas";
const OOMS: &str = "plimsoll_model_ooms_total";

pub(crate) struct Metrics {
    leader: IntGauge,
    passes: IntCounterVec,
    pass_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let passes = Opts::new("plimsoll_operator_reconciles_total", "Passes over a resource");
        let passes = IntCounterVec::new(passes, &["result"])?;
        // A rate needs a series that was there before the first error.
        for result in ["ok", "error"] {
            passes.with_label_values(&[result]);
        }
        let seconds = HistogramOpts::new("plimsoll_operator_reconcile_seconds", "How long a pass takes");
        Ok(Self {
            leader: IntGauge::new("plimsoll_operator_leader", "1 if this operator is the one that acts")?,
            passes,
            pass_seconds: Histogram::with_opts(seconds.buckets(exponential_buckets(0.001, 3.0, 11)?))?,
        })
    }

    pub fn lead(&self) {
        self.leader.set(1);
    }

    pub fn note_pass(&self, succeeded: bool, took: Duration) {
        self.passes.with_label_values(&[if succeeded { "ok" } else { "error" }]).inc();
        self.pass_seconds.observe(took.as_secs_f64());
    }

    /// Only the leader tells of the models, so that sums over operators are right.
    pub fn render(&self, models: &[Arc<ModelResource>]) -> Result<String> {
        let own = [self.leader.collect(), self.passes.collect(), self.pass_seconds.collect()].concat();
        let mut text = TextEncoder::new().encode_to_string(&own)?;
        if self.leader.get() == 1 {
            write_models(&mut text, models).expect("a String takes any text");
        }
        Ok(text)
    }
}

/// Written directly: for a thousand models, the crate's collectors would take 17 MB at each scrape.
fn write_models(text: &mut String, models: &[Arc<ModelResource>]) -> fmt::Result {
    let labelled =
        || models.iter().map(|it| (format!(r#"model="{}",namespace="{}""#, it.name(), it.namespace()), &it.status));
    let word = |given: &str| given.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let head = |name: &str, kind: &str, help: &str| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");

    *text += &head(CONDITION, "gauge", "1 if the condition is True, or else 0");
    for (model, status) in labelled() {
        for it in &status.conditions {
            let (reason, type_, holds) = (word(&it.reason), word(&it.type_), u8::from(it.status == "True"));
            writeln!(text, r#"{CONDITION}{{{model},reason="{reason}",type="{type_}"}} {holds}"#)?;
        }
    }
    *text += &head(REPLICAS, "gauge", "A model's pods");
    for (model, status) in labelled() {
        let counts =
            [("desired", status.desired_replicas), ("existing", status.replicas), ("ready", status.ready_replicas)];
        for (state, count) in counts {
            writeln!(text, r#"{REPLICAS}{{{model},state="{state}"}} {count}"#)?;
        }
    }
    *text += &head(OOMS, "counter", "Times that a replica ran out of host or device memory");
    labelled().try_for_each(|(model, status)| writeln!(text, "{OOMS}{{{model}}} {}", status.oom.count))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, model, object};

    #[test]
    fn only_the_leader_tells_of_the_models() {
        let stalled =
            json!({"type": "Stalled", "status": "True", "reason": "R", "message": "", "lastTransitionTime": at(0)});
        let mut model = model(json!({}));
        model.status = object(json!({"conditions": [stalled], "desiredReplicas": 2, "oom": {"count": 3}}));
        let (metrics, models) = (Metrics::new().unwrap(), [Arc::new(model)]);
        assert!(!metrics.render(&models).unwrap().contains("plimsoll_model"));

        metrics.lead();
        let text = metrics.render(&models).unwrap();
        for line in [
            r#"plimsoll_model_condition{model="chat",namespace="team",reason="R",type="Stalled"} 1"#,
            r#"plimsoll_model_replicas{model="chat",namespace="team",state="desired"} 2"#,
            r#"plimsoll_model_ooms_total{model="chat",namespace="team"} 3"#,
            r#"plimsoll_operator_reconciles_total{result="error"} 0"#,
        ] {
            assert!(text.contains(line), "{line} is not in {text}");
        }
    }
}
