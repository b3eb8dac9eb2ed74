//! Why a model cannot be served.

use std::fmt;

use plimsoll_plan::{Bytes, Terms};
use serde::{Deserialize, Serialize};

/// The kind of a [`Failure`]. Its name is fit to be the reason of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// There is no such folder, repository or revision.
    ModelNotFound,
    /// The hub or the store wants credentials, or other ones.
    ModelAccessDenied,
    /// The hub cannot be reached, or a download broke off.
    HubUnavailable,
    /// The same for a bucket or a registry.
    StoreUnavailable,
    /// A file is missing, cut off or malformed.
    InvalidModel,
    /// The files are not those that were pinned.
    ModelChanged,
    /// The model needs something that the engine does not implement.
    UnsupportedModel,
    /// The sizing makes no sense for this model.
    InvalidSizing,
    /// The plan does not fit the GPU.
    DeviceMemoryTooSmall,
    /// The plan does not fit the host.
    HostMemoryTooSmall,
    /// The download does not fit the disk.
    DiskTooSmall,
    /// A GPU was asked for and cannot be used.
    DeviceUnavailable,
    /// The GPU refused memory that the plan had counted on.
    DeviceOutOfMemory,
    /// The GPU or its driver failed. The process cannot use it again.
    DeviceFault,
    /// The GPU computed a known answer wrongly, and there is no other kernel for the work.
    DeviceSelfTestFailed,
    /// The worker stopped making progress, and was ended.
    WorkerStalled,
    /// Anything else, and any reason from a later release.
    #[serde(other)]
    EngineError,
}

impl Reason {
    /// Whether trying again, with nothing changed, may well succeed.
    pub fn is_transient(self) -> bool {
        use Reason::*;
        matches!(
            self,
            HubUnavailable | StoreUnavailable | DeviceOutOfMemory | DeviceFault | WorkerStalled | EngineError
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Why a model cannot be served, for a program and for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("{message}")]
pub struct Failure {
    /// The kind.
    pub reason: Reason,
    /// The cause, and what to change.
    pub message: String,
    /// If the message names sizing flags, the same with the fields of a ModelDeployment.
    pub spec_message: Option<String>,
    /// The circumstances, if it came from a GPU.
    pub device: Option<DeviceFailure>,
}

/// The circumstances in which a GPU failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceFailure {
    /// What the back end was doing.
    pub phase: DevicePhase,
    /// What it asked for, unless the driver wanted the memory for itself.
    pub requested_bytes: Option<Bytes>,
    /// What was free, if the driver could still say.
    pub free_bytes: Option<Bytes>,
    /// Which GPU it was, from 0, where there are several.
    pub gpu: Option<u32>,
}

/// What a GPU back end is doing, in the order of its start-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is put in words below")]
pub enum DevicePhase {
    Opening,
    LoadingKernels,
    Allocating,
    Connecting,
    Tuning,
    SelfTesting,
    LoadingWeights,
    WarmingUp,
    CapturingGraphs,
    AllocatingCache,
    #[serde(other)]
    Running,
}

impl fmt::Display for DevicePhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Opening => "making a context",
            Self::LoadingKernels => "loading the kernels",
            Self::Allocating => "allocating the weights and the scratch",
            Self::Connecting => "connecting the GPUs",
            Self::Tuning => "tuning the kernels",
            Self::SelfTesting => "testing the kernels",
            Self::LoadingWeights => "loading the weights",
            Self::WarmingUp => "warming up",
            Self::CapturingGraphs => "capturing the graphs",
            Self::AllocatingCache => "allocating the KV cache",
            Self::Running => "running a step",
        })
    }
}

impl Failure {
    /// A failure of kind `reason`.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self { reason, message: message.to_string(), spec_message: None, device: None }
    }

    /// A failure whose message names settings, and so depends on who reads it.
    pub fn about_settings(reason: Reason, describe: impl Fn(Terms) -> String) -> Self {
        Self { spec_message: Some(describe(Terms::Fields)), ..Self::new(reason, describe(Terms::Flags)) }
    }

    /// The same, as it happened on a GPU.
    pub fn on(self, device: DeviceFailure) -> Self {
        Self { device: Some(device), ..self }
    }
}

impl Failure {
    /// The same, as that of the LoRA adapter `name`.
    pub fn of_adapter(&self, name: &str) -> Self {
        Self::new(self.reason, format!("the adapter {name:?} cannot be served: {self}"))
    }
}

impl From<plimsoll_plan::SizingError> for Failure {
    fn from(error: plimsoll_plan::SizingError) -> Self {
        let is_of_model =
            matches!(error, plimsoll_plan::SizingError::CpuOnly(_) | plimsoll_plan::SizingError::Task(None, _));
        let reason = if is_of_model { Reason::UnsupportedModel } else { Reason::InvalidSizing };
        Self::about_settings(reason, |terms| error.describe(terms))
    }
}

impl From<plimsoll_plan::Memory> for Reason {
    fn from(too_small: plimsoll_plan::Memory) -> Self {
        match too_small {
            plimsoll_plan::Memory::Device => Self::DeviceMemoryTooSmall,
            plimsoll_plan::Memory::Host => Self::HostMemoryTooSmall,
        }
    }
}

impl From<&plimsoll_plan::Shortfall> for Failure {
    fn from(shortfall: &plimsoll_plan::Shortfall) -> Self {
        Self::about_settings(shortfall.memory.into(), |terms| {
            let remedies: Vec<String> = shortfall.remedies.iter().map(|remedy| remedy.describe(terms)).collect();
            let advice = match remedies.as_slice() {
                [] => "Choose a smaller model".into(),
                remedies => format!("It fits with {}", remedies.join(", or ")),
            };
            format!("the model {shortfall}. {advice}")
        })
    }
}
