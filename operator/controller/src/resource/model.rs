//! A `ModelDeployment` as the operator reads it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use plimsoll_api::{ApiKeys, InspectedModel, ModelDeployment, ModelDeploymentSpec, ModelDeploymentStatus};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::children::digest;

pub(crate) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Reading one never fails, because a failure would end the watch for every resource in the cluster.
/// The spec and the status are read apart, so that a bad spec does not lose the pinned commit.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ModelDeployment)]
#[serde(from = "Stored")]
pub(crate) struct ModelResource {
    pub metadata: ObjectMeta,
    pub spec: Result<ModelDeploymentSpec, String>,
    pub status: ModelDeploymentStatus,
    keys: Option<ApiKeys>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: ObjectMeta,
    spec: Value,
    status: Value,
}

impl From<Stored> for ModelResource {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        let (keys, status) = (ApiKeys::of_spec(&spec), ModelDeploymentStatus::read(status));
        let spec = serde_path_to_error::deserialize(spec).map_err(|error| format!("spec.{error}"));
        Self { metadata, spec, status, keys }
    }
}

impl ModelResource {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// `NAMESPACE/NAME`, as the gateway knows it.
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    /// The API keys that the spec asks for, even if the rest of it cannot be read.
    pub fn keys(&self) -> Option<&ApiKeys> {
        self.keys.as_ref()
    }

    /// The status in the backup that it was made from, until it has pins of its own. The API server drops the status
    /// of a new object, but `kubectl apply` has also put all that it was given into an annotation.
    pub fn backed_up_status(&self) -> Option<ModelDeploymentStatus> {
        let applied = self.annotations().get(LAST_APPLIED).filter(|_| self.status.engine.is_none())?;
        Some(ModelDeploymentStatus::read(serde_json::from_str::<Stored>(applied).ok()?.status))
    }

    pub fn autoscales(&self) -> bool {
        self.spec.as_ref().is_ok_and(|spec| spec.autoscaling.is_some())
    }

    pub fn generation(&self) -> i64 {
        self.metadata.generation.unwrap_or_default()
    }

    pub fn is_beside(&self, object: &impl Resource) -> bool {
        object.meta().namespace == self.metadata.namespace
    }

    /// A digest of the spec but for the fields `left_out`. A release that adds a field arrives at the same.
    pub fn spec_digest(&self, left_out: &[&str]) -> Option<String> {
        let mut spec = json!(self.spec.as_ref().ok()?);
        spec.as_object_mut()?.retain(|field, _| !left_out.contains(&field.as_str()));
        drop_nulls(&mut spec);
        spec.sort_all_objects();
        Some(digest(&spec))
    }

    /// Whether the spec names the model that was `found`.
    pub fn asks_for(&self, found: &InspectedModel) -> bool {
        self.spec.as_ref().is_ok_and(|ModelDeploymentSpec { model, .. }| {
            // That of a bucket is kept as its commit.
            let pins = [&found.fingerprint, &found.commit];
            model.uri == found.uri && (model.fingerprint.is_none() || pins.contains(&&model.fingerprint))
        })
    }

    /// Whether the model that the spec names has yet to be found.
    pub fn awaits_inspection(&self) -> bool {
        self.spec.is_ok() && !self.status.model.as_ref().is_some_and(|found| self.asks_for(found))
    }
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

pub(crate) fn owns(owner: &impl Resource, object: &impl Resource) -> bool {
    object.owner_references().iter().any(|reference| owner.meta().uid.as_ref() == Some(&reference.uid))
}

pub(crate) fn is_ending(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_spec_names_its_field_and_keeps_its_status() {
        let model: ModelResource = serde_json::from_value(json!({
            "metadata": {"name": "m"},
            "spec": {"model": {"uri": "hf://a/b"}, "limits": {"kvDtype": "fp4"}},
            "status": {"model": {"uri": "hf://a/b", "commit": "abc"}},
        }))
        .unwrap();
        assert!(model.spec.unwrap_err().starts_with("spec.limits.kvDtype: unknown variant `fp4`"));
        assert_eq!(model.status.model.unwrap().commit.as_deref(), Some("abc"));
    }

    #[test]
    fn an_unreadable_field_of_the_status_costs_no_other() {
        let model = json!({"commit": "abc", "diskBytes": "two", "uri": "a"});
        let status =
            json!({"replicas": "two", "conditions": [{"lastTransitionTime": 7}], "model": model, "oom": {"count": 3}});
        let read = serde_json::from_value::<ModelResource>(json!({"status": status})).unwrap().status;
        let InspectedModel { commit, uri, .. } = read.model.unwrap();
        assert_eq!((commit.as_deref(), &*uri, read.oom.count), (Some("abc"), "a", 3));
    }

    #[test]
    fn an_unreadable_spec_still_asks_for_its_keys() {
        let spec = json!({"replicas": "two", "apiKeysSecret": {"name": "clients"}});
        let model: ModelResource = serde_json::from_value(json!({"spec": spec})).unwrap();
        assert!(model.spec.is_err() && model.keys().is_some());
    }
}
