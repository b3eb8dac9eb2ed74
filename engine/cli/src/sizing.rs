//! The flags that size a plan.

use clap::{Args, ValueEnum};
use plimsoll_plan::{Bytes, Device, Dtype, GpuType, Quantization, Sizing, Tokens};

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Sizing (what is not given is fitted; what is given is kept or refused)")]
pub struct SizingFlags {
    /// The back end
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    device: DeviceFlag,
    /// How many GPUs share the model
    #[arg(long, value_name = "N")]
    gpus: Option<usize>,
    /// The type of GPU, such as l4 or h100
    #[arg(long, value_name = "TYPE")]
    gpu_type: Option<GpuType>,
    /// The memory of one GPU, such as 23.68Gi
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<Bytes>,
    /// Host memory for the sidecar and the worker together [default: the cgroup's limit]
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Bytes>,
    /// Threads of the CPU back end [default: the CPU quota]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The most tokens in one request, prompt and output together
    #[arg(long, value_name = "N")]
    max_context: Option<usize>,
    /// The most requests that run at once
    #[arg(long, value_name = "N")]
    max_sequences: Option<usize>,
    /// The most tokens in one step
    #[arg(long, value_name = "N")]
    max_step_tokens: Option<usize>,
    /// The size of the KV cache, in tokens
    #[arg(long, value_name = "N")]
    kv_tokens: Option<usize>,
    /// The format of the KV cache. On a CPU, f32 also keeps matmuls with 16-bit weights in floats, which is slower
    #[arg(long, value_enum, value_name = "DTYPE", default_value = "auto", ignore_case = true)]
    kv_dtype: KvDtypeFlag,
    /// Round the weights as they load, to about half their size [default: keep them as they are]
    #[arg(long, value_enum, value_name = "FORMAT", ignore_case = true)]
    quantize: Option<QuantizeFlag>,
    /// The most tokens that a step drafts from a sequence's earlier text, or 0 for none [default: 7]
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceFlag {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvDtypeFlag {
    Auto,
    F16,
    Bf16,
    F32,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum QuantizeFlag {
    Int8,
}

impl From<SizingFlags> for Sizing {
    fn from(flags: SizingFlags) -> Self {
        Self {
            device: match flags.device {
                DeviceFlag::Auto => Device::Auto,
                DeviceFlag::Cpu => Device::Cpu,
                DeviceFlag::Cuda => Device::Cuda,
            },
            gpus: flags.gpus,
            gpu_type: flags.gpu_type,
            device_memory: flags.device_memory,
            host_memory: flags.host_memory,
            threads: flags.threads,
            max_context: flags.max_context.map(Tokens),
            max_sequences: flags.max_sequences,
            max_step_tokens: flags.max_step_tokens.map(Tokens),
            kv_tokens: flags.kv_tokens.map(Tokens),
            kv_dtype: match flags.kv_dtype {
                KvDtypeFlag::Auto => None,
                KvDtypeFlag::F16 => Some(Dtype::F16),
                KvDtypeFlag::Bf16 => Some(Dtype::Bf16),
                KvDtypeFlag::F32 => Some(Dtype::F32),
                KvDtypeFlag::Fp8 => Some(Dtype::Fp8),
            },
            quantize: flags.quantize.map(|QuantizeFlag::Int8| Quantization::Int8),
            draft_tokens: flags.draft_tokens.map(Tokens),
        }
    }
}
