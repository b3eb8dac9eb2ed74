//! Writes the Services, the Deployment and the PodDisruptionBudget, by server-side apply, when they differ from what was last written.

use std::fmt::Debug;

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentStrategy};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::reflector::Store;
use kube::{Api, Resource, ResourceExt};
use plimsoll_api::ApiKeys;
use plimsoll_api::labels::MANAGER;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::children::revert::{self, Edit, RESTARTED_AT};
use crate::children::{self, Rollout, deployed_template, digest, service, strategy};
use crate::observe::{Circumstances, PodState, rollout};
use crate::resource::model::{ModelResource, owns};
use crate::runtime::cache::{child, child_named};
use crate::runtime::context::Context;
use crate::status::cause::{Cause, Halt, Reason};

trait Child:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + k8s_openapi::Resource
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
{
}

impl Child for Service {}
impl Child for Deployment {}
impl Child for PodDisruptionBudget {}

/// Writes neither if the name of either is taken. With no `deployment`, the one that there is stays as it is.
pub(crate) async fn children(
    context: &Context,
    model: &ModelResource,
    service: Service,
    deployment: Option<Deployment>,
) -> Result<(), Halt> {
    let existing_service = existing(context, model, &context.cache.services, model.name()).await?;
    let existing_deployment = existing(context, model, &context.cache.deployments, model.name()).await?;
    apply(context, model, service, existing_service).await?;
    let Some(deployment) = deployment else { return Ok(()) };
    apply(context, model, deployment, existing_deployment).await
}

/// It stays once the pods have gone, so that the mesh knows the next ones from their start.
pub(crate) async fn headless_service(context: &Context, model: &ModelResource, pods: &[PodState]) -> Result<(), Halt> {
    match children::headless_service(model, pods.iter().map(|seen| &*seen.pod)) {
        Some(wanted) => unless_taken(context, model, &context.cache.services, wanted).await,
        None => Ok(()),
    }
}

/// An object of this name that is not ours is the user's way of having their own, and stops nothing.
async fn unless_taken<K: Child>(
    context: &Context,
    model: &ModelResource,
    store: &Store<K>,
    wanted: K,
) -> Result<(), Halt> {
    match existing(context, model, store, &wanted.name_any()).await {
        Err(Halt::Because(_)) => Ok(()),
        existing => apply(context, model, wanted, existing?).await,
    }
}

pub(crate) async fn budget(
    context: &Context,
    model: &ModelResource,
    wanted: Option<PodDisruptionBudget>,
) -> Result<(), Halt> {
    match (wanted, child(&context.cache.budgets, model)) {
        (Some(wanted), _) => unless_taken(context, model, &context.cache.budgets, wanted).await,
        (None, Some(ours)) => {
            let this_one =
                DeleteParams::default().preconditions(Preconditions { uid: ours.uid(), resource_version: None });
            match api::<PodDisruptionBudget>(context, model).delete(model.name(), &this_one).await {
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
                deleted => deleted.map(drop).map_err(Halt::api("PodDisruptionBudget")),
            }
        }
        (None, None) => Ok(()),
    }
}

/// Whether a pod, or the template that the next is made from, lets in requests that the spec's keys would not.
pub(crate) fn needs_fence(context: &Context, model: &ModelResource, pods: &[PodState]) -> bool {
    let deployment = child(&context.cache.deployments, model);
    pods.iter().any(|seen| seen.bypasses(model.keys())) || deployment.is_some_and(|it| bypasses_keys(&it, model))
}

fn bypasses_keys(deployment: &Deployment, model: &ModelResource) -> bool {
    let checked = deployment.spec.as_ref().and_then(|spec| ApiKeys::of_pod(spec.template.spec.as_ref()?));
    !ApiKeys::are_enforced(model.keys(), checked.as_ref())
}

/// Keeps the Deployment's template as it is. It still scales, and sees its last rollout through.
/// A template that lacks the spec's keys gets no pods, and the Service is fenced meanwhile.
/// `planned` is the strategy for a restart, if the pass came far enough to know it.
pub(crate) async fn all_but_template(
    context: &Context,
    model: &ModelResource,
    replicas: Option<i32>,
    pods: &[PodState],
    planned: Option<DeploymentStrategy>,
) -> Result<(), Halt> {
    let is_fenced = needs_fence(context, model, pods);
    let routed = match child(&context.cache.services, model) {
        Some(ours) => apply(context, model, service(model, is_fenced), Some(ours.metadata.clone())).await,
        None => Ok(()),
    };
    let Some(deployment) = child(&context.cache.deployments, model) else { return routed };
    let Some(deployed) = &deployment.spec else { return routed };
    let replicas = if bypasses_keys(&deployment, model) { Some(0) } else { replicas.or(deployed.replicas) };
    let given = Circumstances { is_fenced, ..Circumstances::default() };
    let how = deployed_template(&deployment).map(|it| rollout(pods, it, given, Timestamp::now()));
    let paused = how == Some(Rollout::Paused);
    let new_strategy = is_fenced.then(|| strategy(Rollout::OldPodsFirst, false)).or(planned);
    let new_strategy = new_strategy.filter(|wanted| deployed.strategy.as_ref() != Some(wanted));
    if (deployed.replicas, deployed.paused.unwrap_or_default()) != (replicas, paused) || new_strategy.is_some() {
        // Not an apply, which would give up every field that it leaves out.
        let mut changes =
            json!({"replicas": replicas, "paused": paused, "minReadySeconds": how.map(Rollout::min_ready_seconds)});
        new_strategy.into_iter().for_each(|strategy| changes["strategy"] = json!(strategy));
        let patch = Patch::Merge(json!({"metadata": {"uid": deployment.uid()}, "spec": changes}));
        api::<Deployment>(context, model)
            .patch(model.name(), &patch_as(MANAGER), &patch)
            .await
            .map_err(Halt::api("Deployment"))?;
    }
    routed
}

