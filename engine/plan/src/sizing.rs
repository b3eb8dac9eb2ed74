//! What the user asks for. What is given is kept or refused; the rest is fitted.

mod error;
mod table;
mod terms;
mod value;

use std::fmt;

use plimsoll_model::{Model, Program, Shard};
use serde::{Deserialize, Serialize};

pub use self::error::SizingError;
pub use self::table::{Setting, SettingInfo, SettingName, Sizing};
pub use self::terms::Terms;
pub use self::value::AUTO;
use crate::{Bytes, ComputeCapability, Dtype, GpuInfo, GpuType, Processor, RuntimeMemory, Tokens};

/// The most threads that the CPU back end runs. The runtime allowance covers this many stacks.
pub const MAX_THREADS: usize = 128;
/// With a sequence's own token, these make 8 rows and 32, which a GPU need not pad.
const DEFAULT_DRAFT_TOKENS: Tokens = Tokens(7);

/// The smallest model takes about this much of a GPU, with its context and the margin.
const LEAST_MODEL: Bytes = Bytes::mib(1024);

/// Which back end to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    /// A GPU if one is described or found, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
}

/// Whether a GPU has other models on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuAccess {
    /// The model may take all of it, and what it cannot account for is the driver's.
    Exclusive,
    /// The model takes what it needs. Its driver's memory cannot be told from that of the others.
    Shared,
}

impl fmt::Display for GpuAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Shared { "shared" } else { "exclusive" })
    }
}

/// What bounds host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostLimit {
    /// Nothing is known of the machine. The plan takes what the model can use.
    Unknown,
    /// No limit is set, on a machine with this much memory. The plan takes what the model can use.
    Machine(Bytes),
    /// A limit on the sidecar and the worker together.
    Shared(Bytes),
    /// A limit on the worker alone, as in a pod, where the sidecar has a cgroup of its own.
    Worker(Bytes),
}

/// One token of prompt and one of output.
pub(crate) const MIN_POSITIONS: usize = 2;

/// Where the model runs, once the sizing is checked.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Cpu,
    Gpus { count: usize, memory: Bytes, kv_dtype: Dtype, runtime: RuntimeMemory },
}

impl Target {
    pub(crate) fn processor(&self) -> Processor {
        match self {
            Self::Cpu => Processor::Cpu,
            Self::Gpus { .. } => Processor::Gpu,
        }
    }
}

impl Sizing {
    /// How many GPUs share the model, if it is on any.
    pub fn gpu_count(&self) -> usize {
        self.gpus.unwrap_or(1)
    }

    /// The most draft tokens of one sequence in a step, given or not.
    pub fn most_drafted(&self) -> Tokens {
        self.draft_tokens.unwrap_or(DEFAULT_DRAFT_TOKENS)
    }

    /// Whether these settings ask for a GPU.
    pub fn wants_gpu(&self) -> bool {
        self.device == Device::Cuda
            || self.gpus.is_some()
            || self.gpu_type.is_some()
            || self.device_memory.is_some()
            || self.gpu_access.is_some()
    }

    /// Whether other models may run on the GPU, which is `card` if it has been found.
    pub fn shares_gpu(&self, card: Option<GpuInfo>) -> bool {
        let leaves_room = self.device_memory.zip(card).is_some_and(|(cap, card)| cap + LEAST_MODEL <= card.memory);
        self.gpu_access.map_or(leaves_room, |access| access == GpuAccess::Shared)
    }

    /// `model` as it is served: for its task, and with room for adapters if there are slots.
    pub fn adapt(&self, model: Model) -> Result<Model, SizingError> {
        let model = model.for_task(self.task).map_err(|error| SizingError::Task(self.task, error.to_string()))?;
        Ok(if self.adapter_slots > Some(0) { model.with_adapters() } else { model })
    }

    pub(crate) fn check(&self, model: &Model, card: Option<GpuInfo>) -> Result<(Target, Program), SizingError> {
        for setting in self.given() {
            let (name, value) = setting.parts();
            if let Some((given, range)) = value.count().zip(name.info().range)
                && !range.contains(&given)
            {
                return Err(SizingError::OutOfRange { name, given, least: *range.start(), most: *range.end() });
            }
        }
        if let Some(given) = self.quantize.filter(|_| model.is_quantized()) {
            return Err(SizingError::AlreadyQuantized(given));
        }
        if self.kv_dtype == Some(Dtype::Fp8) && model.attentions().any(|attention| attention.has_bias) {
            return Err(SizingError::Fp8WithBiasedKeys);
        }
        if let Some((step, context)) =
            self.max_step_tokens.zip(self.max_context).filter(|(step, context)| step < context)
            && model.encoder.is_some()
        {
            return Err(SizingError::StepBelowContext { step, context });
        }
        match (self.max_context, self.kv_tokens) {
            (_, Some(_)) if model.encoder.is_some() => Err(SizingError::NoCache),
            (Some(given), _) if given > model.max_positions => {
                Err(SizingError::ContextPastModel { given, most: model.max_positions })
            }
            (Some(context), Some(cache)) if cache < context => Err(SizingError::CacheBelowContext { cache, context }),
            _ => self.target(model, card),
        }
    }

    fn target(&self, model: &Model, card: Option<GpuInfo>) -> Result<(Target, Program), SizingError> {
        if !self.wants_gpu() && card.is_none() {
            return Ok((Target::Cpu, model.program()));
        }
        if self.device == Device::Cpu {
            return Err(SizingError::GpuSettingsOnCpu);
        }
        let count = self.gpu_count();
        let program = model.lower(Shard::new(model, 0, count)?);
        crate::check_for_gpu(&program, self.quantize)?;
        let whole = card.map(|card| card.memory).or(self.gpu_type.map(GpuType::usable)).or(self.device_memory);
        let whole = whole.ok_or(SizingError::GpuNotDescribed)?;
        let described = self.device_memory.unwrap_or(whole);
        // A card that is known only by its memory is taken to be a recent one.
        let capability = card.map(|card| card.capability).or(self.gpu_type.map(GpuType::capability));
        let capability = capability.unwrap_or(GpuType::LARGEST.capability());
        let measured = card.and_then(|card| card.runtime);
        let target = Target::Gpus {
            count,
            memory: card.map_or(described, |card| described.min(card.memory - card.held_by_others)),
            kv_dtype: self.gpu_kv_dtype(model, capability)?,
            runtime: measured.unwrap_or_else(|| RuntimeMemory::allowance(&program, capability, whole)),
        };
        Ok((target, program))
    }

    fn gpu_kv_dtype(&self, model: &Model, capability: ComputeCapability) -> Result<Dtype, SizingError> {
        match self.kv_dtype {
            None => Ok(capability.format_for(model.dtype)),
            Some(Dtype::F32) => Err(SizingError::WideCacheOnGpu),
            Some(Dtype::Bf16) if !capability.has_bf16() => Err(SizingError::NoBf16(capability)),
            Some(given) => Ok(given),
        }
    }
}
