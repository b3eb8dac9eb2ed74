//! The `ModelDeployment` resource: what a user asks for, and what the operator tells them.
//!
//! These types are a stored format. They gain fields and never lose or rename one, and they borrow nothing from the
//! engine, whose types are free to change. Their comments are the text of `kubectl explain`.

mod adapters;
mod definition;
mod engine;
mod held;
mod keys;
pub mod labels;
mod pod;
mod recovery;
mod rules;
mod spec;
mod status;

pub use adapters::{Adapter, AdapterStatus};
pub use definition::definition;
pub use engine::{EngineUpdate, PinnedEngine};
pub use held::HeldRequests;
pub use keys::ApiKeys;
pub use pod::PodSettings;
pub use recovery::{CountedPod, Incident, Incidents, Recovery, ReplacedPod};
pub use spec::{
    ApiKeySecret, ApiKeysSecret, Autoscaling, CredentialsSecret, Gpu, KvDtype, Limits, MemoryPolicy, ModelDeployment,
    ModelDeploymentSpec, ModelSource, PressureLevel, Quantization, Resources, Task, TokenSecret,
};
pub use status::{
    ApiKeyStatus, Description, FailedInspection, InspectedModel, MemoryUse, ModelDeploymentStatus, PlanFigures,
    PlanStatus, ServedLimits, Warning,
};

/// Where several resources of a namespace serve a name, it means the one of least rank: its namesake, or else the
/// first in the alphabet. Unlike their ages, that is the same after a restore.
pub fn name_rank<'a>(resource: &'a str, served_name: &str) -> (bool, &'a str) {
    (resource != served_name, resource)
}
