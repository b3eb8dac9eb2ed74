//! The conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use plimsoll_api::{Incidents, PlanFigures};
use plimsoll_protocol::Reason as Kind;

use super::{figures, memory, shortened, whole_seconds};
use crate::observe::{Fleet, PodState};
use crate::resource::model::ModelResource;
use crate::status::cause::{Cause, Outlook, Reason};

pub(super) const READY: &str = "Ready";
pub(super) const FITS: &str = "Fits";
pub(super) const SCHEDULED: &str = "Scheduled";
pub(super) const RECONCILING: &str = "Reconciling";
pub(super) const STALLED: &str = "Stalled";
pub(super) const MEMORY_PRESSURE: &str = "MemoryPressure";
const OUT_OF_MEMORY: &str = "OutOfMemory";

/// Messages quote pods, which may say anything at any length.
const MAX_MESSAGE_BYTES: usize = 2048;

pub(super) struct Situation<'a> {
    /// The one thing that the user most needs to know, unless all is well.
    pub cause: Option<&'a Cause>,
    pub wanted: usize,
    pub autoscales: bool,
    /// Whether the operator's plan is for another GPU than a replica has found.
    pub is_on_other_gpu: bool,
    pub fleet: &'a Fleet,
    pub pods: &'a [PodState],
    pub oom: &'a Incidents,
    pub planned: Option<&'a PlanFigures>,
    pub measured: Option<&'a PlanFigures>,
}

/// A condition without its type and times.
pub(super) struct Verdict {
    holds: Option<bool>,
    reason: String,
    message: String,
}

pub(super) fn verdict(holds: Option<bool>, reason: impl ToString, message: impl Into<String>) -> Verdict {
    Verdict { holds, reason: reason.to_string(), message: message.into() }
}

pub(super) fn all(situation: &Situation, model: &ModelResource, now: Timestamp) -> Vec<Condition> {
    let verdicts = [
        (READY, situation.ready()),
        (FITS, situation.fits()),
        (SCHEDULED, situation.scheduled()),
        (RECONCILING, situation.abnormal(|outlook| outlook != Outlook::Stalled, "Waiting for a change: see Stalled")),
        (STALLED, situation.abnormal(|outlook| outlook == Outlook::Stalled, "Still going: see Reconciling")),
        (MEMORY_PRESSURE, memory::pressure(situation.pods)),
        (OUT_OF_MEMORY, memory::out_of_memory(situation.oom, now)),
    ];
    let stamped = verdicts.map(|(type_, Verdict { holds, reason, message })| {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let unchanged = model.status.condition(type_).filter(|last| last.status == status);
        Condition {
            type_: type_.into(),
            status: status.into(),
            reason,
            message: shortened(&message, MAX_MESSAGE_BYTES),
            observed_generation: Some(model.generation()),
            last_transition_time: unchanged.map_or(Time(whole_seconds(now)), |last| last.last_transition_time.clone()),
        }
    });
    stamped.into()
}

impl Situation<'_> {
    fn causes(&self) -> impl Iterator<Item = &Cause> {
        self.cause.into_iter().chain(self.fleet.causes())
    }

    /// Why the operator's plan, or a replica's, does not fit.
    pub fn misfit(&self) -> Option<(Kind, &str)> {
        self.causes().find_map(|cause| match cause.reason {
            Reason::DoesNotFit(kind) | Reason::Engine(kind @ Kind::InvalidSizing) => Some((kind, &*cause.message)),
            _ => None,
        })
    }

    fn ready(&self) -> Verdict {
        match (self.fleet.ready(), self.cause) {
            (0, Some(cause)) => verdict(Some(false), cause.reason, &cause.message),
            (0, None) if self.autoscales => {
                verdict(Some(true), "ScaledToZero", "It sleeps until a request comes to status.url")
            }
            (0, None) => verdict(Some(true), "ScaledToZero", "spec.replicas is 0"),
            (ready, _) => {
                verdict(Some(true), "Serving", format!("Replicas that take requests: {ready} of {}", self.wanted))
            }
        }
    }

    fn fits(&self) -> Verdict {
        if let Some((kind, message)) = self.misfit() {
            verdict(Some(false), kind, message)
        } else if let Some(plan) = self.planned.filter(|_| !self.is_on_other_gpu).and_then(figures::describe) {
            verdict(Some(true), "Planned", plan)
        } else if self.planned.is_none() {
            verdict(None, "NotPlanned", "There is no plan for this spec yet")
        } else if let Some(plan) = self.measured.and_then(figures::describe) {
            verdict(Some(true), "Measured", plan)
        } else {
            verdict(
                None,
                "GpuNotDescribed",
                "Unknown until a pod reports. To know now, set spec.gpu.type or spec.gpu.memory",
            )
        }
    }

    fn scheduled(&self) -> Verdict {
        if let Some(cause) = self.causes().find(|cause| cause.reason.is_about_scheduling()) {
            verdict(Some(false), cause.reason, &cause.message)
        } else if self.fleet.total() == 0 && self.cause.is_some() {
            verdict(None, "NoPods", "There are no pods yet")
        } else if self.fleet.all_have_nodes() {
            verdict(Some(true), "Scheduled", "No pod is waiting for a node")
        } else {
            verdict(None, "Pending", "The scheduler has yet to look at a pod")
        }
    }

    /// Reconciling or Stalled. Both carry the same reason, so that one column can show it whichever is true.
    fn abnormal(&self, holds_for: fn(Outlook) -> bool, otherwise: &str) -> Verdict {
        match self.cause {
            Some(cause) if holds_for(cause.reason.outlook()) => verdict(Some(true), cause.reason, &cause.message),
            Some(cause) => verdict(Some(false), cause.reason, otherwise),
            None => verdict(Some(false), self.ready().reason, "The pods are as the spec asks"),
        }
    }
}
