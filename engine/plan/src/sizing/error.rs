//! Settings that are refused.

use std::fmt;

use plimsoll_model::{Indivisible, Task};

use super::{SettingName, Terms};
use crate::{ComputeCapability, GpuType, Quantization, Tokens};

/// Why a sizing makes no sense, however much memory there is. It displays in the terms of flags.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizingError {
    /// The CUDA kernels cannot run the model.
    CpuOnly(String),
    /// The model cannot do its task, or the one that was given, for this reason.
    Task(Option<Task>, String),
    /// The size of a KV cache was given for an encoder.
    NoCache,
    /// An encoder's input could not fit a step.
    StepBelowContext {
        /// The step asked for.
        step: Tokens,
        /// The context asked for.
        context: Tokens,
    },
    /// A setting is zero, or absurdly large.
    OutOfRange {
        /// Which.
        name: SettingName,
        /// Its value.
        given: usize,
        /// Its smallest value.
        least: usize,
        /// Its largest value.
        most: usize,
    },
    /// The context is longer than the model's.
    ContextPastModel {
        /// The context asked for.
        given: Tokens,
        /// The model's.
        most: Tokens,
    },
    /// The cache could not hold one request of full length.
    CacheBelowContext {
        /// The cache asked for.
        cache: Tokens,
        /// The context asked for.
        context: Tokens,
    },
    /// No card has this name.
    UnknownGpu(String),
    /// A GPU is wanted, but its memory is not known.
    GpuNotDescribed,
    /// GPU settings were given for the CPU.
    GpuSettingsOnCpu,
    /// A GPU's attention runs on tensor cores, in the format of the cache.
    WideCacheOnGpu,
    /// The card cannot multiply bf16.
    NoBf16(ComputeCapability),
    /// Keys are cached with their bias. Qwen2's is so large that 3 bits of fraction lose what tells them apart.
    Fp8WithBiasedKeys,
    /// The checkpoint has fewer bits than it would be rounded to.
    AlreadyQuantized(Quantization),
    /// The heads do not divide among the GPUs.
    IndivisibleGpus(#[from] Indivisible),
}

impl SizingError {
    /// What is wrong, and what to change.
    pub fn describe(&self, terms: Terms) -> String {
        use SettingName as Name;
        let [gpus, gpu_type, device_memory] = [Name::Gpus, Name::GpuType, Name::DeviceMemory].map(|it| terms.name(it));
        let [max_context, kv_tokens, kv_dtype, quantize] =
            [Name::MaxContext, Name::KvTokens, Name::KvDtype, Name::Quantize].map(|it| terms.name(it));
        let [task, max_step_tokens] = [Name::Task, Name::MaxStepTokens].map(|it| terms.name(it));
        match self {
            Self::Task(Some(given), problem) => format!("{task} is {given}, but {problem}"),
            Self::Task(None, problem) => format!("{problem}. To generate text with it, set {task} to generate"),
            Self::NoCache => format!("{kv_tokens} is set, but an encoder has no KV cache: leave it out"),
            Self::StepBelowContext { step, context } => format!(
                "{max_step_tokens} is {step}, but an encoder takes an input of {max_context} {context} in one step: \
                 raise one or lower the other"
            ),
            Self::CpuOnly(problem) => format!("{problem}: this model runs only on the CPU"),
            Self::OutOfRange { name, given, least, most } => {
                format!("{} is {given}, but must be from {least} to {most}", terms.name(*name))
            }
            Self::ContextPastModel { given, most } => {
                format!("{max_context} is {given} tokens, but the model supports at most {most}")
            }
            Self::CacheBelowContext { cache, context } => format!(
                "{kv_tokens} is {cache}, too few for one request of {max_context} {context}: raise one or lower the other"
            ),
            Self::UnknownGpu(name) => {
                let known = GpuType::ALL.map(GpuType::name).join(", ");
                format!("{name:?} is not a known GPU type: give its memory, or one of {known}")
            }
            Self::GpuNotDescribed => format!("planning for a GPU needs {gpu_type} or {device_memory}"),
            Self::GpuSettingsOnCpu => format!("device is cpu, so {gpus}, {gpu_type} and {device_memory} do not apply"),
            Self::WideCacheOnGpu => {
                format!("{kv_dtype} is f32, but a GPU keeps its KV cache in 16 bits or 8: use f16, bf16, fp8 or auto")
            }
            Self::NoBf16(card) => {
                format!("{kv_dtype} is bf16, which needs sm_80 or later, but the card is {card}: use f16 or auto")
            }
            Self::Fp8WithBiasedKeys => format!(
                "{kv_dtype} is fp8, but this model's keys have a bias, as in Qwen2 and gpt-oss, and rounding them to 8 \
                 bits can turn its answers into nonsense: use auto, and lower {max_context} if it then does not fit"
            ),
            Self::AlreadyQuantized(format) => format!(
                "{quantize} is {format}, but the checkpoint is already quantised: leave it out, or use a checkpoint in \
                 16 bits"
            ),
            Self::IndivisibleGpus(error) => error.to_string(),
        }
    }
}

impl fmt::Display for SizingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe(Terms::Flags))
    }
}
