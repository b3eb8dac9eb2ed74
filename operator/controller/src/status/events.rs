//! The events that a change of status calls for.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::runtime::events::{Event, EventType};
use plimsoll_api::ModelDeploymentStatus;

use super::conditions::{FITS, MEMORY_PRESSURE, READY, RECONCILING, STALLED};
use super::memory::describe;
use super::{Summary, shortened};
use crate::recover::{Kind, PendingEvent};
use crate::resource::model::ModelResource;
use crate::status::cause::Outlook;

/// The API server refuses a longer note.
const MAX_NOTE_BYTES: usize = 1024;

pub(super) fn between(model: &ModelResource, summary: &Summary) -> Vec<Event> {
    let (old, new) = (&model.status, &summary.status);
    let warnings = new.warnings.iter().filter(|warning| !old.warnings.contains(warning));
    let mut events: Vec<_> = warnings.map(|it| event(EventType::Warning, &it.reason, &it.message)).collect();

    for PendingEvent { incident, .. } in &summary.pending_events {
        events.push(event(EventType::Warning, Kind::reason(&incident.kind), &describe(incident)));
    }
    for it in new.recovery.replaced.iter().filter(|pod| !old.recovery.replaced.contains(pod)) {
        events.push(event(
            EventType::Warning,
            "ReplacingPod",
            &format!("The pod {} is beyond repair: {}", it.pod, it.message),
        ));
    }
    if new.recovery.in_template && !old.recovery.in_template {
        let message = "The pods cannot be resized in place, so new ones get the raised limit";
        events.push(event(EventType::Normal, "CannotResize", message));
    }
    if let Some(why) = new.recovery.cannot_grow.as_ref().filter(|_| old.recovery.cannot_grow.is_none()) {
        events.push(event(EventType::Warning, "CannotGrow", &format!("The raise of memory is taken back: {why}")));
    }
    if model.autoscales() && old.url.is_some() && old.desired_replicas != new.desired_replicas {
        let (from, to) = (old.desired_replicas, new.desired_replicas);
        let reason = if to > from { "ScaledUp" } else { "ScaledDown" };
        events.push(event(EventType::Normal, reason, &format!("From {from} replicas to {to}, by spec.autoscaling")));
    }
    events.extend(pressure(old, new));
    if let Some(fits) = holding(new, FITS)
        && holding(old, FITS).is_none_or(|last| last.message != fits.message)
    {
        events.push(event(EventType::Normal, &fits.reason, &fits.message));
    }
    if let Some(now) = headline(new)
        && headline(old).is_none_or(|last| is_new(last, now))
        // Each of those has its own event.
        && now.reason != Kind::reason("Device")
    {
        let is_wrong = summary.outlook > Some(Outlook::Progress);
        events.push(event(if is_wrong { EventType::Warning } else { EventType::Normal }, &now.reason, &now.message));
    }
    events
}

fn pressure(old: &ModelDeploymentStatus, new: &ModelDeploymentStatus) -> Option<Event> {
    let now = new.condition(MEMORY_PRESSURE)?;
    match (holding(old, MEMORY_PRESSURE), now.status.as_str()) {
        (Some(last), _) if last.reason == now.reason => None,
        (_, "True") => Some(event(EventType::Warning, &now.reason, &now.message)),
        (Some(_), "False") => Some(event(EventType::Normal, "PressureCleared", &now.message)),
        _ => None,
    }
}

fn holding<'a>(status: &'a ModelDeploymentStatus, type_: &str) -> Option<&'a Condition> {
    status.condition(type_).filter(|condition| condition.status == "True")
}

fn headline(status: &ModelDeploymentStatus) -> Option<&Condition> {
    [STALLED, RECONCILING, READY].into_iter().find_map(|type_| holding(status, type_))
}

/// A message that only moves on, as a download's does, is not news. An edit that stalls in another way is.
fn is_new(last: &Condition, now: &Condition) -> bool {
    let was_edited = last.observed_generation != now.observed_generation;
    last.reason != now.reason || (now.type_ == STALLED && was_edited && last.message != now.message)
}

fn event(type_: EventType, reason: &str, message: &str) -> Event {
    let note = Some(shortened(message, MAX_NOTE_BYTES));
    Event { type_, reason: reason.into(), note, action: "Reconcile".into(), secondary: None }
}
