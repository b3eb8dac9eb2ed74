//! LoRA adapters: those that are asked for, and how they fare.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::rules;

/// A LoRA adapter, as PEFT saves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Adapter {
    /// Its name in the API, which requests give as their `model`.
    #[schemars(length(max = 128), regex(pattern = "^[A-Za-z0-9][-A-Za-z0-9_./:@+]*$"))]
    pub name: String,
    /// As `model.uri`. One that is downloaded is read with `model.tokenSecret` or `model.credentialsSecret`, and
    /// pinned to the commit or digest that it has when first fetched, until this field changes.
    #[schemars(length(max = 512), extend("pattern" = rules::location()))]
    pub uri: String,
}

/// How one adapter fares.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AdapterStatus {
    /// Its name in the API.
    pub name: String,
    /// The uri that this is about.
    pub uri: String,
    /// Loading, Ready once every ready replica serves it, or Failed if any cannot.
    pub state: String,
    /// How many replicas serve it.
    pub ready_replicas: i32,
    /// Where the pods find it, if they can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The commit or digest that every replica serves, if it is downloaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Its highest rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<i64>,
    /// The kind of its failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The cause of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}
