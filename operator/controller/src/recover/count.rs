//! Finds the incidents that have not been counted yet.
//!
//! What has been counted is stored in the same write as the count, so a write that is lost loses both, and the next
//! pass finds the same pending events.

use jiff::Timestamp;
use kube::ResourceExt;
use plimsoll_api::{CountedPod, Incident, ModelDeploymentStatus};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Oom, OomKind};

use super::exits::{Exit, eviction, exits};
use super::{Kind, PendingEvent};
use crate::children::ENGINE;
use crate::observe::PodState;
use crate::status::figures::signed;

/// Twice what a pod's status can show at once.
const KEPT_CONTAINERS: usize = 8;
/// Evicted pods can lie about for ever. After this long they are passed over, and so need not be remembered.
const EVICTION_SECONDS: i64 = 3600;
/// After this many kills of one container with no cause shown, the next are taken for OOM kills. On cgroup v2 the kernel
/// leaves no process to tell of one, and containerd can miss it.
const UNEXPLAINED_KILLS: usize = 2;
/// How far the sidecar's time for an OOM may lie from the runtime's for the exit.
const SAME_EXIT_SECONDS: i64 = 5;
const RESTARTED: &str = "The kubelet restarts the container";

/// The pending events, oldest first, and what will have been counted once they are stored.
pub(crate) fn count(
    status: &ModelDeploymentStatus,
    pods: &[PodState],
    now: Timestamp,
) -> (Vec<PendingEvent>, Vec<CountedPod>) {
    let is_history = |seen: &PodState| {
        !seen.is_live()
            && eviction(&seen.pod).is_some_and(|(at, _)| now.duration_since(at).as_secs() > EVICTION_SECONDS)
    };
    let (mut pending_events, mut all_counted) = (Vec::new(), Vec::new());
    for seen in pods.iter().filter(|seen| !is_history(seen)) {
        let blank = CountedPod { uid: seen.pod.uid().unwrap_or_default(), ..CountedPod::default() };
        let mut counted = status.counted.iter().find(|it| it.uid == blank.uid).unwrap_or(&blank).clone();
        pending_events.extend(container_exits(status, seen, &mut counted));
        pending_events.extend(device_ooms(seen, &mut counted, now));
        if let Some((time, why)) = eviction(&seen.pod).filter(|_| !counted.evicted) {
            counted.evicted = true;
            let what = format!("The pod {} was evicted: {why}", seen.pod.name_any());
            pending_events.push(PendingEvent::new(Kind::Eviction, seen, time, &what, "The Deployment replaces it"));
        }
        all_counted.extend((counted != blank).then_some(counted));
    }
    pending_events.sort_by_key(|event| event.incident.time.clone());
    (pending_events, all_counted)
}

fn container_exits(status: &ModelDeploymentStatus, seen: &PodState, counted: &mut CountedPod) -> Vec<PendingEvent> {
    let mut pending_events = Vec::new();
    for exit in exits(&seen.pod) {
        let mut kind = exit.kind(&seen.pod);
        // The last exit of a pod that ends in good order is not worth a write.
        if counted.containers.contains(&exit.id) || (kind.is_none() && !seen.is_live()) {
            continue;
        }
        let mut reported = None;
        if exit.container == ENGINE {
            pending_events.extend(missed_kills(status, seen, &exit, exit.ordinal - counted.engine_exits - 1));
            counted.engine_exits = exit.ordinal;
            let is_this_exit = |time: Timestamp| {
                exit.started <= Some(time) && time.duration_since(exit.finished).abs().as_secs() <= SAME_EXIT_SECONDS
            };
            reported = host_ooms(seen).filter(|&(time, _)| is_this_exit(time)).last().map(|(_, oom)| phase(oom));
            kind = kind.map(|kind| if reported.is_some() { Kind::Host } else { kind });
        }
        let phase = reported.or_else(|| exit.phase(&seen.pod).map(String::from));
        let kill = kind.map(|kind| killed(kind, seen, exit.container, exit.finished, phase));
        pending_events.extend(kill.map(|kill| presume_oom_if_repeated(status, kill)));
        counted.containers.push(exit.id);
    }
    counted.containers.drain(..counted.containers.len().saturating_sub(KEPT_CONTAINERS));
    pending_events
}

