//! The `ModelDeployment` resource: what a user asks for, and what the operator tells them.
//!
//! These types are a stored format. They gain fields and never lose or rename one, and they borrow nothing from the
//! engine, whose types are free to change. Their comments are the text of `kubectl explain`.

mod definition;
mod engine;
mod held;
pub mod labels;
mod pod;
mod recovery;
mod rules;
mod spec;
mod status;

pub use definition::definition;
pub use engine::{EngineUpdate, PinnedEngine};
pub use held::HeldRequests;
pub use pod::PodSettings;
pub use recovery::{CountedPod, Incident, Incidents, Recovery, ReplacedPod};
pub use spec::{
    ApiKeySecret, Autoscaling, Gpu, KvDtype, Limits, MemoryPolicy, ModelDeployment, ModelDeploymentSpec, ModelSource,
    PressureLevel, Quantization, Resources, TokenSecret,
};
pub use status::{
    ApiKeyStatus, FailedInspection, InspectedModel, MemoryUse, ModelDeploymentStatus, PlanFigures, PlanStatus,
    ServedLimits, Shape, Warning,
};
