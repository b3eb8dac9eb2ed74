//! Decides what to do about an OOM kill, and about a pod that is beyond repair.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{Incident, Recovery, ReplacedPod};
use plimsoll_plan::{Bytes, MAX_STEPS_DOWN};

use super::{Kind, NodeCapacity, PendingEvent, is_recent};
use crate::children::SIDECAR;
use crate::observe::PodState;
use crate::resource::model::ModelResource;
use crate::status::cause::{Cause, Reason};
use crate::status::figures::signed;
use crate::status::{shortened, whole_seconds};

const MAX_REPLACEMENTS: usize = 3;

/// The remedies that the status records, unless the spec has been edited since.
pub(crate) fn in_force(model: &ModelResource) -> Recovery {
    let stored = &model.status.recovery;
    // An edit of these restarts no pod, which undoing a remedy would.
    match model.spec_digest(&["replicas", "adapters", "trafficWeight"]).filter(|digest| *digest != stored.spec_digest) {
        None => stored.clone(),
        Some(spec_digest) => {
            let pods_were_changed = raises_a_limit(stored) || stored.steps_down > 0 || stored.cannot_grow.is_some();
            Recovery { spec_digest, resets: stored.resets + i32::from(pods_were_changed), ..Recovery::default() }
        }
    }
}

pub(super) fn raises_a_limit(recovery: &Recovery) -> bool {
    recovery.engine_memory_bytes.or(recovery.sidecar_memory_bytes).is_some()
}

pub(super) fn bytes(stored: Option<i64>) -> Option<Bytes> {
    stored.map(|bytes| Bytes(bytes.unsigned_abs()))
}

/// Adds remedies to `recovery`, and says so in the pending events. `pods` are those of the latest template: what happens to an older
/// one says nothing about this spec.
pub(crate) fn respond(
    recovery: &mut Recovery,
    pending_events: &mut [PendingEvent],
    pods: &[&PodState],
    capacity: impl Fn() -> NodeCapacity,
    now: Timestamp,
) {
    for PendingEvent { incident, .. } in pending_events.iter_mut().filter(|event| event.kind == Kind::Host) {
        let Some(seen) = pods.iter().find(|seen| seen.pod.name_any() == incident.pod) else {
            let is_waiting = !pods.is_empty() && !pods.iter().any(|seen| seen.has_node());
            if recovery.in_template && is_waiting && incident.time > recovery.last_action_time {
                incident.action = "The raised limit waits for a new pod, which has no node. Add one, or set \
                                   spec.resources.limits.memory so that the plan steps down"
                    .into();
                recovery.exhausted = Some(incident.clone());
            }
            continue;
        };
        let capacity = capacity();
        if let Some(action) = already_remedied(recovery, incident, seen) {
            incident.action = action;
        } else if let Some(action) = next_remedy(recovery, incident, seen, &capacity) {
            incident.action = action;
            recovery.last_action_time = Some(Time(whole_seconds(now)));
        } else {
            incident.action = format!("Nothing is left to try. {}", advice(recovery, incident, seen, &capacity));
            recovery.exhausted = Some(incident.clone());
        }
    }
    for (seen, why) in unreplaced(recovery, pods.iter().copied()) {
        if recovery.replaced.len() < MAX_REPLACEMENTS && !seen.holds_requests() {
            let (pod, uid) = (seen.pod.name_any(), seen.pod.uid().unwrap_or_default());
            recovery.replaced.push(ReplacedPod { pod, uid, message: shortened(why, 480) });
        }
    }
}

fn is_of_sidecar(kill: &Incident) -> bool {
    kill.container.as_deref() == Some(SIDECAR)
}

/// Replicas that die of one cause take one step between them, not one each.
fn already_remedied(recovery: &mut Recovery, kill: &Incident, seen: &PodState) -> Option<String> {
    let came_before = kill.time <= recovery.last_action_time;
    let container = kill.container.as_deref()?;
    if !is_of_sidecar(kill) && recovery.steps_down > 0 {
        let steps = recovery.steps_down;
        return (came_before || seen.steps_given() < steps).then(|| format!("The plan is at step {steps} already"));
    }
    let raised = bytes(if is_of_sidecar(kill) { recovery.sidecar_memory_bytes } else { recovery.engine_memory_bytes })?;
    let is_unraised = seen.memory_limit(container) < Some(raised);
    // It does not run for long enough to be resized.
    recovery.in_template |= is_unraised && !came_before;
    (came_before || is_unraised || seen.is_resizing())
        .then(|| format!("Its memory limit is being raised to {} already", raised.quantity()))
}

