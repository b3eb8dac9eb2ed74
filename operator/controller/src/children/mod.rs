//! Builds the objects that a resource owns, one file for each kind. Nothing here calls the API.

mod adapters;
pub(crate) mod apply;
mod budget;
pub(crate) mod claim;
mod deployment;
mod device_claim;
mod fetcher;
pub(crate) mod inherit;
mod job;
mod key_job;
mod keys;
mod mesh;
mod model_pod;
mod placement;
pub(crate) mod platform;
mod pod;
pub(crate) mod revert;
mod service;
mod sidecar;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Resource;
use plimsoll_api::labels;
use sha2::{Digest, Sha256};

pub(crate) use adapters::ADAPTERS_PATH;
pub(crate) use budget::disruption_budget;
pub(crate) use deployment::{Rollout, can_spare_one, deployed_template, deployment, strategy};
pub(crate) use device_claim::DeviceClaim;
pub(crate) use job::inspect_job;
pub(crate) use key_job::{CHECKER, key_job};
pub(crate) use keys::KEYS_FOLDER;
pub(crate) use mesh::headless_service;
pub(crate) use model_pod::{ENGINE, model_pod, template_digest};
pub(crate) use placement::placement_digest;
pub(crate) use pod::{CACHE_PATH, CLAIM_PATH, DISK, SOCKET_FOLDER, STEPS_FOLDER, VOLUME_PREFIX, is_reserved_label};
pub(crate) use service::{service, url};
pub(crate) use sidecar::{ADMIN_PORT, SIDECAR};

use crate::resource::model::ModelResource;

/// Sixteen hex digits that change when `value` does.
pub(crate) fn digest(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_vec(value).expect("Kubernetes objects are plain data");
    Sha256::digest(json)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn strings<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

/// The labels of an object that the operator watches.
fn watched(key: &str, value: &str) -> BTreeMap<String, String> {
    strings([(labels::MANAGED_BY, labels::MANAGER), (key, value)])
}

fn inheriting(model: &ModelResource, ours: BTreeMap<String, String>) -> BTreeMap<String, String> {
    inherit::for_children(model).into_iter().chain(ours).collect()
}

fn selector(model: &ModelResource) -> BTreeMap<String, String> {
    strings([(labels::MODEL, model.name())])
}

/// The metadata of a child that takes the resource's name, and is deleted with it.
fn child_of(model: &ModelResource) -> ObjectMeta {
    ObjectMeta {
        name: model.metadata.name.clone(),
        namespace: model.metadata.namespace.clone(),
        labels: Some(inheriting(model, watched(labels::MODEL, model.name()))),
        owner_references: model
            .controller_owner_ref(&())
            .map(|owner| vec![OwnerReference { block_owner_deletion: Some(true), ..owner }]),
        ..ObjectMeta::default()
    }
}

#[cfg(test)]
mod tests;
