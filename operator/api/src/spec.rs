//! What the user asks for.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Adapter, EngineUpdate, ModelDeploymentStatus, PodSettings, rules};

/// The model to serve, and how. What is left out is fitted; what is given is kept or refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "plimsoll.dev",
    version = "v1alpha1",
    kind = "ModelDeployment",
    shortname = "pmd",
    // Cluster API has this one too, and kubectl then takes whichever it finds first.
    shortname = "md",
    namespaced,
    doc = "A language model, served behind a Service of the same name.",
    status = "ModelDeploymentStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type=='Reconciling')].reason"),
    printcolumn(name = "Fits", type_ = "string", json_path = ".status.conditions[?(@.type=='Fits')].status"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.desiredReplicas"),
    printcolumn(name = "Serving", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Context", type_ = "integer", json_path = ".status.plan.limits.maxContext"),
    printcolumn(
        name = "Pressure",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='MemoryPressure')].status"
    ),
    printcolumn(name = "OOMs", type_ = "integer", json_path = ".status.oom.count"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Last OOM",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='OutOfMemory')].reason",
        priority = 1
    ),
    printcolumn(name = "Model", type_ = "string", json_path = ".spec.model.uri", priority = 1),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url", priority = 1)
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::keys()))]
#[allow(clippy::duplicated_attributes, reason = "columns may have the same type")]
pub struct ModelDeploymentSpec {
    /// Where the model is.
    pub model: ModelSource,
    /// What it is served for. The default is what its checkpoint was made for.
    pub task: Option<Task>,
    /// LoRA adapters for it. An edit restarts no pod, unless it brings the first adapter or another claim.
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub adapters: Option<Vec<Adapter>>,
    /// How many pods serve it. `kubectl scale`, an HPA or KEDA set this. With `autoscaling` it is ignored.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// The GPUs of one replica. Without this the model runs on the CPU.
    pub gpu: Option<Gpu>,
    /// The model's names in the API. The default is the resource's name and, for a hub's model, its id.
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 256), regex(pattern = r"^[^\x00-\x1f]*$")))]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub served_names: Option<Vec<String>>,
    /// Its share of the gateway's requests for a name that other resources serve too. If one of those has no weight, it
    /// gets the rest of 100. An edit restarts no pod.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub traffic_weight: Option<i32>,
    /// The one key that requests must carry. With neither this nor `apiKeysSecret`, the API is open.
    pub api_key_secret: Option<ApiKeySecret>,
    /// Keys of which requests must carry one. A change to the Secret reaches every replica within two minutes.
    pub api_keys_secret: Option<ApiKeysSecret>,
    /// Limits that the engine must keep. Those that are left out are fitted to the memory.
    #[serde(default)]
    #[schemars(extend("default" = {}))]
    pub limits: Limits,
    /// The engine container's resources. Memory defaults to the plan plus 15%, and the CPU request to 300m.
    #[serde(default)]
    #[schemars(extend("default" = {}))]
    pub resources: Resources,
    /// What to do when memory runs short.
    pub memory: Option<MemoryPolicy>,
    /// Lets the operator scale the model on demand, in place of `replicas`.
    pub autoscaling: Option<Autoscaling>,
    /// Set it to false to go without the PodDisruptionBudget, which lets a drain take one replica at a time.
    pub disruption_budget: Option<bool>,
    /// What an upgrade of the operator does to the pods.
    pub engine_update: Option<EngineUpdate>,
    /// Settings for the pods, with Kubernetes's own names and types.
    #[serde(default)]
    #[schemars(extend("default" = {}))]
    pub pod: PodSettings,
}

/// Where a model is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::source()))]
pub struct ModelSource {
    /// `hf://org/name`, `hf://org/name@revision`, `s3://bucket/prefix`, `oci://registry/repository:tag` or
    /// `pvc://claim/path`. It is pinned to the commit, digest or files that it has when first inspected, until this field changes.
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = rules::uri()))]
    pub uri: String,
    /// The files on a claim or in a bucket are pinned to the fingerprint that they have when first inspected, and no
    /// pod serves others. To move to new files at the same path, set this to their fingerprint, which the status then gives.
    #[schemars(regex(pattern = "^[0-9a-f]{32}$"))]
    pub fingerprint: Option<String>,
    /// The hub's token, for a private or gated model. Pods read it; the operator cannot.
    pub token_secret: Option<TokenSecret>,
    /// The credentials for a model or adapters in a store. Pods read it; the operator cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials_secret: Option<CredentialsSecret>,
    /// A PersistentVolumeClaim to keep the download on, so that later pods need not download it again.
    /// Replicas and models may share it.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub cache_claim: Option<String>,
}

/// A Secret in the resource's namespace: the `AWS_` variables for a bucket, or a pull secret for a registry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CredentialsSecret {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub name: String,
}

/// A key of a Secret in the resource's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TokenSecret {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub name: String,
    /// The key that holds the token.
    #[serde(default = "token")]
    #[schemars(length(max = 253), regex(pattern = rules::SECRET_KEY))]
    pub key: String,
}

/// Where an API key is: in a Secret in the resource's namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiKeySecret {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub name: String,
    /// The Secret's key that holds the API key.
    #[serde(default = "key")]
    #[schemars(length(max = 253), regex(pattern = rules::SECRET_KEY))]
    pub key: String,
}

/// A Secret in the resource's namespace. Each of its entries is an API key, and names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiKeysSecret {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub name: String,
}

