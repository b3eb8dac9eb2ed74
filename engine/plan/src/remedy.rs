//! Explains a plan that does not fit, and words the settings that do.

use std::fmt;

use crate::fit::Problem;
use crate::{Bytes, Dtype, GpuType, Item, Plan, Quantization, Tokens};

/// Which memory is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// One GPU's.
    Device,
    /// The machine's.
    Host,
}

/// One setting with a new value. It displays as a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant is the field of `Sizing` with that name")]
pub enum Setting {
    MaxContext(Tokens),
    MaxSequences(usize),
    MaxStepTokens(Tokens),
    KvTokens(Tokens),
    KvDtype(Dtype),
    Quantize(Quantization),
    Gpus(usize),
    GpuType(GpuType),
    DeviceMemory(Bytes),
    /// No flag: the card that was found is too small, and one of this type is not.
    OtherCard(GpuType),
    /// For the worker alone under [`HostLimit::Worker`], and otherwise for both halves.
    HostMemory(Bytes),
}

impl crate::Sizing {
    /// Gives one setting its value.
    pub fn set(&mut self, setting: Setting) {
        match setting {
            Setting::MaxContext(tokens) => self.max_context = Some(tokens),
            Setting::MaxSequences(count) => self.max_sequences = Some(count),
            Setting::MaxStepTokens(tokens) => self.max_step_tokens = Some(tokens),
            Setting::KvTokens(tokens) => self.kv_tokens = Some(tokens),
            Setting::KvDtype(dtype) => self.kv_dtype = Some(dtype),
            Setting::Quantize(format) => self.quantize = Some(format),
            Setting::Gpus(count) => self.gpus = Some(count),
            Setting::GpuType(card) | Setting::OtherCard(card) => self.gpu_type = Some(card),
            Setting::DeviceMemory(size) => self.device_memory = Some(size),
            Setting::HostMemory(size) => self.host_memory = Some(size),
        }
    }
}

/// Settings that together make the plan fit. It displays as flags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy {
    /// What to change.
    pub settings: Vec<Setting>,
    /// The context that the plan then has.
    pub context: Tokens,
}

/// By how much a plan does not fit, and the ways out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The memory that is too small. If both are, the device.
    pub memory: Memory,
    /// What the smallest allowed plan takes. Under [`HostLimit::Worker`] it leaves the sidecar out.
    pub needed: Bytes,
    /// What there is.
    pub available: Bytes,
    /// The ways out, each enough by itself.
    pub remedies: Vec<Remedy>,
    weights: Bytes,
    cache: Bytes,
    kv_tokens: Tokens,
    held_by_others: Bytes,
}

impl Shortfall {
    pub(crate) fn new(problem: &Problem, plan: &Plan) -> Self {
        let (memory, ledger) = match &plan.device {
            Some(device) if !device.fits() => (Memory::Device, device),
            _ => (Memory::Host, &plan.host),
        };
        Self {
            memory,
            needed: problem.limited(ledger),
            available: ledger.budget_bytes - (ledger.total_bytes - problem.limited(ledger)),
            remedies: problem.remedies(plan),
            weights: ledger.item(Item::Weights),
            cache: ledger.item(Item::KvCache),
            kv_tokens: plan.limits.kv_tokens,
            held_by_others: problem.card.map(|card| card.held_by_others).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { needed, available, weights, cache, kv_tokens, .. } = *self;
        let memory = match self.memory {
            Memory::Device => "device",
            Memory::Host => "host",
        };
        write!(f, "needs {needed} of {memory} memory but has {available}, which is {} too little", needed - available)?;
        if weights > Bytes(0) {
            let rest = needed - weights - cache;
            write!(f, " (weights {weights}, KV cache {cache} for {kv_tokens} tokens, the rest {rest})")?;
        }
        if self.memory == Memory::Device && self.held_by_others > Bytes(0) {
            write!(f, "; other processes hold about {} of the card", self.held_by_others)?;
        }
        Ok(())
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MaxContext(tokens) => write!(f, "--max-context {}", tokens.0),
            Self::MaxSequences(count) => write!(f, "--max-sequences {count}"),
            Self::MaxStepTokens(tokens) => write!(f, "--max-step-tokens {}", tokens.0),
            Self::KvTokens(tokens) => write!(f, "--kv-tokens {}", tokens.0),
            Self::KvDtype(dtype) => write!(f, "--kv-dtype {dtype}"),
            Self::Quantize(format) => write!(f, "--quantize {format}"),
            Self::Gpus(count) => write!(f, "--gpus {count}"),
            Self::GpuType(card) => write!(f, "--gpu-type {card}"),
            Self::DeviceMemory(size) => write!(f, "--device-memory {}", size.quantity()),
            Self::OtherCard(card) => write!(f, "a larger card, such as the {card}"),
            Self::HostMemory(size) => write!(f, "--host-memory {}", size.quantity()),
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.settings.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }
}
