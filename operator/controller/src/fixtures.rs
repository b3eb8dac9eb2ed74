//! Objects for the unit tests.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use plimsoll_model::{Bytes, Dtype, ModelShape, Tokens};
use plimsoll_protocol::{Inspected, Report};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::observe::PodState;
use crate::resource::model::ModelResource;
use crate::runtime::options::Engine;

pub fn object<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A resource with `spec`, which is on a claim unless it says otherwise.
pub fn model(mut spec: Value) -> ModelResource {
    spec.as_object_mut().unwrap().entry("model").or_insert(json!({"uri": "pvc://models/smollm2"}));
    object(json!({"metadata": {"name": "chat", "namespace": "team", "uid": "u-1", "generation": 1}, "spec": spec}))
}

/// A pod of `template`, made at second 0.
pub fn pod(name: &str, template: &str, status: Value) -> Pod {
    let annotations = json!({"plimsoll.dev/template": template});
    let metadata = json!({"name": name, "annotations": annotations, "creationTimestamp": at(0)});
    object(json!({"metadata": metadata, "status": status}))
}

/// The pod `p` of the template `t` on the node `n`, with limits of 800Mi and 200Mi, as the cache keeps it.
/// It gives `report`, unless that is null.
pub fn pod_state(status: Value, report: Value) -> PodState {
    let container = |name, memory| json!([{"name": name, "resources": {"limits": {"memory": memory}}}]);
    let (engine, sidecar) = (container("engine", "800Mi"), container("sidecar", "200Mi"));
    let spec = json!({"nodeName": "n", "containers": engine, "initContainers": sidecar});
    let mut pod = Pod { spec: object(spec), ..pod("p", "t", status) };
    crate::runtime::slim::pod(&mut pod);
    let heard = object::<Option<Report>>(report).map(|report| Ok(report.into()));
    PodState { pod: pod.into(), heard, verdict: None, is_superseded: false }
}

pub fn ready() -> Value {
    json!({"conditions": [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": "True"}]})
}

pub fn unschedulable(message: &str) -> Value {
    json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]})
}

pub fn engine() -> Engine {
    Engine {
        image: "example.com/plimsoll:1".into(),
        cuda_image: "example.com/plimsoll:1-cuda".into(),
        pull_policy: "IfNotPresent".into(),
        architecture: None,
        interface: Engine::INTERFACE,
    }
}

pub const SMOLLM2: ModelShape = ModelShape {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    head_dim: 64,
    vocab: 49_152,
    max_positions: Tokens(8192),
    tied_embeddings: true,
    dtype: Dtype::Bf16,
    qkv_bias: false,
    qk_norm: false,
    quantization_group: None,
};

pub const LLAMA_8B: ModelShape = ModelShape {
    layers: 32,
    hidden: 4096,
    intermediate: 14_336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    vocab: 128_256,
    tied_embeddings: false,
    ..SMOLLM2
};

pub fn inspected(shape: ModelShape) -> Inspected {
    Inspected { config: shape.config(), commit: None, fingerprint: None, disk_bytes: Bytes::mib(15_400), flaw: None }
}

pub fn smollm2() -> Inspected {
    Inspected { commit: Some("c0".repeat(20)), disk_bytes: Bytes::mib(260), ..inspected(SMOLLM2) }
}

pub fn llama_8b() -> Inspected {
    inspected(LLAMA_8B)
}
