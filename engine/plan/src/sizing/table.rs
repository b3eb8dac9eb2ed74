//! The sizing settings, a row each. The CLI's flags, a pod's arguments and every message are made from it.
//!
//! A new setting takes a row here and, to be set in a resource, a field of `plimsoll_api::Limits`.

use std::ops::RangeInclusive;

use plimsoll_model::{MAX_ADAPTER_SLOTS, MAX_POSITIONS, Task};
use serde::{Deserialize, Serialize};

use super::value::{Value, Written};
use super::{Device, GpuAccess, MAX_THREADS, MIN_POSITIONS};
use crate::{Bytes, Dtype, GpuType, Quantization, Tokens};

/// What the table says of one setting.
#[derive(Clone, Debug)]
pub struct SettingInfo {
    /// Its flag, without the dashes.
    pub flag: &'static str,
    /// Its path in a ModelDeployment.
    pub field: &'static str,
    /// Its line in `--help`.
    pub help: &'static str,
    /// What stands for its value there.
    pub placeholder: &'static str,
    /// Its values, if they are few.
    pub choices: &'static [&'static str],
    /// The bounds of a count.
    pub range: Option<RangeInclusive<usize>>,
}

macro_rules! settings {
    ($(#[doc = $help:literal] $member:ident: $name:ident($type:ty), $flag:literal, $field:literal $(, $range:expr)?;)*) => {
        /// What the user asks for. A setting that is `None` is fitted.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Sizing {
            /// The back end.
            pub device: Device,
            $(#[doc = $help] pub $member: Option<$type>,)*
        }

        /// Which setting is meant.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum SettingName {
            $(#[doc = $help] $name,)*
        }

        /// One setting with a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Setting {
            $(#[doc = $help] $name($type),)*
            /// Only ever a suggestion: the card that was found is too small, and one of this type is not.
            OtherCard(GpuType),
        }

        impl Sizing {
            /// The settings that are given, in the table's order.
            pub fn given(&self) -> impl Iterator<Item = Setting> + use<> {
                [$(self.$member.map(Setting::$name)),*].into_iter().flatten()
            }

            /// Gives one setting its value.
            pub fn set(&mut self, setting: Setting) {
                match setting {
                    $(Setting::$name(value) => self.$member = Some(value),)*
                    Setting::OtherCard(card) => self.set(Setting::GpuType(card)),
                }
            }
        }

        impl SettingName {
            /// All of them, in the table's order.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Its row.
            pub fn info(self) -> SettingInfo {
                match self {
                    $(Self::$name => SettingInfo {
                        flag: $flag,
                        field: $field,
                        help: $help.trim_start(),
                        placeholder: <$type>::PLACEHOLDER,
                        choices: <$type>::CHOICES,
                        range: None$(.or(Some($range)))?,
                    },)*
                }
            }

            /// Reads a value as a user writes it. `auto`, where that is a choice, gives none.
            pub fn parse(self, text: &str) -> Result<Option<Setting>, String> {
                match self {
                    $(Self::$name => Ok(<$type>::parse(text)?.map(Setting::$name)),)*
                }
            }
        }

        impl Setting {
            pub(super) fn parts(&self) -> (SettingName, &dyn Written) {
                match self {
                    $(Self::$name(value) => (SettingName::$name, value),)*
                    Self::OtherCard(card) => (SettingName::GpuType, card),
                }
            }
        }
    };
}

// The order is that of a pod's arguments, so a change to it replaces pods.
settings! {
    /// How many GPUs share the model
    gpus: Gpus(usize), "gpus", "spec.gpu.count";
    /// The type of GPU, such as l4 or h100
    gpu_type: GpuType(GpuType), "gpu-type", "spec.gpu.type";
    /// The memory of one GPU, such as 23.68Gi
    device_memory: DeviceMemory(Bytes), "device-memory", "spec.gpu.memory";
    /// Host memory for the sidecar and the worker together [default: the cgroup's limit]
    host_memory: HostMemory(Bytes), "host-memory", "spec.resources.limits.memory";
    /// Threads of the CPU back end [default: the CPU quota]
    threads: Threads(usize), "threads", "spec.limits.threads", 1..=MAX_THREADS;
    /// The most tokens in one request, prompt and output together
    max_context: MaxContext(Tokens), "max-context", "spec.limits.maxContext", MIN_POSITIONS..=MAX_POSITIONS;
    /// The most requests that run at once
    max_sequences: MaxSequences(usize), "max-sequences", "spec.limits.maxSequences", 1..=1 << 14;
    /// The most tokens in one step
    max_step_tokens: MaxStepTokens(Tokens), "max-step-tokens", "spec.limits.maxStepTokens", 1..=1 << 17;
    /// The size of the KV cache, in tokens
    kv_tokens: KvTokens(Tokens), "kv-tokens", "spec.limits.kvTokens", MIN_POSITIONS..=MAX_POSITIONS;
    /// The format of the KV cache. On a CPU, f32 also keeps matmuls with 16-bit weights in floats, which is slower
    kv_dtype: KvDtype(Dtype), "kv-dtype", "spec.limits.kvDtype";
    /// Round the weights as they load, to about half their size [default: keep them as they are]
    quantize: Quantize(Quantization), "quantize", "spec.limits.quantize";
    /// The most tokens that a step drafts from a sequence's earlier text, or 0 for none [default: 7]
    draft_tokens: DraftTokens(Tokens), "draft-tokens", "spec.limits.draftTokens", 0..=31;
    /// Room for LoRA adapters. One takes a slot for each 16 of its rank [default: what the adapters need, up to 16]
    adapter_slots: AdapterSlots(usize), "adapter-slots", "spec.limits.adapterSlots", 0..=MAX_ADAPTER_SLOTS;
    /// What the model is served for [default: what its checkpoint was made for]
    task: Task(Task), "task", "spec.task";
    /// Whether other models run on the same GPU [default: shared, if --device-memory leaves room for one]
    gpu_access: GpuAccess(GpuAccess), "gpu-access", "spec.gpu.resourceName";
}