/// Gives up on raises, for the reason `why`, and lowers the plan in their place.
pub(crate) fn take_back(recovery: &mut Recovery, why: &str, capacity: &NodeCapacity, now: Timestamp) {
    let step = recovery.engine_memory_bytes.take().and_then(|_| capacity.step_after(recovery.steps_down));
    recovery.steps_down = step.map_or(recovery.steps_down, |(step, _)| step);
    (recovery.sidecar_memory_bytes, recovery.in_template) = (None, false);
    recovery.cannot_grow = Some(shortened(why, 480));
    recovery.last_action_time = Some(Time(whole_seconds(now)));
}

fn next_remedy(recovery: &mut Recovery, kill: &Incident, seen: &PodState, capacity: &NodeCapacity) -> Option<String> {
    let (growth, raised) = match is_of_sidecar(kill) {
        true => (Some(capacity.sidecar), &mut recovery.sidecar_memory_bytes),
        false => (capacity.engine, &mut recovery.engine_memory_bytes),
    };
    if let Some(growth) = growth.filter(|_| recovery.cannot_grow.is_none())
        && let Some(next) = growth.after(bytes(*raised))
    {
        let last = bytes(raised.replace(signed(next.0))).unwrap_or(growth.first);
        return Some(format!("Raised its memory limit from {} to {}", last.quantity(), next.quantity()));
    }
    // The sidecar adds the steps that it took by itself, after device OOMs, to those that it is given.
    let taken =
        seen.report().and_then(|report| report.steps_down.try_into().ok()).unwrap_or(0).max(recovery.steps_down);
    let (step, freed) = capacity.step_after(taken).filter(|_| !is_of_sidecar(kill))?;
    recovery.steps_down += step - taken;
    Some(format!("Lowered the plan to step {step} of {MAX_STEPS_DOWN}, which frees {freed}"))
}

fn advice(recovery: &Recovery, kill: &Incident, seen: &PodState, capacity: &NodeCapacity) -> String {
    if let Some(why) = &recovery.cannot_grow {
        return format!("Its limit cannot be raised: {why}. Make room, or lower what spec.limits sets");
    }
    let limit = kill.container.as_deref().and_then(|name| seen.memory_limit(name)).unwrap_or_default().quantity();
    match (is_of_sidecar(kill), capacity.engine) {
        (true, _) => format!("Its limit is {limit}, twice its plan: lower spec.limits.maxContext, or add replicas"),
        (false, Some(_)) => format!("Raise spec.memory.growTo above {limit}, or lower what spec.limits sets"),
        (false, None) => format!("Raise spec.resources.limits.memory above {limit}, or lower what spec.limits sets"),
    }
}

/// The pods that ask to be replaced and have not been marked for it, each with its reason.
fn unreplaced<'a>(recovery: &Recovery, pods: impl Iterator<Item = &'a PodState>) -> Vec<(&'a PodState, &'a str)> {
    let unmarked =
        pods.filter(|seen| recovery.replaced.iter().all(|it| Some(&it.uid) != seen.pod.metadata.uid.as_ref()));
    unmarked.filter_map(|seen| Some((seen, seen.report()?.beyond_repair.as_deref()?))).collect()
}

/// Why the user must step in, if the remedies have run out and the trouble has not.
pub(crate) fn exhausted(recovery: &Recovery, pods: &[&PodState], now: Timestamp) -> Option<Cause> {
    let of_memory = recovery.exhausted.as_ref().filter(|kill| is_recent(kill, now));
    let message = of_memory.map(|kill| format!("{}. {}", kill.message, kill.action)).or_else(|| {
        let broken = unreplaced(recovery, pods.iter().copied());
        let (seen, why) = broken.first().filter(|_| recovery.replaced.len() >= MAX_REPLACEMENTS)?;
        Some(format!(
            "The pod {} is beyond repair: {}. {MAX_REPLACEMENTS} pods have been replaced already. Mend that cause, \
             then delete the pod, or steer it to another node with spec.pod",
            seen.pod.name_any(),
            why.trim_end_matches('.'),
        ))
    });
    message.map(|message| Cause::new(Reason::RecoveryExhausted, message))
}

#[cfg(test)]
mod tests;
