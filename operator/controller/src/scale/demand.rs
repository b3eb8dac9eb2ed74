//! What the replicas' reports add up to.

use std::time::Duration;

use plimsoll_protocol::{Pressure, Report, State};

use crate::observe::PodState;

/// How full a replica should be, which leaves room for what comes while the next one starts.
const TARGET_LOAD: f64 = 0.8;
/// An encoder is full when its inputs would take this many steps.
const ENCODER_STEPS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Demand {
    /// The replicas that the open requests call for, which is at least 1.
    pub replicas: i32,
    /// How many replicas serve.
    pub serving: i32,
    /// How long no request has been open or held anywhere. Nothing, while no replica serves and so none can say.
    pub idle: Option<Duration>,
    /// Whether a gateway holds requests for the model.
    pub is_awaited: bool,
    /// Whether a pod may have requests that would be lost with it: it holds some for its worker, or does not say.
    pub is_unsettled: bool,
}

impl Demand {
    pub fn of(pods: &[PodState], is_awaited: bool) -> Self {
        let serving: Vec<_> =
            pods.iter().filter_map(PodState::report).filter(|it| it.state == State::Serving).collect();
        let load: f64 = serving.iter().map(|report| load(report)).sum();
        // One request cannot use two replicas, however long it is.
        let requests = serving.iter().map(|report| open(report).min(clients(report))).sum();
        Self {
            replicas: ((load / TARGET_LOAD).ceil().min(requests) as i32).max(1),
            serving: serving.len().try_into().unwrap_or(i32::MAX),
            idle: serving.iter().map(|report| Duration::from_secs(report.demand.idle_seconds)).min(),
            is_awaited,
            is_unsettled: pods.iter().any(|seen| seen.holds_requests() || matches!(seen.heard, Some(Err(_)))),
        }
    }
}

fn open(report: &Report) -> f64 {
    report.requests.running as f64 + report.requests.waiting as f64
}

/// An engine that does not say gives 0.
fn clients(report: &Report) -> f64 {
    if report.demand.clients == 0 { f64::INFINITY } else { report.demand.clients as f64 }
}

/// How many replicas like this one its requests would fill, by whichever runs out first.
fn load(report: &Report) -> f64 {
    if let Some(plan) = report.plan.as_ref().filter(|plan| !plan.limits.has_cache()) {
        return report.demand.wanted_tokens.0 as f64 / (ENCODER_STEPS * plan.limits.max_step_tokens.0.max(1)) as f64;
    }
    let of_cache = report.demand.wanted_tokens.0 as f64 / report.kv.total_tokens.0.max(1) as f64;
    let of_sequences = report.plan.as_ref().map_or(0.0, |plan| open(report) / plan.limits.max_sequences.max(1) as f64);
    of_cache.max(of_sequences).max((report.pressure > Pressure::Normal).into())
}

#[cfg(test)]
mod tests {
    use plimsoll_plan::{HostLimit, Sizing};
    use serde_json::json;

    use super::*;
    use crate::fixtures::{pod_state, ready, smollm2};

    /// The replicas for those of 1,000 tokens and 10 sequences, each with its open requests, tokens and pressure.
    fn replicas(loads: &[(u32, u32, &str)]) -> i32 {
        let sizing = Sizing { max_sequences: Some(10), ..Sizing::default() };
        let plan = plimsoll_plan::plan(&smollm2().config.model().unwrap(), &sizing, HostLimit::Unknown).unwrap().plan;
        let replica = |&(open, tokens, pressure)| {
            let report = json!({
                "state": "Serving", "plan": plan, "pressure": pressure, "demand": {"wantedTokens": tokens},
                "kv": {"usedTokens": 0, "totalTokens": 1000}, "requests": {"running": 1, "waiting": open - 1},
            });
            pod_state(ready(), report)
        };
        Demand::of(&loads.iter().map(replica).collect::<Vec<_>>(), false).replicas
    }

    #[test]
    fn the_cache_the_queue_and_pressure_each_call_for_replicas() {
        assert_eq!([replicas(&[]), replicas(&[(8, 800, "Normal")])], [1, 1]);
        assert_eq!(replicas(&[(5, 2000, "Normal")]), 3);
        assert_eq!(replicas(&[(30, 100, "Normal")]), 4);
        assert_eq!(replicas(&[(2, 100, "High")]), 2);
        assert_eq!(replicas(&[(3, 100, "Normal"), (3, 100, "Normal")]), 1);
    }

    #[test]
    fn an_encoder_calls_for_replicas_by_its_queue_in_steps_but_for_no_more_than_it_has_clients() {
        let mut plan = plimsoll_plan::plan(&smollm2().config.model().unwrap(), &Sizing::default(), HostLimit::Unknown)
            .unwrap()
            .plan;
        (plan.limits.kv_tokens.0, plan.limits.max_step_tokens.0) = (0, 500);
        let replicas = |clients: u32, tokens: u32| {
            let demand = json!({"wantedTokens": tokens, "clients": clients});
            let report =
                json!({"state": "Serving", "plan": plan, "demand": demand, "requests": {"running": 9, "waiting": 400}});
            Demand::of(&[pod_state(ready(), report)], false).replicas
        };
        assert_eq!([replicas(9, 1500), replicas(9, 6000), replicas(2, 60_000)], [1, 4, 2]);
    }

    #[test]
    fn one_long_request_needs_one_replica() {
        assert_eq!(replicas(&[(1, 1000, "Normal")]), 1);
    }

    #[test]
    fn a_replica_that_is_not_serving_is_not_idle() {
        let recovering = json!({"state": "Recovering", "heldRequests": 1, "demand": {"idleSeconds": 900}});
        let demand = Demand::of(&[pod_state(json!({}), recovering)], false);
        assert_eq!((demand.idle, demand.is_unsettled), (None, true));
    }
}
