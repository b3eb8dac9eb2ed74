//! What the operator tells the user, and what it must remember across its own restarts.
//!
//! Every field has a default and every name is a plain string, so each release reads what any other has written.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::{AdapterStatus, CountedPod, Incidents, PinnedEngine, Recovery};

/// What the operator has found and done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ModelDeploymentStatus {
    /// The generation of the spec that this describes, or -1 until the operator has seen one.
    pub observed_generation: i64,
    /// Ready, Fits, Scheduled, Reconciling, Stalled, MemoryPressure and OutOfMemory.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What does not stop the model from serving, but may not be what was meant.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
    /// Pods that there should be. At 0 the model sleeps.
    pub desired_replicas: i32,
    /// Pods that exist and are not ending.
    pub replicas: i32,
    /// Pods that take requests.
    pub ready_replicas: i32,
    /// Pods that were made from the latest template.
    pub updated_replicas: i32,
    /// The label selector of the pods, for autoscalers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// Where the model answers: at the gateway, which holds requests while no replica is ready, or else at its Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The model's names in the API, and then its adapters'.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub served_names: Vec<String>,
    /// How each of `spec.adapters` fares.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<AdapterStatus>,
    /// The last Job that checked API keys for the gateway, while no replica could.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_key: Option<ApiKeyStatus>,
    /// The model that was last found. It stands for as long as `spec.model.uri` is the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<InspectedModel>,
    /// The model that was served before an edit named another, until its pods are gone. Undoing the edit returns to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_model: Option<InspectedModel>,
    /// The last inspection, if it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_inspection: Option<FailedInspection>,
    /// The engine that the pods run. An upgrade of the operator leaves it as it is: see `spec.engineUpdate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<PinnedEngine>,
    /// The memory plan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanStatus>,
    /// The times that a replica ran out of host or device memory.
    pub oom: Incidents,
    /// Evictions, and containers that were killed for no known reason.
    pub kills: Incidents,
    /// What has been done about OOM kills and device faults.
    pub recovery: Recovery,
    /// The operator's own record of which incidents it has counted, for the pods that still exist.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub counted: Vec<CountedPod>,
}

impl ModelDeploymentStatus {
    /// What can be read of a stored status. A field that cannot is left out, and costs no other, such as a pin.
    pub fn read(mut stored: Value) -> Self {
        loop {
            match serde_path_to_error::deserialize(&stored) {
                Ok(status) => return status,
                Err(error) if remove(&mut stored, &Vec::from_iter(error.path())).is_some() => {}
                Err(_) => return Self::default(),
            }
        }
    }

    /// The condition of this type.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }
}

fn remove(value: &mut Value, path: &[&Segment]) -> Option<Value> {
    match path.split_first()? {
        (Segment::Map { key }, []) => value.as_object_mut()?.remove(key),
        (Segment::Seq { index }, []) => {
            value.as_array_mut().filter(|all| *index < all.len()).map(|all| all.remove(*index))
        }
        (Segment::Map { key }, rest) => remove(value.get_mut(key)?, rest),
        (Segment::Seq { index }, rest) => remove(value.get_mut(index)?, rest),
        _ => None,
    }
}

/// Something that may not be what was meant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Warning {
    /// Its kind.
    pub reason: String,
    /// What it is, and what to change.
    pub message: String,
}

/// How a Job that checked API keys ended. It has the Secret, so that neither the operator nor the gateway needs it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ApiKeyStatus {
    /// Where the keys were read, as `name` or `name/key`.
    pub secret: String,
    /// Never set: the operator removes it. Backups that have it can still be applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verifier: Option<String>,
    /// Why it checked no keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// When a gateway asked for the check that this answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check_time: Option<Time>,
}

/// What an inspect Job found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct InspectedModel {
    /// The uri that was inspected.
    pub uri: String,
    /// The commit or digest that every replica serves, if the model is downloaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The fingerprint of the files that every replica serves, if the model is on a claim and its engine checks that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    /// The size of its files.
    pub disk_bytes: i64,
    /// What the plan is made from.
    #[serde(flatten)]
    pub description: Description,
}

/// A model, as far as its plan depends on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Description {
    /// The keys of its `config.json` that the plan depends on, as JSON with a `version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    /// Its sizes, in place of `config`, if an earlier release inspected it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub shape: Option<Value>,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "nullable": true, "x-kubernetes-preserve-unknown-fields": true})
}

/// An inspection that failed, and will be tried again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FailedInspection {
    /// The kind of failure.
    pub reason: String,
    /// Its cause.
    pub message: String,
    /// The model, if its config is sound and only its other files are not. It can then be planned.
    #[serde(flatten)]
    pub description: Description,
    /// The generation of the spec that it failed for. An edit is tried at once.
    pub generation: i64,
    /// The Job that failed, so that each is counted once.
    pub job_uid: String,
    /// How many have failed in a row.
    pub attempts: i32,
    /// When the next one starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_time: Option<Time>,
}

/// The operator's plan beside a replica's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PlanStatus {
    /// What is served: the measured limits, or until there are any, those of a plan that fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<ServedLimits>,
    /// The plan that the operator made for the spec. If it does not fit, this is the smallest plan allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub planned: Option<PlanFigures>,
    /// The plan that a replica made where it runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<PlanFigures>,
}

/// One memory plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PlanFigures {
    /// The replica that made it, if one did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The limits. They are left out where they depend on a GPU that is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<ServedLimits>,
    /// The disk that a download needs.
    pub disk_bytes: i64,
    /// One GPU's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<MemoryUse>,
    /// The memory of the sidecar and the engine together.
    pub host: MemoryUse,
}

/// What the engine promises to serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ServedLimits {
    /// The most tokens in one request.
    pub max_context: i64,
    /// The most requests that run at once.
    pub max_sequences: i64,
    /// The most tokens in one step.
    pub max_step_tokens: i64,
    /// The size of the KV cache, which an encoder has none of.
    pub kv_tokens: i64,
    /// The size of the pool for sliding-window layers, if the model has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_kv_tokens: Option<i64>,
    /// The slots for recurrent states, if the model has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_slots: Option<i64>,
    /// The slots for LoRA adapters, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_slots: Option<i64>,
}

/// What goes into one memory, and what there is room for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MemoryUse {
    /// What there is room for.
    pub budget_bytes: i64,
    /// The sum of the items.
    pub total_bytes: i64,
    /// The bytes of each item, such as weights and kvCache.
    pub items: BTreeMap<String, i64>,
}
