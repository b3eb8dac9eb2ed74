//! The operator's Prometheus metrics. Those of the models are read from their status at each scrape.

use std::sync::Arc;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result, TextEncoder,
    exponential_buckets,
};

use crate::model::Model;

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
    pub fn render(&self, models: &[Arc<Model>]) -> Result<String> {
        let conditions = Opts::new("plimsoll_model_condition", "1 if the condition is True, or else 0");
        let conditions = IntGaugeVec::new(conditions, &["namespace", "model", "type", "reason"])?;
        let replicas = Opts::new("plimsoll_model_replicas", "A model's pods");
        let replicas = IntGaugeVec::new(replicas, &["namespace", "model", "state"])?;
        let ooms = Opts::new("plimsoll_model_ooms_total", "Times that a replica ran out of host or device memory");
        let ooms = IntCounterVec::new(ooms, &["namespace", "model"])?;
        for model in models.iter().filter(|_| self.leader.get() == 1) {
            let (namespace, name, status) = (model.namespace(), model.name(), &model.status);
            for it in &status.conditions {
                conditions
                    .with_label_values(&[namespace, name, &it.type_, &it.reason])
                    .set((it.status == "True").into());
            }
            let counts = [status.desired_replicas, status.replicas, status.ready_replicas];
            for (state, count) in ["desired", "existing", "ready"].into_iter().zip(counts) {
                replicas.with_label_values(&[namespace, name, state]).set(count.into());
            }
            ooms.with_label_values(&[namespace, name]).inc_by(status.oom.count.unsigned_abs());
        }

        let all: [Box<dyn Collector>; 6] = [
            Box::new(self.leader.clone()),
            Box::new(self.passes.clone()),
            Box::new(self.pass_seconds.clone()),
            Box::new(conditions),
            Box::new(replicas),
            Box::new(ooms),
        ];
        let registry = Registry::new();
        all.into_iter().try_for_each(|collector| registry.register(collector))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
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
        let status = object(json!({"conditions": [stalled], "desiredReplicas": 2, "oom": {"count": 3}}));
        let (metrics, models) = (Metrics::new().unwrap(), [Arc::new(Model { status, ..model(json!({})) })]);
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
