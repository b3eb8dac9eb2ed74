//! Decides how many replicas there should be. The operator writes that to the Deployment and the status, never the spec.

mod demand;
mod scaler;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use plimsoll_api::Autoscaling;

use self::demand::Demand;
use self::scaler::Policy;
pub(crate) use self::scaler::Scaler;
use crate::observe::PodState;
use crate::resource::model::ModelResource;
use crate::runtime::cache::child;
use crate::runtime::context::Context;

const IDLE_SECONDS: i32 = 300;

/// Nothing, if the spec cannot be read.
pub(crate) fn desired(context: &Context, model: &ModelResource, pods: &[PodState]) -> Option<i32> {
    let spec = model.spec.as_ref().ok()?;
    let Some(autoscaling) = &spec.autoscaling else {
        context.memos.with(model, |memo| memo.scaler = None);
        return Some(spec.replicas);
    };
    let is_awaited = context.cache.held(Timestamp::now()).any(|held| held.counts.contains_key(&model.path()));
    let (demand, policy) = (Demand::of(pods, is_awaited), policy(autoscaling, context.has_gateway()));
    // A new operator goes on from what the last one left, and waits a whole window before it takes any away.
    let deployed = child(&context.cache.deployments, model).and_then(|it| it.spec.as_ref()?.replicas).unwrap_or(0);
    let decide = |scaler: &mut Option<Scaler>| {
        scaler.get_or_insert(Scaler::new(deployed)).decide(&policy, &demand, Instant::now())
    };
    Some(context.memos.with(model, |memo| decide(&mut memo.scaler)))
}

fn policy(autoscaling: &Autoscaling, has_gateway: bool) -> Policy {
    // Nothing but a gateway can wake a model.
    let least = autoscaling.min_replicas.max((!has_gateway).into());
    Policy {
        least,
        most: autoscaling.max_replicas.unwrap_or(1).max(least),
        idle: Duration::from_secs(autoscaling.idle_seconds.unwrap_or(IDLE_SECONDS).unsigned_abs().into()),
    }
}
