//! The commands and their flags.

use std::net::{IpAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, ValueEnum};
use plimsoll_checkpoint::ModelSource;
use plimsoll_plan::{Bytes, Device, Dtype, GpuType, Quantization, Sizing, Tokens};

/// Serves language models within a memory plan.
#[derive(Parser)]
// A flag may be given again, so that a suggestion can be pasted onto the end of a command.
#[command(name = "plimsoll", version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub logging: plimsoll_telemetry::Logging,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve a model over HTTP
    Serve(Serving),
    /// Show what a model needs, and whether it fits
    ///
    /// It reads only config.json, and needs no GPU. It exits with 0 if the model fits, 3 if it does not, and 2 for bad
    /// input.
    Plan {
        #[command(flatten)]
        model: Model,
        /// Print the plan as JSON
        #[arg(long)]
        json: bool,
        /// Show the model on each known type of GPU, with the fewest of them that it fits
        #[arg(long, conflicts_with_all = ["gpu_type", "device_memory"])]
        compare: bool,
        #[command(flatten)]
        sizing: SizingFlags,
    },
    /// Download a model into the cache, and print its folder
    Pull(Model),
    /// Print a model's shape, commit and size as JSON, without downloading its weights
    Inspect {
        #[command(flatten)]
        model: Model,
        /// Write the JSON to this file too
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Write a slow hash of PLIMSOLL_API_KEY, with which the gateway checks keys
    #[command(hide = true)]
    KeyVerifier {
        /// A text that is this model's alone
        #[arg(long)]
        salt: String,
        /// Where to write it
        #[arg(long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Measure a server's latency and throughput, through its public API
    ///
    /// It exits with 1 if any request fails.
    Bench(crate::bench::BenchFlags),
    /// Chat with a model that is being served
    ///
    /// With piped input, each line is a message.
    Chat(crate::chat::ChatFlags),
    /// Print a script that makes a shell complete these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Run the half of a pod that speaks HTTP
    Sidecar {
        /// The socket to listen for the worker on
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        #[command(flatten)]
        serving: Serving,
    },
    /// Run the half of a pod that holds the model
    Worker {
        /// The sidecar's socket. With it, this keeps a worker running as its child [default: be that child]
        #[arg(long, value_name = "PATH")]
        socket: Option<PathBuf>,
    },
    /// Run grammars for either half, on the socket that is standard input
    #[command(hide = true)]
    Guide,
}

#[derive(Args)]
pub struct Model {
    /// A folder, org/name, or hf://org/name[@revision]
    #[arg(value_name = "MODEL")]
    pub source: ModelSource,
}

#[derive(Args)]
pub struct Serving {
    #[command(flatten)]
    pub model: Model,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", value_parser = resolve)]
    pub host: IpAddr,
    /// The port of the API
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The port of /livez, /readyz, /metrics and /report
    #[arg(long, value_name = "PORT", default_value_t = 9000)]
    pub admin_port: u16,
    /// The key that clients must send, as `Authorization: Bearer KEY`
    #[arg(long, value_name = "KEY", env = "PLIMSOLL_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    pub api_key: Option<String>,
    /// The model's name in the API; repeat it for more [default: MODEL]
    #[arg(long = "served-name", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub served_names: Vec<String>,
    /// Serve random weights of the model's shape, to measure it with nothing but its config.json
    #[arg(long)]
    pub random_weights: bool,
    #[command(flatten)]
    pub sizing: SizingFlags,
    #[command(flatten)]
    pub recovery: crate::recovery::RecoveryFlags,
}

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
    /// The format of the KV cache
    #[arg(long, value_enum, value_name = "DTYPE", default_value = "auto", ignore_case = true)]
    kv_dtype: KvDtypeFlag,
    /// Round the weights as they load, to about half their size [default: keep them as they are]
    #[arg(long, value_enum, value_name = "FORMAT", ignore_case = true)]
    quantize: Option<QuantizeFlag>,
    /// The most tokens that a step guesses from a sequence's earlier text, or 0 for none [default: 7]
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

/// An address, or a name such as `localhost`, preferring its IPv4 address.
fn resolve(host: &str) -> std::io::Result<IpAddr> {
    let addresses = (host, 0).to_socket_addrs()?.map(|address| address.ip());
    addresses.min_by_key(IpAddr::is_ipv6).ok_or_else(|| std::io::Error::other("it has no address"))
}
