//! Finds out how pods fare, from their status, their sidecars' reports and, as a last resort, their events.

mod diagnose;
mod fleet;
mod pod_state;
mod reports;
mod revisions;
mod rollout;
mod scheduler;
mod verdicts;

use std::sync::Arc;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use kube::{Api, Resource, ResourceExt};

pub(crate) use self::diagnose::{condition, containers, describe_exit};
pub(crate) use self::fleet::{Fleet, Replica};
pub(crate) use self::pod_state::PodState;
pub(crate) use self::reports::Reports;
pub(crate) use self::revisions::REVISION;
use self::revisions::Revisions;
pub(crate) use self::rollout::{Circumstances, rollout};
pub(crate) use self::verdicts::Verdicts;
use crate::children::deployed_template;
use crate::resource::model::ModelResource;
use crate::runtime::cache::child;
use crate::runtime::context::Context;
use crate::status::cause::Cause;

const PODS_AT_ONCE: usize = 16;

/// The model's pods, oldest first, with those that are ending or have ended.
pub(crate) async fn pods(context: &Context, model: &ModelResource) -> Vec<PodState> {
    let revisions = Revisions::of(&context.cache, model);
    let sight = async |pod: Arc<Pod>| {
        let (heard, verdict) = (context.reports.fetch(&pod).await, verdict(context, &pod).await);
        PodState { is_superseded: revisions.has_superseded(&pod), pod, heard, verdict }
    };
    let pod_states: Vec<_> = context.cache.pods_of(model).into_iter().map(sight).collect();
    stream::iter(pod_states).buffered(PODS_AT_ONCE).collect().await
}

async fn verdict(context: &Context, pod: &Pod) -> Option<Cause> {
    diagnose::unschedulable(pod).filter(|cause| cause.reason.is_for_want_of_room())?;
    context.verdicts.on(&context.client, pod).await
}

/// The model's replicas. `applied` is the template that this pass applied, which the cache may not show yet.
pub(crate) async fn fleet(context: &Context, model: &ModelResource, pods: &[PodState], applied: Option<&str>) -> Fleet {
    let deployment = child(&context.cache.deployments, model);
    let deployed = deployment.as_deref().and_then(deployed_template);
    let Some(template) = applied.or(deployed) else { return Fleet::default() };

    let (current, old): (Vec<_>, Vec<_>) =
        pods.iter().filter(|seen| seen.is_live()).partition(|seen| seen.is_of(template));
    let replicas: Vec<_> = current.into_iter().map(|seen| replica(context, seen)).collect();
    let up_to_date = deployment.as_deref().filter(|_| deployed == Some(template));
    Fleet {
        is_deployed: true,
        current: stream::iter(replicas).buffered(PODS_AT_ONCE).collect().await,
        old: old.iter().map(|seen| seen.pod.clone()).collect(),
        refusal: refusal(context, Revisions::of(&context.cache, model).latest(template)).await,
        is_overdue: up_to_date.is_some_and(diagnose::is_overdue),
        is_paused: old.iter().any(|seen| seen.holds_requests()),
    }
}

/// Why no pod can be made. The conditions of a Deployment and a ReplicaSet keep the first error for as long as there is
/// any, so the latest is only in the events.
async fn refusal(context: &Context, set: Option<&ReplicaSet>) -> Option<Cause> {
    let first = diagnose::replica_failure(set?)?;
    let latest = last_warning(context, set?, &["FailedCreate"]).await;
    let latest = latest.as_deref().and_then(|said| said.split_once("Error creating: ")).map(|(_, error)| error);
    Some(Cause::refusal("A pod", latest.unwrap_or(first)))
}

async fn replica(context: &Context, seen: &PodState) -> Replica {
    let cause = match seen.is_ready() {
        true => None,
        false => Some(
            obstacle(context, &seen.pod, seen.verdict.as_ref()).await.unwrap_or_else(|| diagnose::from_report(seen)),
        ),
    };
    Replica { plan: seen.report().and_then(|report| report.plan.clone()), pod: seen.pod.clone(), cause }
}

/// Fails with what keeps an inspect Job from running, if anything does.
pub(crate) async fn check_job(context: &Context, job: &Job, pod: Option<&Pod>) -> Result<(), Cause> {
    let refusal = |warning: String| Cause::refusal("The inspect Job's pod", &warning);
    let obstacle = match pod {
        Some(pod) => obstacle(context, pod, verdict(context, pod).await.as_ref()).await,
        // Unlike a Deployment, a Job has no condition for this.
        None => last_warning(context, job, &["FailedCreate"]).await.map(refusal),
    };
    obstacle.map_or(Ok(()), Err)
}

/// What keeps the pod's containers from starting, if anything does.
async fn obstacle(context: &Context, pod: &Pod, verdict: Option<&Cause>) -> Option<Cause> {
    if let Some(verdict) = verdict {
        return Some(Cause::new(
            verdict.reason,
            format!("The pod {} has no node. {}", pod.name_any(), verdict.message),
        ));
    }
    match diagnose::from_status(pod) {
        None if diagnose::is_being_set_up(pod) => {
            let warning = last_warning(context, pod, &["FailedMount", "FailedAttachVolume"]).await?;
            Some(diagnose::from_mount_failure(pod, &warning))
        }
        obstacle => obstacle,
    }
}

/// The message of the latest Warning event about `object` that has one of `reasons`.
async fn last_warning(context: &Context, object: &impl Resource, reasons: &[&str]) -> Option<String> {
    // Most objects are past needing this within moments, and listing events is dear.
    if Timestamp::now().duration_since(object.creation_timestamp()?.0).as_secs() < 3 {
        return None;
    }
    let about = ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", object.uid()?)).limit(64);
    let listed = Api::<Event>::namespaced(context.client.clone(), &object.namespace()?).list(&about).await;
    let events = listed.inspect_err(|error| tracing::warn!(%error, "cannot list events")).ok()?;
    let wanted = events.into_iter().filter(|event| reasons.contains(&event.reason.as_deref().unwrap_or_default()));
    wanted.max_by_key(|event| event.last_timestamp.clone())?.message
}
