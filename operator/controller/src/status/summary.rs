//! Puts what a pass found into one status.

use jiff::Timestamp;
use kube::ResourceExt;
use plimsoll_api::{
    AdapterStatus, ApiKeyStatus, CountedPod, FailedInspection, InspectedModel, ModelDeploymentStatus, PinnedEngine,
    PlanFigures, PlanStatus, Recovery, Warning, labels,
};
use plimsoll_plan::Bytes;

use super::conditions::{self, Situation};
use super::figures;
use crate::observe::{Fleet, PodState, Replica};
use crate::recover::{self, Kind, PendingEvent};
use crate::resource::model::ModelResource;
use crate::status::cause::{Cause, Outlook};
use crate::status::warnings;

/// What the steps have learned, as far as they came.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub warnings: Vec<Warning>,
    pub model: Option<InspectedModel>,
    pub previous_model: Option<InspectedModel>,
    pub failed_inspection: Option<FailedInspection>,
    pub api_key: Option<ApiKeyStatus>,
    pub planned: Option<PlanFigures>,
    /// Those of the spec that was last applied.
    pub served_names: Vec<String>,
    pub adapters: Vec<AdapterStatus>,
    /// How many there should be, unless the spec cannot be read.
    pub replicas: Option<i32>,
    pub url: Option<String>,
    pub engine: Option<PinnedEngine>,
    pub pending_events: Vec<PendingEvent>,
    pub counted: Vec<CountedPod>,
    pub recovery: Recovery,
    /// The digest of the pod template, once the Deployment has it.
    pub template: Option<String>,
}

impl Findings {
    /// What earlier passes learned that this one cannot work out again.
    pub fn remembered(model: &ModelResource) -> Self {
        let recovery = recover::in_force(model);
        let backup = model.backed_up_status().unwrap_or_default();
        let ModelDeploymentStatus { engine, failed_inspection, served_names, api_key, .. } = model.status.clone();
        let found = if model.status.model.is_some() { &model.status } else { &backup };
        let (latest, previous) = (found.model.clone(), found.previous_model.clone());
        let is_asked_for = |found: &Option<_>| found.as_ref().is_some_and(|found| model.asks_for(found));
        let is_undone = !is_asked_for(&latest) && is_asked_for(&previous);
        let (model, previous_model) = if is_undone { (previous, None) } else { (latest, previous) };
        let (adapters, engine) = (found.adapters.clone(), engine.or(backup.engine));
        // Whoever may read the resource could test guesses against it.
        let api_key = api_key.map(|status| ApiKeyStatus { verifier: None, ..status });
        Self {
            model,
            previous_model,
            engine,
            failed_inspection,
            served_names,
            adapters,
            api_key,
            recovery,
            ..Self::default()
        }
    }
}

#[derive(Debug)]
pub(crate) struct Summary {
    pub status: ModelDeploymentStatus,
    /// Nothing, once the resource is as its spec asks.
    pub outlook: Option<Outlook>,
    /// The incidents that this status is the first to have.
    pub pending_events: Vec<PendingEvent>,
}

impl Summary {
    /// `halt` is what stopped the steps short of applying the spec.
    pub fn new(
        model: &ModelResource,
        findings: Findings,
        halt: Option<Cause>,
        fleet: &Fleet,
        pods: &[PodState],
        now: Timestamp,
    ) -> Self {
        let wanted = findings.replicas.map_or(fleet.total(), |replicas| replicas.try_into().unwrap_or(0));
        let cause = halt.or_else(|| fleet.cause(wanted));
        let (planned, measured) = (findings.planned, measured(model, fleet));
        let oom = recover::record(&model.status.oom, &findings.pending_events, [Kind::Host, Kind::Device]);
        // Others are expected to hold some of a shared card.
        let gpu = model.spec.as_ref().ok().and_then(|spec| spec.gpu.as_ref());
        let is_part = gpu.is_some_and(|it| it.memory.is_none() && it.is_shared());
        let other_gpu = planned
            .as_ref()
            .zip(measured.as_ref())
            .filter(|_| !is_part)
            .and_then(|(it, found)| warnings::other_gpu(it, found));
        let fallbacks = warnings::kernel_fallbacks(pods, &model.status.warnings);
        let situation = Situation {
            cause: cause.as_ref(),
            wanted,
            autoscales: model.autoscales(),
            is_on_other_gpu: other_gpu.is_some(),
            fleet,
            pods,
            oom: &oom,
            planned: planned.as_ref(),
            measured: measured.as_ref(),
        };
        let conditions = conditions::all(&situation, model, now);

        let fitting = planned.as_ref().filter(|_| situation.misfit().is_none());
        let limits = measured.as_ref().or(fitting).and_then(|figures| figures.limits);
        let count = |count: usize| i32::try_from(count).unwrap_or(i32::MAX);
        let status = ModelDeploymentStatus {
            observed_generation: model.generation(),
            conditions,
            warnings: findings.warnings.into_iter().chain(other_gpu).chain(fallbacks).collect(),
            desired_replicas: count(wanted),
            replicas: count(fleet.total()),
            ready_replicas: count(fleet.ready()),
            updated_replicas: count(fleet.current.len()),
            selector: Some(format!("{}={}", labels::MODEL, model.name())),
            url: findings.url.filter(|_| fleet.is_deployed),
            engine: findings.engine,
            served_names: findings.served_names,
            adapters: findings.adapters,
            api_key: findings.api_key,
            model: findings.model,
            previous_model: findings.previous_model,
            failed_inspection: findings.failed_inspection,
            plan: (planned.is_some() || measured.is_some()).then_some(PlanStatus { limits, planned, measured }),
            oom,
            kills: recover::record(&model.status.kills, &findings.pending_events, [Kind::Eviction, Kind::Unknown]),
            recovery: findings.recovery,
            counted: findings.counted,
        };
        Self { status, outlook: cause.map(|cause| cause.reason.outlook()), pending_events: findings.pending_events }
    }
}

/// The plan of the oldest replica that has one. One that misses a report keeps its last, or the status would flap.
fn measured(model: &ModelResource, fleet: &Fleet) -> Option<PlanFigures> {
    let last = model.status.plan.as_ref().and_then(|plan| plan.measured.as_ref());
    let downloads = model.spec.as_ref().is_ok_and(|spec| !spec.model.uri.starts_with("pvc://"));
    fleet.current.iter().find_map(|Replica { pod, plan, .. }| match plan {
        Some(plan) => {
            let disk = if downloads { plan.disk_bytes } else { Bytes(0) };
            plan.fits.then(|| PlanFigures { pod: Some(pod.name_any()), ..figures::of(plan, disk) })
        }
        None => last.filter(|last| last.pod == pod.metadata.name).cloned(),
    })
}