/// The GPUs of one replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::gpu()))]
pub struct Gpu {
    /// How many GPUs share the model: 1, 2, 4 or 8.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 8))]
    pub count: i32,
    /// The GPU to plan for, such as l4 or h100. The pods keep off nodes whose labels name another.
    /// With neither this nor `memory`, Fits is Unknown until a pod reports.
    #[serde(rename = "type")]
    #[schemars(length(min = 1, max = 63))]
    pub type_: Option<String>,
    /// The usable memory of one GPU. It overrides the type's. On a shared GPU it is the model's cap, the driver included.
    #[schemars(extend("x-kubernetes-validations" = rules::size()))]
    pub memory: Option<Quantity>,
    /// The resource to ask for, where GPUs are time-sliced, shared by MPS or split by MIG: nvidia.com/gpu.shared, for example.
    /// Unless it is a MIG slice, the model then takes only `memory`, or else what its limits need.
    #[schemars(
        length(max = 317),
        regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")
    )]
    pub resource_name: Option<String>,
    /// A DeviceClass, such as gpu.nvidia.com, to ask through Dynamic Resource Allocation. The claim is for `memory`, or
    /// else for what the limits need.
    #[schemars(length(max = 253), regex(pattern = rules::OBJECT_NAME))]
    pub device_class: Option<String>,
}

impl Gpu {
    /// Whether other pods may use the same memory. A MIG slice has its own, unless it is time-sliced too.
    pub fn is_shared(&self) -> bool {
        let is_slice = |name: &str| name.contains("/mig-") && !name.ends_with(".shared");
        self.device_class.is_some() || self.resource_name.as_deref().is_some_and(|name| !is_slice(name))
    }
}

/// Limits that the engine must keep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::limits()))]
pub struct Limits {
    /// The most tokens in one request, prompt and output together.
    #[schemars(range(min = 1, max = 1 << 30))]
    pub max_context: Option<i32>,
    /// The most requests that run at once. Others wait.
    #[schemars(range(min = 1, max = 1 << 14))]
    pub max_sequences: Option<i32>,
    /// The most tokens in one step.
    #[schemars(range(min = 1, max = 1 << 17))]
    pub max_step_tokens: Option<i32>,
    /// The size of the KV cache, in tokens.
    #[schemars(range(min = 1, max = 1 << 30))]
    pub kv_tokens: Option<i32>,
    /// The format of the KV cache. fp8 halves it, at a small cost in accuracy. It is refused for Qwen2, Qwen2.5 and gpt-oss.
    pub kv_dtype: Option<KvDtype>,
    /// Rounds the weights as they load, to about half their size, at a small cost in accuracy. Not for quantised weights.
    pub quantize: Option<Quantization>,
    /// The most tokens that a step drafts from a sequence's earlier text. The default is 7, and 0 turns drafts off.
    #[schemars(range(min = 0, max = 31))]
    pub draft_tokens: Option<i32>,
    /// Room for LoRA adapters. One takes a slot for each 16 of its rank, and those that do not fit at once take turns.
    /// The default is 8 with `spec.adapters`.
    #[schemars(range(min = 1, max = 64))]
    pub adapter_slots: Option<i32>,
    /// Threads of the CPU back end, of which the engine takes at most 128. The default follows the CPU limit, or else the node's cores.
    #[schemars(range(min = 1, max = 256))]
    pub threads: Option<i32>,
}

/// What a model is served for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "each variant is the task of that name")]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

/// A format for the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "each variant is the format of that name")]
pub enum KvDtype {
    Auto,
    F16,
    Bf16,
    F32,
    Fp8,
}

/// A format that weights can be quantized to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "each variant is the format of that name")]
pub enum Quantization {
    Int8,
}

/// A container's requests and limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the scheduler sets aside.
    #[schemars(extend("x-kubernetes-validations" = rules::resource_list()))]
    pub requests: Option<BTreeMap<String, Quantity>>,
    /// What the container may not pass. The plan is fitted to a memory limit that is given here.
    #[schemars(extend("x-kubernetes-validations" = rules::resource_list()))]
    pub limits: Option<BTreeMap<String, Quantity>>,
}

/// What to do when memory runs short.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemoryPolicy {
    /// The pressure at which a replica leaves the Service.
    #[serde(default)]
    pub unready_at: PressureLevel,
    /// How far OOM kills may raise the engine's memory limit, if the operator chose it. The default is twice the plan.
    #[schemars(extend("x-kubernetes-validations" = rules::size()))]
    pub grow_to: Option<Quantity>,
}

/// How short of memory a replica is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PressureLevel {
    /// The KV cache stays full while requests wait.
    High,
    /// Memory is past the plan and near its limit.
    #[default]
    Critical,
}

/// Scaling on demand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules::autoscaling()))]
pub struct Autoscaling {
    /// The fewest replicas. At 0 an idle model sleeps, and a request to `status.url` wakes it.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub min_replicas: i32,
    /// The most replicas. The default is 1, or `minReplicas` if that is more.
    #[schemars(range(min = 1))]
    pub max_replicas: Option<i32>,
    /// How long demand must stay low before replicas are taken away, the last one too. The default is 300.
    #[schemars(range(min = 1))]
    pub idle_seconds: Option<i32>,
}

fn one() -> i32 {
    1
}

fn key() -> String {
    "key".into()
}

fn token() -> String {
    "token".into()
}
