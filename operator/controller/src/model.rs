//! A `ModelDeployment` as the operator reads it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use plimsoll_api::{ModelDeployment, ModelDeploymentSpec, ModelDeploymentStatus};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::children::digest;

/// Reading one never fails, because a failure would end the watch for every resource in the cluster.
/// The spec and the status are read apart, so that a bad spec does not lose the pinned commit.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ModelDeployment)]
pub(crate) struct Model {
    pub metadata: ObjectMeta,
    #[serde(default = "missing", deserialize_with = "spec_or_error")]
    pub spec: Result<ModelDeploymentSpec, String>,
    #[serde(default, deserialize_with = "status_or_default")]
    pub status: ModelDeploymentStatus,
}

impl Model {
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

    /// Whether the model that the spec names has yet to be found.
    pub fn awaits_inspection(&self) -> bool {
        let found = self.status.model.as_ref().map(|found| &found.uri);
        self.spec.as_ref().is_ok_and(|spec| found != Some(&spec.model.uri))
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

fn missing() -> Result<ModelDeploymentSpec, String> {
    Err("spec is missing".into())
}

fn spec_or_error<'de, D: Deserializer<'de>>(input: D) -> Result<Result<ModelDeploymentSpec, String>, D::Error> {
    Ok(serde_path_to_error::deserialize(Value::deserialize(input)?).map_err(|error| format!("spec.{error}")))
}

fn status_or_default<'de, D: Deserializer<'de>>(input: D) -> Result<ModelDeploymentStatus, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(input)?).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_spec_names_its_field_and_keeps_its_status() {
        let model: Model = serde_json::from_value(json!({
            "metadata": {"name": "m"},
            "spec": {"model": {"uri": "hf://a/b"}, "limits": {"kvDtype": "fp4"}},
            "status": {"model": {"uri": "hf://a/b", "commit": "abc"}},
        }))
        .unwrap();
        assert!(model.spec.unwrap_err().starts_with("spec.limits.kvDtype: unknown variant `fp4`"));
        assert_eq!(model.status.model.unwrap().commit.as_deref(), Some("abc"));
    }

    #[test]
    fn an_unreadable_status_is_started_afresh() {
        let object = json!({"metadata": {}, "spec": {"model": {"uri": "hf://a/b"}}, "status": {"replicas": "two"}});
        assert!(serde_json::from_value::<Model>(object).unwrap().awaits_inspection());
    }
}
