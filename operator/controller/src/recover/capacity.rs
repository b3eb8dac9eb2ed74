//! What there is to try after a host OOM kill.

use plimsoll_plan::{Bytes, MAX_STEPS_DOWN};
use plimsoll_protocol::Inspected;

use crate::resource::validate::Valid;
use crate::size::{Estimate, Needs};

#[derive(Debug)]
pub(crate) struct NodeCapacity {
    /// Nothing, if the user chose the limit.
    pub(super) engine: Option<Growth>,
    pub(super) sidecar: Growth,
    /// What the worker plans for, at no step down and at each one.
    pub(super) worker_at_step: Vec<Bytes>,
}

/// Where a limit starts, and how far it may go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub first: Bytes,
    pub most: Bytes,
}

impl NodeCapacity {
    pub fn new(valid: &Valid, model: &Inspected, estimate: &Estimate, needs: &Needs) -> Self {
        let plan = estimate.plan();
        let engine = Growth { first: needs.engine_memory, most: valid.grow_to.unwrap_or(plan.worker_bytes() * 2) };
        Self {
            engine: valid.memory.limit.is_none().then_some(engine),
            sidecar: Growth { first: needs.sidecar_memory, most: plan.sidecar_bytes() * 2 },
            worker_at_step: (0..=MAX_STEPS_DOWN).map(|steps| estimate.worker_at_step(valid, model, steps)).collect(),
        }
    }

    /// The next step after `steps` that frees host memory, and how much.
    pub(super) fn step_after(&self, steps: i32) -> Option<(i32, Bytes)> {
        let mut ladder = (0..).zip(&self.worker_at_step).skip(steps.try_into().ok()?);
        let (_, &now) = ladder.next()?;
        ladder.find(|&(_, &lower)| lower < now).map(|(step, &lower)| (step, now - lower))
    }
}

impl Growth {
    /// Half as much again as the limit is now. The steps are few, since the kubelet waits twice as long after each kill.
    pub fn after(self, raised: Option<Bytes>) -> Option<Bytes> {
        let mib = Bytes::mib(1).0;
        let now = raised.unwrap_or(self.first).0.div_ceil(mib);
        let next = (now + now.div_ceil(2)).min(self.most.0 / mib);
        (next > now).then(|| Bytes::mib(next))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{model, smollm2};
    use crate::resource::validate::validate;
    use crate::size::estimate;

    fn room(spec: Value) -> NodeCapacity {
        let model = model(spec);
        let valid = validate(&model).unwrap();
        let estimate = estimate(&valid, &smollm2()).unwrap();
        NodeCapacity::new(&valid, &smollm2(), &estimate, &estimate.needs(&valid).unwrap())
    }

    #[test]
    fn a_limit_grows_to_its_bound_and_never_past_it() {
        let growth = Growth { first: Bytes::mib(400), most: Bytes(1_000_000_000) };
        let steps: Vec<_> = std::iter::successors(growth.after(None), |&now| growth.after(Some(now))).collect();
        assert_eq!(steps, [600, 900, 953].map(Bytes::mib));
        assert_eq!(room(json!({"memory": {"growTo": "1Mi"}})).engine.unwrap().after(None), None);
    }

    #[test]
    fn what_the_user_set_leaves_no_room() {
        let limited = room(json!({"resources": {"limits": {"memory": "600Mi"}}}));
        assert!(limited.engine.is_none());
        assert_eq!([0, 3, 4].map(|steps| limited.step_after(steps).map(|(step, _)| step)), [Some(1), Some(4), None]);
        let fixed = room(json!({"limits": {"kvTokens": 512, "maxSequences": 4, "maxStepTokens": 64}}));
        assert_eq!(fixed.step_after(0), None);
    }
}
