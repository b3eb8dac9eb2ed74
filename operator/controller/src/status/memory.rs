//! The conditions about memory: MemoryPressure and OutOfMemory.

use std::cmp::Reverse;

use jiff::Timestamp;
use kube::ResourceExt;
use plimsoll_api::{Incident, Incidents};
use plimsoll_protocol::Pressure;

use super::conditions::{Verdict, verdict};
use crate::children::ADMIN_PORT;
use crate::observe::PodState;
use crate::recover::{Kind, is_recent};

/// The replica that is worst off speaks for all.
pub(super) fn pressure(pods: &[PodState]) -> Verdict {
    let pressed = pods.iter().filter_map(|seen| {
        let report = seen.report().filter(|report| report.pressure > Pressure::Normal)?;
        Some((seen.pod.name_any(), report.pressure, report.shortage.as_ref()?))
    });
    if let Some((pod, level, shortage)) = pressed.min_by_key(|&(_, level, _)| Reverse(level)) {
        let message = format!("Memory pressure in the pod {pod} is {level:?}: {}", shortage.message);
        verdict(Some(true), format!("{:?}", shortage.reason), message)
    } else if let Some(silent) = pods.iter().find(|seen| matches!(seen.heard, Some(Err(_)))) {
        let advice = format!("the operator must be let through to port {ADMIN_PORT}");
        verdict(None, "NoReport", format!("The pod {} gives no report: {advice}", silent.pod.name_any()))
    } else {
        verdict(Some(false), "NoPressure", "No replica is short of memory")
    }
}

pub(super) fn out_of_memory(oom: &Incidents, now: Timestamp) -> Verdict {
    match oom.recent.last().filter(|last| is_recent(last, now)) {
        Some(last) => verdict(Some(true), Kind::reason(&last.kind), describe(last)),
        None => verdict(Some(false), "NoRecentOOM", "No replica has run out of memory in the last 10 minutes"),
    }
}

/// What happened, and what was done.
pub(super) fn describe(incident: &Incident) -> String {
    let mut action = incident.action.chars();
    let capital: String = action.next().into_iter().flat_map(char::to_uppercase).collect();
    format!("{}. {capital}{}", incident.message, action.as_str())
}
