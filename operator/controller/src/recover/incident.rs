//! One thing that happened to a pod, and its place in the status.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{Incident, Incidents};

use crate::observe::PodState;
use crate::status::{shortened, whole_seconds};

const KEPT: usize = 10;
/// How long an incident is held against a model. The kubelet forgets a container's crashes after as long.
const RECENT_SECONDS: i64 = 600;
const MAX_TEXT_BYTES: usize = 480;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The kernel killed a container for want of memory.
    Host,
    /// The GPU refused memory.
    Device,
    /// Kubernetes took the pod off its node.
    Eviction,
    /// A container got SIGKILL, and nothing says why.
    Unknown,
}

impl Kind {
    /// The reason of its event, and of OutOfMemory, given its name in the status.
    pub fn reason(name: &str) -> &'static str {
        match name {
            "Host" => "HostOOMKilled",
            "Device" => "DeviceOutOfMemory",
            "Eviction" => "Evicted",
            _ => "Killed",
        }
    }
}

/// An incident that the status does not have yet.
#[derive(Clone, Debug)]
pub(crate) struct PendingEvent {
    pub kind: Kind,
    pub incident: Incident,
}

impl PendingEvent {
    pub(super) fn new(kind: Kind, seen: &PodState, time: Timestamp, what: &str, action: &str) -> Self {
        let incident = Incident {
            time: Some(Time(whole_seconds(time))),
            pod: seen.pod.name_any(),
            kind: format!("{kind:?}"),
            message: shortened(what.trim_end_matches(['.', ' ']), MAX_TEXT_BYTES),
            action: shortened(action, MAX_TEXT_BYTES),
            ..Incident::default()
        };
        Self { kind, incident }
    }
}

/// `stored`, with those of `pending_events` that are of `kinds`.
pub(crate) fn record(stored: &Incidents, pending_events: &[PendingEvent], kinds: [Kind; 2]) -> Incidents {
    let Incidents { mut count, mut recent } = stored.clone();
    for event in pending_events.iter().filter(|event| kinds.contains(&event.kind)) {
        count += 1;
        recent.push(event.incident.clone());
    }
    recent.sort_by_key(|incident| incident.time.clone());
    recent.drain(..recent.len().saturating_sub(KEPT));
    Incidents { count, recent }
}

pub(crate) fn is_recent(incident: &Incident, now: Timestamp) -> bool {
    incident.time.as_ref().is_some_and(|time| now.duration_since(time.0).as_secs() < RECENT_SECONDS)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, pod_state};

    #[test]
    fn all_are_counted_and_the_latest_are_kept() {
        let event = |kind, second| PendingEvent::new(kind, &pod_state(json!({}), json!({})), at(second), "m", "a");
        let all: Vec<_> =
            (0..12).rev().map(|second| event(Kind::Host, second)).chain([event(Kind::Unknown, 5)]).collect();
        let oom = record(&Incidents { count: 1, recent: Vec::new() }, &all, [Kind::Host, Kind::Device]);
        assert_eq!((oom.count, oom.recent.len(), &oom.recent[0].time), (13, 10, &Some(Time(at(2)))));
    }
}
