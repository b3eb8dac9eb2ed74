//! LoRA adapters. Their list reaches a pod as an annotation, so that an edit restarts none.

mod status;

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use plimsoll_api::{PinnedEngine, labels};
use plimsoll_plan::DEFAULT_ADAPTER_SLOTS;
use plimsoll_protocol::AdapterSource;
use serde_json::json;

pub(crate) use self::status::{hear, is_settled, wanted, warnings};
use crate::children::claim::ExclusiveClaim;
use crate::observe::PodState;
use crate::pin;
use crate::resource::model::{ModelResource, is_ending};
use crate::resource::validate::{Source, Valid, source};
use crate::runtime::context::Context;
use crate::status::Findings;
use crate::status::cause::in_words;

/// Settles whether the pods take adapters, and which claims they mount for them. Returns one of those that nodes cannot share.
pub(crate) async fn make_room(context: &Context, valid: &mut Valid<'_>, findings: &Findings) -> Option<ExclusiveClaim> {
    // Pods that have more than the spec now needs stay as they are, until something else restarts them.
    let is_unedited =
        |it: &&PinnedEngine| it.inputs == pin::inputs(valid.model, &findings.recovery, it.adapter_claims.as_deref());
    let deployed = findings.engine.as_ref().filter(is_unedited).and_then(|it| it.adapter_claims.clone());
    if deployed.is_none() && valid.spec.adapters.is_none() && valid.spec.limits.adapter_slots.is_none() {
        return None;
    }
    let sources = valid.spec.adapters.iter().flatten().filter_map(|adapter| source("uri", &adapter.uri).ok());
    let claims = sources.filter_map(|it| if let Source::Claim { name, .. } = it { Some(name) } else { None });
    let needed = BTreeSet::from_iter(claims.filter(|claim| valid.own_claim_path(claim).is_none()));

    // A claim that a pod cannot have would keep it from starting, and the model from serving.
    let api = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), valid.model.namespace());
    let (mut usable, mounted) = (BTreeSet::new(), BTreeSet::from_iter(deployed.iter().flatten().cloned()));
    let mut exclusive = Vec::new();
    for claim in needed.union(&mounted) {
        let is_bound = |it: PersistentVolumeClaim| {
            !is_ending(&it) && it.status.and_then(|it| it.phase).is_some_and(|it| it == "Bound")
        };
        let found =
            api.get_opt(claim).await.inspect_err(|error| tracing::warn!(claim, %error, "cannot read the claim"));
        exclusive.extend(found.iter().flatten().filter_map(ExclusiveClaim::new));
        usable.extend(found.map_or(mounted.contains(claim), |it| it.is_some_and(is_bound)).then(|| claim.clone()));
    }
    let claims = if usable == mounted { mounted } else { &needed & &usable };
    exclusive.retain(|it| claims.contains(&it.name));
    valid.adapter_claims = Some(claims.into_iter().collect());
    valid.sizing.adapter_slots.get_or_insert(DEFAULT_ADAPTER_SLOTS);
    exclusive.pop()
}

/// Gives the list that was last applied to the pods that it is for. A failure is tried again by the next pass.
pub(crate) async fn annotate(context: &Context, model: &ModelResource, findings: &Findings, pods: &[PodState]) {
    let Some(engine) = findings.engine.as_ref().filter(|engine| engine.adapter_claims.is_some()) else { return };
    let sources = findings
        .adapters
        .iter()
        .filter_map(|it| Some(AdapterSource { name: it.name.clone(), source: it.source.clone()? }));
    let (list, api) =
        (json!(Vec::from_iter(sources)).to_string(), Api::<Pod>::namespaced(context.client.clone(), model.namespace()));
    let params = PatchParams { field_manager: Some(labels::MANAGER.into()), ..PatchParams::default() };
    // A pod of an earlier template may lack a claim, so it keeps the list that it has.
    let is_due = |seen: &&PodState| match seen.pod.annotations().get(labels::ADAPTERS) {
        Some(given) => *given != list && seen.is_of(&engine.template),
        None => true,
    };
    for seen in pods.iter().filter(|seen| seen.is_live()).filter(is_due) {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {labels::ADAPTERS: list}}}));
        if let Err(error) = api.patch(&seen.pod.name_any(), &params, &patch).await {
            tracing::warn!(pod = seen.pod.name_any(), error = in_words(&error), "cannot give a pod its adapters");
        }
    }
}