fn presume_oom_if_repeated(status: &ModelDeploymentStatus, mut kill: PendingEvent) -> PendingEvent {
    let Incident { kind, pod, container, .. } = &kill.incident;
    let earlier = status.kills.recent.iter().filter(|it| (&it.kind, &it.pod, &it.container) == (kind, pod, container));
    if earlier.count() >= UNEXPLAINED_KILLS {
        let container = container.as_deref().unwrap_or_default();
        kill.incident.message = format!(
            "The {container} container of the pod {pod} keeps being killed (exit code 137) with no cause shown, \
             most likely for want of memory"
        );
        (kill.kind, kill.incident.kind) = (Kind::Host, format!("{:?}", Kind::Host));
    }
    kill
}

/// Of `missed` exits that came and went before `next` while no operator looked, those that the sidecar knows were OOMs.
fn missed_kills(status: &ModelDeploymentStatus, seen: &PodState, next: &Exit, missed: i32) -> Vec<PendingEvent> {
    let of_this_pod = status.oom.recent.iter().filter(|oom| Some(&oom.pod) == seen.pod.metadata.name.as_ref());
    let last_counted = of_this_pod.filter_map(|oom| Some(oom.time.as_ref()?.0)).max();
    let between = host_ooms(seen).filter(|&(time, _)| last_counted < Some(time) && Some(time) <= next.started);
    let kills = between.map(|(time, oom)| killed(Kind::Host, seen, ENGINE, time, Some(phase(oom))));
    kills.take(missed.try_into().unwrap_or(0)).collect()
}

fn host_ooms(seen: &PodState) -> impl Iterator<Item = (Timestamp, &Oom)> {
    let ooms = seen.report().into_iter().flat_map(|report| &report.ooms).filter(|oom| oom.kind == OomKind::Host);
    ooms.filter_map(|oom| Some((crate::status::whole_seconds(oom.time.parse().ok()?), oom)))
}

fn phase(oom: &Oom) -> String {
    format!("{:?}", oom.phase)
}

fn killed(kind: Kind, seen: &PodState, container: &str, time: Timestamp, phase: Option<String>) -> PendingEvent {
    let which = format!("the {container} container of the pod {}", seen.pod.name_any());
    let what = match kind {
        Kind::Host => format!("The kernel killed {which} for want of memory"),
        _ => format!("Something killed {which} (exit code 137), and nothing shows that it was out of memory"),
    };
    let mut event =
        PendingEvent::new(kind, seen, time, &what, if seen.is_live() { RESTARTED } else { "The pod was ending" });
    (event.incident.container, event.incident.phase) = (Some(container.into()), phase);
    event
}

fn device_ooms(seen: &PodState, counted: &mut CountedPod, now: Timestamp) -> Vec<PendingEvent> {
    let Some(report) = seen.report() else { return Vec::new() };
    let instance: String = report.instance.chars().take(64).collect();
    let last_counted = if instance == counted.instance { counted.number } else { 0 };
    let fresh = report.ooms.iter().filter(|oom| oom.kind == OomKind::Device && i64::from(oom.number) > last_counted);
    let pending_events = fresh.map(|oom| {
        (counted.instance, counted.number) = (instance.clone(), oom.number.into());
        let figure = |bytes: Option<Bytes>, words| bytes.map(|bytes| format!(", {words} {bytes}")).unwrap_or_default();
        let (asked, free) = (figure(oom.requested_bytes, "asked for"), figure(oom.free_bytes, "with free memory at"));
        let gpu = oom.gpu.map_or("The GPU".into(), |gpu| format!("GPU {gpu}"));
        let what = format!("{gpu} of the pod {} ran out of memory{asked}{free}", seen.pod.name_any());
        let mut event = PendingEvent::new(Kind::Device, seen, oom.time.parse().unwrap_or(now), &what, &oom.action);
        (event.incident.container, event.incident.phase) = (Some(ENGINE.into()), Some(phase(oom)));
        event.incident.requested_bytes = oom.requested_bytes.map(|bytes| signed(bytes.0));
        event.incident.gpu = oom.gpu.map(i64::from);
        event.incident.free_bytes = oom.free_bytes.map(|bytes| signed(bytes.0));
        event
    });
    pending_events.collect()
}

#[cfg(test)]
mod tests;
