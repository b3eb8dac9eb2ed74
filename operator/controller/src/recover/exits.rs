//! Reads from a pod's status how its containers, or the pod itself, came to end.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};

use super::Kind;
use crate::children::{ENGINE, SIDECAR};
use crate::observe::{condition, containers};

const SIGKILLED: i32 = 137;

/// The end of one container.
pub(super) struct Exit<'a> {
    pub container: &'a str,
    /// Enough of the runtime's id to tell it from the pod's other containers.
    pub id: String,
    /// Its place among the exits of containers of this name, from 1.
    pub ordinal: i32,
    pub started: Option<Timestamp>,
    pub finished: Timestamp,
    state: &'a ContainerStateTerminated,
}

/// The exits that the status still shows, which is at most two for each container. The earlier one comes first.
pub(super) fn exits(pod: &Pod) -> impl Iterator<Item = Exit<'_>> {
    // A mesh's proxy is not ours to count, nor to make room for.
    containers(pod).filter(|status| [ENGINE, SIDECAR].contains(&&*status.name)).flat_map(|status| {
        let (last, now) = (status.last_state.as_ref(), status.state.as_ref());
        // The count rises when the next container starts, and while that waits, the last state is the latest.
        let is_waiting = now.is_some_and(|state| state.waiting.is_some());
        let states = [(last, status.restart_count + i32::from(is_waiting)), (now, status.restart_count + 1)];
        states.into_iter().filter_map(|(state, ordinal)| {
            let state = state?.terminated.as_ref()?;
            // A container that the kubelet has merely lost track of has no id.
            let id = state.container_id.as_ref()?.rsplit('/').next()?.chars().take(16).collect();
            let (started, finished) = (state.started_at.as_ref().map(|time| time.0), state.finished_at.as_ref()?.0);
            Some(Exit { container: &status.name, id, ordinal, started, finished, state })
        })
    })
}

impl Exit<'_> {
    /// What it counts as, if anything. A pod that is told to stop is killed at the end of its grace, which is no riddle.
    pub fn kind(&self, pod: &Pod) -> Option<Kind> {
        let was_killed = self.state.exit_code == SIGKILLED;
        // When only the keeper's child is killed, the runtime may say no more than `Error`.
        let keeper_knows =
            self.state.message.as_ref().is_some_and(|said| said.contains(plimsoll_protocol::Exit::OOM_KILLED));
        // On cgroup v1 it may also say `OOMKilled` of one that outlived an OOM in its pod, and ended otherwise.
        if was_killed && (keeper_knows || self.state.reason.as_deref() == Some("OOMKilled")) {
            return Some(Kind::Host);
        }
        (was_killed && told_to_stop(pod).is_none_or(|told| self.finished < told)).then_some(Kind::Unknown)
    }

    /// What the replica was doing, as far as the pod's readiness shows.
    pub fn phase(&self, pod: &Pod) -> Option<&'static str> {
        let ready = condition(pod, "Ready")?;
        let since = ready.last_transition_time.as_ref()?.0;
        match ready.status == "True" {
            true => (since <= self.finished).then_some("Serving"),
            false => Some(if since > self.started? { "Serving" } else { "Loading" }),
        }
    }
}

fn told_to_stop(pod: &Pod) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or_default());
    let deleted = pod.metadata.deletion_timestamp.as_ref().and_then(|deadline| deadline.0.checked_sub(grace).ok());
    deleted.into_iter().chain(eviction(pod).map(|(time, _)| time)).min()
}

/// When and why the kubelet, a drain or the scheduler took the pod off its node, if one did.
pub(super) fn eviction(pod: &Pod) -> Option<(Timestamp, &str)> {
    let status = pod.status.as_ref()?;
    let target = condition(pod, "DisruptionTarget").filter(|target| target.status == "True");
    if target.is_none() && status.reason.as_deref() != Some("Evicted") {
        return None;
    }
    // A pod that is evicted for passing its own limit on disk is not marked as a target.
    let ended = containers(pod).filter_map(|it| it.state.as_ref()?.terminated.as_ref()?.finished_at.as_ref()).min();
    let marked = target.and_then(|it| it.last_transition_time.as_ref());
    let time = marked.or(ended).or(condition(pod, "Ready").and_then(|it| it.last_transition_time.as_ref()));
    let why = status.message.as_deref().or(target.and_then(|it| it.message.as_deref()));
    Some((time.or(pod.metadata.creation_timestamp.as_ref())?.0, why.unwrap_or("no reason is given")))
}
