//! Decides how the pods of an earlier template make way.

use jiff::Timestamp;
use kube::ResourceExt;

use super::scheduler::{Obstacle, Obstacles};
use super::{PodState, condition};
use crate::children::{ENGINE, Rollout};
use crate::runtime::slim::PLACEMENT;
use crate::status::cause::Reason;

/// How long an autoscaler has to say that it is adding a node, which would spare the model its gap. The cluster
/// autoscaler passes over a GPU pod for its first 30 s, looks every 10 s, and then takes some seconds to decide.
const AUTOSCALERS_TURN_SECONDS: i64 = 60;

/// What bears on a rollout, beside the pods.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Circumstances {
    /// The model's claim cannot be used from every node.
    pub has_exclusive_claim: bool,
    /// A gateway holds requests while no replica is ready.
    pub has_gateway: bool,
    /// An old pod lets in requests that the spec's keys would not. Nothing may keep it going.
    pub is_fenced: bool,
}

pub(crate) fn rollout(pods: &[PodState], template: &str, given: Circumstances, now: Timestamp) -> Rollout {
    let (new, old): (Vec<_>, Vec<_>) = pods.iter().filter(|seen| seen.is_live()).partition(|seen| seen.is_of(template));
    let are_down = !old.is_empty() && !old.iter().any(|seen| seen.is_ready());
    let must_hand_over =
        matches!((&old[..], &new[..]), ([old], [new]) if given.has_gateway && awaits_gpu_of(new, old, now));
    if !given.is_fenced && old.iter().any(|seen| seen.holds_requests()) {
        Rollout::Paused
    } else if given.is_fenced || given.has_exclusive_claim || are_down || must_hand_over {
        Rollout::OldPodsFirst
    } else {
        Rollout::Gradual
    }
}

/// Whether `new` has no prospect of GPUs but those of `old`, and could use those. If not, stopping `old` is an outage.
fn awaits_gpu_of(new: &PodState, old: &PodState, now: Timestamp) -> bool {
    let Some(refused) = condition(&new.pod, "PodScheduled").filter(|it| it.status == "False") else { return false };
    let waited = refused.last_transition_time.as_ref().map_or(0, |since| now.duration_since(since.0).as_secs());
    let no_node_is_coming = match &new.verdict {
        Some(verdict) => verdict.reason != Reason::WaitingForScaleUp,
        None => waited >= AUTOSCALERS_TURN_SECONDS,
    };
    let obstacles = Obstacles::parse(refused.message.as_deref().unwrap_or_default());
    let placement = |seen: &PodState| seen.pod.annotations().get(PLACEMENT).cloned();
    let suits_its_node = placement(old) == placement(new) || !obstacles.has(Obstacle::Placement);
    let short_of_gpus = obstacles.nodes_with(Obstacle::InsufficientGpu);
    // If every node that lacks a GPU may lack memory too, only a pod that is no larger is sure to fit the old one's place.
    let has_room = obstacles.nodes_with(Obstacle::InsufficientMemory) < short_of_gpus
        || new.memory_limit(ENGINE) <= old.memory_limit(ENGINE);
    no_node_is_coming && short_of_gpus > 0 && suits_its_node && has_room && can_use_gpus_of(new, old)
}

/// Whether it asks for the same devices, and no more of them. A claim is named by what it asks for.
fn can_use_gpus_of(new: &PodState, old: &PodState) -> bool {
    let resources =
        |seen: &PodState| seen.pod.spec.as_ref()?.containers.iter().find(|it| it.name == ENGINE)?.resources.clone();
    let count = |seen: &PodState, name| seen.limit(ENGINE, name)?.parse::<u32>().ok();
    let [asked, held] = [new, old].map(|seen| resources(seen).unwrap_or_default());
    let mut devices = asked.limits.iter().flat_map(|limits| limits.keys()).filter(|name| name.contains('/'));
    asked.claims == held.claims && devices.all(|name| count(new, name) <= count(old, name))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use plimsoll_api::labels;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{at, object, pod_state, ready, unschedulable};
    use crate::status::cause::Cause;

    const WITH_GATEWAY: Circumstances =
        Circumstances { has_exclusive_claim: false, has_gateway: true, is_fenced: false };

    fn on_gpus(template: &str, placement: &str, count: u32, status: Value) -> PodState {
        let mut seen = pod_state(status, Value::Null);
        let pod = Arc::make_mut(&mut seen.pod);
        pod.metadata.annotations = object(json!({labels::TEMPLATE: template, PLACEMENT: placement}));
        pod.spec = object(
            json!({"containers": [{"name": ENGINE, "resources": {"limits": {"nvidia.com/gpu": count.to_string()}}}]}),
        );
        seen
    }

    fn waiting(placement: &str, count: u32, other_nodes: &str) -> PodState {
        let mut status =
            unschedulable(&format!("0/2 nodes are available: 1 Insufficient nvidia.com/gpu{other_nodes}."));
        status["conditions"][0]["lastTransitionTime"] = json!(at(0));
        on_gpus("new", placement, count, status)
    }

    fn hands_over(new: PodState, given: Circumstances, second: i64) -> bool {
        rollout(&[on_gpus("old", "here", 1, ready()), new], "new", given, at(second)) == Rollout::OldPodsFirst
    }

    #[test]
    fn old_pods_go_first_if_none_serves_but_never_while_one_holds_requests() {
        let (up, down) =
            (|| pod_state(ready(), json!({})), |held: u32| pod_state(json!({}), json!({"heldRequests": held})));
        let exclusive = Circumstances { has_exclusive_claim: true, ..WITH_GATEWAY };
        assert_eq!(rollout(&[down(0)], "new", WITH_GATEWAY, at(0)), Rollout::OldPodsFirst);
        assert_eq!(rollout(&[down(1)], "t", WITH_GATEWAY, at(0)), Rollout::Gradual);
        assert_eq!(rollout(&[up(), down(0)], "new", WITH_GATEWAY, at(0)), Rollout::Gradual);
        assert_eq!(rollout(&[up(), down(1)], "new", exclusive, at(0)), Rollout::Paused);
        let fenced = Circumstances { is_fenced: true, ..WITH_GATEWAY };
        assert_eq!(rollout(&[up(), down(1)], "new", fenced, at(0)), Rollout::OldPodsFirst);
    }

    #[test]
    fn the_only_gpu_is_handed_over_once_no_node_is_coming_and_only_behind_a_gateway() {
        let told = |reason| PodState { verdict: Some(Cause::new(reason, "m")), ..waiting("here", 1, "") };
        assert!(!hands_over(waiting("here", 1, ""), WITH_GATEWAY, 59));
        assert!(hands_over(waiting("here", 1, ""), WITH_GATEWAY, 60));
        assert!(!hands_over(waiting("here", 1, ""), Circumstances::default(), 99));
        assert!(!hands_over(told(Reason::WaitingForScaleUp), WITH_GATEWAY, 99));
        assert!(hands_over(told(Reason::NoNodeGroupFits), WITH_GATEWAY, 0));
    }

    #[test]
    fn a_gpu_that_the_new_pod_might_not_use_is_kept() {
        let mismatch = ", 1 node(s) didn't match Pod's node affinity/selector";
        assert!(hands_over(waiting("here", 1, mismatch), WITH_GATEWAY, 99));
        assert!(hands_over(waiting("there", 1, ""), WITH_GATEWAY, 99));
        assert!(!hands_over(waiting("there", 1, mismatch), WITH_GATEWAY, 99));
        assert!(!hands_over(waiting("here", 2, ""), WITH_GATEWAY, 99));
    }
}
