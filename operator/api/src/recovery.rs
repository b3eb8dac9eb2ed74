//! The part of the status that tells what has befallen the pods, and what was done about it. It outlives them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Incidents of one class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Incidents {
    /// How many there have been, each counted once.
    pub count: i64,
    /// The last ten, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub recent: Vec<Incident>,
}

/// A time that a replica ran out of memory, or was killed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Incident {
    /// When it happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    /// The pod's name.
    pub pod: String,
    /// `engine` or `sidecar`, unless it was the whole pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// In `oom`, Host or Device. In `kills`, Eviction or Unknown.
    pub kind: String,
    /// What the replica was doing, such as Loading or Serving, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    /// On a device, the allocation that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_bytes: Option<i64>,
    /// On a device, what was free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<i64>,
    /// Which of the pod's GPUs it was, from 0, where there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<i64>,
    /// What happened, in words.
    pub message: String,
    /// What was done about it.
    pub action: String,
}

/// Which of one pod's incidents have been counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct CountedPod {
    /// The pod's uid.
    pub uid: String,
    /// The ids of its last few containers that have ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<String>,
    /// How many times its engine container has ended.
    pub engine_exits: i32,
    /// The run of its sidecar that last reported a device OOM.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub instance: String,
    /// That OOM's number.
    pub number: i64,
    /// Whether its eviction has been counted.
    pub evicted: bool,
}

/// The remedies that are in force. An edit of the spec, other than of `replicas`, takes them back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Recovery {
    /// A digest of the spec that they are for.
    pub spec_digest: String,
    /// How many edits have taken remedies back. Each replaces the pods.
    #[serde(skip_serializing_if = "is_zero")]
    pub resets: i32,
    /// The engine container's memory limit, if it has been raised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine_memory_bytes: Option<i64>,
    /// The sidecar's memory limit, if it has been raised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sidecar_memory_bytes: Option<i64>,
    /// Whether raised limits go into the pod template, because the pods could not be resized in place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_template: bool,
    /// Why a raise was taken back, if one was. None is tried after that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cannot_grow: Option<String>,
    /// How many steps the plan has been lowered by.
    #[serde(skip_serializing_if = "is_zero")]
    pub steps_down: i32,
    /// When a limit was last raised, or the plan lowered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_action_time: Option<Time>,
    /// The pods that were given up on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<ReplacedPod>,
    /// The last OOM kill for which there was no remedy left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exhausted: Option<Incident>,
}

/// A pod that was deleted, because another worker in it was unlikely to help.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplacedPod {
    /// Its name.
    pub pod: String,
    /// Its uid.
    pub uid: String,
    /// What its sidecar said.
    pub message: String,
}

fn is_zero(number: &i32) -> bool {
    *number == 0
}
