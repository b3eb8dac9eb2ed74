//! What the user asks for. What is given is kept or refused; the rest is fitted.

use plimsoll_model::{Indivisible, MAX_POSITIONS, Model, Program, Shard};
use serde::{Deserialize, Serialize};

use crate::{Bytes, ComputeCapability, Dtype, GpuInfo, GpuType, Processor, Quantization, RuntimeMemory, Tokens};

/// The most threads that the CPU back end runs. The runtime allowance covers this many stacks.
pub const MAX_THREADS: usize = 128;
const MAX_SEQUENCES: usize = 1 << 14;
const MAX_STEP_TOKENS: usize = 1 << 17;
/// With a sequence's own token, these make 8 rows and 32, which a GPU need not pad.
const DEFAULT_DRAFT_TOKENS: Tokens = Tokens(7);
const MAX_DRAFT_TOKENS: usize = 31;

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

/// The sizing flags, a field each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizing {
    /// The back end.
    pub device: Device,
    /// How many GPUs share the model.
    pub gpus: Option<usize>,
    /// Their type.
    pub gpu_type: Option<GpuType>,
    /// The memory of one GPU. It overrides the type's.
    pub device_memory: Option<Bytes>,
    /// Host memory for the sidecar and the worker together. It overrides the [`HostLimit`].
    pub host_memory: Option<Bytes>,
    /// Threads of the CPU back end.
    pub threads: Option<usize>,
    /// The most tokens in one request, prompt and output together.
    pub max_context: Option<Tokens>,
    /// The most requests that run at once.
    pub max_sequences: Option<usize>,
    /// The most tokens in one step.
    pub max_step_tokens: Option<Tokens>,
    /// The size of the KV cache.
    pub kv_tokens: Option<Tokens>,
    /// The format of the KV cache.
    pub kv_dtype: Option<Dtype>,
    /// What the weights are rounded to as they load.
    #[serde(default)]
    pub quantize: Option<Quantization>,
    /// The most draft tokens of one sequence in a step.
    #[serde(default)]
    pub draft_tokens: Option<Tokens>,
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

/// Why a sizing makes no sense, however much memory there is.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizingError {
    /// The CUDA kernels cannot run the model.
    #[error("{0}: this model runs only on the CPU")]
    CpuOnly(String),
    /// A setting is zero, or absurdly large.
    #[error("{name} is {given}, but must be from {least} to {most}")]
    OutOfRange {
        /// The flag, without its dashes.
        name: &'static str,
        /// Its value.
        given: usize,
        /// Its smallest value.
        least: usize,
        /// Its largest value.
        most: usize,
    },
    /// The context is longer than the model's.
    #[error("max-context is {given} tokens, but the model supports at most {most}")]
    ContextPastModel {
        /// The context asked for.
        given: Tokens,
        /// The model's.
        most: Tokens,
    },
    /// The cache could not hold one request of full length.
    #[error("kv-tokens is {cache}, too few for one request of max-context {context}: raise one or lower the other")]
    CacheBelowContext {
        /// The cache asked for.
        cache: Tokens,
        /// The context asked for.
        context: Tokens,
    },
    /// No card has this name.
    #[error("{0:?} is not a known GPU type: give its memory, or one of {known}", known = GpuType::ALL.map(GpuType::name).join(", "))]
    UnknownGpu(String),
    /// A GPU is wanted, but its memory is not known.
    #[error("planning for a GPU needs gpu-type or device-memory")]
    GpuNotDescribed,
    /// GPU settings were given for the CPU.
    #[error("device is cpu, so gpus, gpu-type and device-memory do not apply")]
    GpuSettingsOnCpu,
    /// A GPU's attention runs on tensor cores, in the format of the cache.
    #[error("kv-dtype is f32, but a GPU keeps its KV cache in 16 bits or 8: use f16, bf16, fp8 or auto")]
    WideCacheOnGpu,
    /// The card cannot multiply bf16.
    #[error("kv-dtype is bf16, which needs sm_80 or later, but the card is {0}: use f16 or auto")]
    NoBf16(ComputeCapability),
    /// Keys are cached with their bias. Qwen2's is so large that 3 bits of fraction lose what tells them apart.
    #[error(
        "kv-dtype is fp8, but this model's keys have a bias, as in Qwen2 and Qwen2.5, and rounding them to 8 bits \
         can turn its answers into nonsense: use auto, and lower max-context if it then does not fit"
    )]
    Fp8WithBiasedKeys,
    /// The checkpoint has fewer bits than it would be rounded to.
    #[error("quantize is {0}, but the checkpoint is already in 4 bits: leave it out, or use a checkpoint in 16 bits")]
    AlreadyQuantized(Quantization),
    /// The heads do not divide among the GPUs.
    #[error(transparent)]
    IndivisibleGpus(#[from] Indivisible),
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
        self.device == Device::Cuda || self.gpus.is_some() || self.gpu_type.is_some() || self.device_memory.is_some()
    }

    pub(crate) fn check(&self, model: &Model, card: Option<GpuInfo>) -> Result<(Target, Program), SizingError> {
        let count = |tokens: Option<Tokens>| tokens.map(|tokens| tokens.0);
        for (name, given, least, most) in [
            ("threads", self.threads, 1, MAX_THREADS),
            ("max-context", count(self.max_context), MIN_POSITIONS, MAX_POSITIONS),
            ("max-sequences", self.max_sequences, 1, MAX_SEQUENCES),
            ("max-step-tokens", count(self.max_step_tokens), 1, MAX_STEP_TOKENS),
            ("kv-tokens", count(self.kv_tokens), MIN_POSITIONS, MAX_POSITIONS),
            ("draft-tokens", count(self.draft_tokens), 0, MAX_DRAFT_TOKENS),
        ] {
            if let Some(given) = given.filter(|given| !(least..=most).contains(given)) {
                return Err(SizingError::OutOfRange { name, given, least, most });
            }
        }
        if let (Some(given), Some(_)) = (self.quantize, model.int4_group) {
            return Err(SizingError::AlreadyQuantized(given));
        }
        if self.kv_dtype == Some(Dtype::Fp8) && model.attentions().any(|attention| attention.has_bias) {
            return Err(SizingError::Fp8WithBiasedKeys);
        }
        match (self.max_context, self.kv_tokens) {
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
            runtime: measured.unwrap_or_else(|| RuntimeMemory::allowance(model.layers.len(), count, capability, whole)),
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
