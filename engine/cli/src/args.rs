//! The commands and their flags.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use plimsoll_fetch::ModelSource;

use crate::adapters::AdapterFlags;
use crate::sizing::SizingFlags;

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
    /// It reads only configs, and needs no GPU. It exits with 0 if the model fits, 3 if it does not, and 2 for bad
    /// input.
    Plan {
        #[command(flatten)]
        model: ModelArgs,
        /// Print the plan as JSON
        #[arg(long)]
        json: bool,
        /// Show the model on each known type of GPU, with the fewest of them that it fits
        #[arg(long, conflicts_with_all = ["gpu-type", "device-memory"])]
        compare: bool,
        #[command(flatten)]
        adapters: AdapterFlags,
        #[command(flatten)]
        sizing: SizingFlags,
    },
    /// Download a model into the cache, and print its folder
    Pull(ModelArgs),
    /// Print a model's shape, commit or fingerprint, and size as JSON, without downloading its weights
    Inspect {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        pinned: Pinned,
        /// Check that a folder has the weights for this task [default: what its checkpoint was made for]
        #[arg(long, value_parser = crate::sizing::task())]
        task: Option<plimsoll_plan::Task>,
        /// Write the JSON to this file too
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Tell the gateway which requests have an API key, while the model has no replica to do so
    #[command(hide = true)]
    CheckKeys {
        /// A folder with a file for each key
        #[arg(long, value_name = "DIR")]
        api_keys_dir: PathBuf,
        /// Where to listen
        #[arg(long)]
        address: SocketAddr,
        /// How long to do so
        #[arg(long)]
        seconds: u64,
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
pub struct ModelArgs {
    /// A folder, org/name, hf://org/name[@revision], s3://bucket/prefix or oci://registry/repository:tag
    #[arg(value_name = "MODEL")]
    pub source: ModelSource,
}

#[derive(Args)]
pub struct Pinned {
    /// Refuse the folder unless its files have this fingerprint, which `plimsoll inspect` prints
    #[arg(long, value_name = "HEX")]
    pub fingerprint: Option<String>,
}

#[derive(Args)]
pub struct Serving {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub pinned: Pinned,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", value_parser = resolve)]
    pub host: IpAddr,
    /// The port of the API
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The port of /livez, /readyz, /metrics and /report
    #[arg(long, value_name = "PORT", default_value_t = 9000)]
    pub admin_port: u16,
    /// The key that clients must send, as `Authorization: Bearer KEY` or as `x-api-key`
    #[arg(long, value_name = "KEY", env = "PLIMSOLL_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    pub api_key: Option<String>,
    /// A folder with a file for each key that clients may send, named for it. Changes take effect as it serves
    #[arg(long, value_name = "DIR", conflicts_with = "api_key")]
    pub api_keys_dir: Option<PathBuf>,
    /// An origin whose web pages may call the API, or * for any; repeat it for more
    #[arg(long = "cors-origin", value_name = "ORIGIN", env = "PLIMSOLL_CORS_ORIGINS", value_delimiter = ',')]
    pub cors_origins: Vec<plimsoll_sidecar::Origin>,
    /// The model's name in the API; repeat it for more [default: MODEL]
    #[arg(long = "served-name", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub served_names: Vec<String>,
    #[command(flatten)]
    pub adapters: AdapterFlags,
    /// Serve random weights of the model's shape, to measure it with nothing but its config.json
    #[arg(long)]
    pub random_weights: bool,
    #[command(flatten)]
    pub sizing: SizingFlags,
    #[command(flatten)]
    pub recovery: crate::recovery::RecoveryFlags,
}

/// An address, or a name such as `localhost`, preferring its IPv4 address.
fn resolve(host: &str) -> std::io::Result<IpAddr> {
    let addresses = (host, 0).to_socket_addrs()?.map(|address| address.ip());
    addresses.min_by_key(IpAddr::is_ipv6).ok_or_else(|| std::io::Error::other("it has no address"))
}