fn patch_as(manager: &str) -> PatchParams {
    PatchParams { field_manager: Some(manager.into()), ..PatchParams::default() }
}

fn api<K: Child>(context: &Context, model: &ModelResource) -> Api<K> {
    Api::namespaced(context.client.clone(), model.namespace())
}

/// The metadata of our child, if there is one yet. The cache cannot show a stranger's object, so the API is asked.
async fn existing<K: Child>(
    context: &Context,
    model: &ModelResource,
    store: &Store<K>,
    name: &str,
) -> Result<Option<ObjectMeta>, Halt> {
    if let Some(ours) = child_named(store, model, name) {
        return Ok(Some(ours.meta().clone()));
    }
    let found = api::<K>(context, model).get_opt(name).await.map_err(Halt::api(K::KIND))?;
    Ok(found.map(|object| claim(model, &object)).transpose()?)
}

fn claim<K: Child>(model: &ModelResource, object: &K) -> Result<ObjectMeta, Cause> {
    let (kind, name) = (K::KIND, model.name());
    let owners = object.owner_references();
    if owns(model, object) {
        Ok(object.meta().clone())
    } else if owners.iter().any(|owner| owner.kind == ModelResource::kind(&()) && owner.name == name) {
        Err(Cause::new(Reason::Starting, format!("The {kind} of an earlier resource named {name} is being deleted")))
    } else {
        let advice = "Delete it, or give this resource another name";
        Err(Cause::new(
            Reason::NameTaken,
            format!("A {kind} named {name} exists, and is not this resource's. {advice}"),
        ))
    }
}

async fn apply<K: Child>(
    context: &Context,
    model: &ModelResource,
    mut wanted: K,
    existing: Option<ObjectMeta>,
) -> Result<(), Halt> {
    let wanted_digest = digest(&wanted);
    let record = |stored: &ObjectMeta| digest(&(&wanted_digest, &stored.uid, version(stored)));
    let key = (K::KIND, wanted.name_any());
    if let Some(existing) = existing {
        if context.memos.with(model, |memo| memo.applied.get(&key) == Some(&record(&existing))) {
            return Ok(());
        }
        // It confines the write to the object that was seen to be ours.
        wanted.meta_mut().uid = existing.uid;
    }
    let stored = write(context, model, &wanted).await.map_err(Halt::api(K::KIND))?;
    context.memos.with(model, |memo| memo.applied.insert(key, record(stored.meta())));
    Ok(())
}

/// First without force, to learn whether it undoes an edit of somebody's.
async fn write<K: Child>(context: &Context, model: &ModelResource, wanted: &K) -> Result<K, kube::Error> {
    let (api, name, params) = (api::<K>(context, model), wanted.name_any(), PatchParams::apply(MANAGER));
    let stored = match api.patch(&name, &params, &Patch::Apply(wanted)).await {
        Err(kube::Error::Api(conflict)) if conflict.is_conflict() && wanted.uid().is_some() => {
            let edit = Edit::of(&conflict);
            if let Some(warning) = edit.warning(K::KIND, Timestamp::now()) {
                context.memos.with(model, |memo| memo.reverted = Some((model.generation(), warning)));
            }
            if edit.is_rollback() {
                let template =
                    child(&context.cache.deployments, model).and_then(|it| it.spec.clone()?.template.metadata);
                let restarted_at = template.as_ref().and_then(|it| it.annotations.as_ref()?.get(RESTARTED_AT));
                let patch = Patch::Strategic(revert::whole_template(json!(wanted), restarted_at));
                api.patch(&name, &patch_as(revert::MANAGER), &patch).await?;
            }
            api.patch(&name, &params.force(), &Patch::Apply(wanted)).await?
        }
        outcome => outcome?,
    };
    match revert::release_fields(stored.meta()) {
        Some(patch) => api.patch(&name, &patch_as(MANAGER), &Patch::Merge(patch)).await,
        None => Ok(stored),
    }
}

/// It changes when anybody edits the object. The generation, where there is one, passes over changes of status.
fn version(metadata: &ObjectMeta) -> Option<String> {
    metadata.generation.map(|generation| generation.to_string()).or_else(|| metadata.resource_version.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{model, object};

    #[test]
    fn only_an_object_that_this_very_resource_owns_is_ours() {
        let claimed = |kind: &str, uid: &str| {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": "chat", "uid": uid});
            let service: Service = object(json!({"metadata": {"name": "chat", "ownerReferences": [owner]}}));
            claim(&model(json!({})), &service).err().map(|cause| cause.reason)
        };
        assert_eq!(claimed("ModelDeployment", "u-1"), None);
        assert_eq!(claimed("ModelDeployment", "u-0"), Some(Reason::Starting));
        assert_eq!(claimed("Rollout", "u-2"), Some(Reason::NameTaken));
    }
}
