//! The operator's flags.

use std::net::SocketAddr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use plimsoll_api::EngineUpdate;

/// The images that model pods and inspect Jobs run, unless a resource names another.
#[derive(Clone, Debug, clap::Args)]
pub struct Engine {
    /// The image of model pods and inspect Jobs
    #[arg(long = "engine-image")]
    pub image: String,
    /// The image of the engine container of a model on GPUs
    #[arg(long = "engine-cuda-image")]
    pub cuda_image: String,
    /// When their nodes pull it
    #[arg(long = "engine-pull-policy", default_value = "IfNotPresent")]
    #[arg(value_parser = ["Always", "IfNotPresent", "Never"])]
    pub pull_policy: String,
    /// The one architecture that those images are built for [default: every node's]
    #[arg(long = "engine-architecture", value_name = "ARCH")]
    pub architecture: Option<String>,
    /// The version of the flags that those images take.
    #[arg(skip = Self::INTERFACE)]
    pub interface: i32,
}

impl Engine {
    /// Raise it when a pod is given a flag that the last release's image would refuse.
    pub const INTERFACE: i32 = 4;

    /// Whether it takes `--api-keys-dir` and `--fingerprint`.
    pub(crate) fn checks_files(&self) -> bool {
        self.interface >= 3
    }

    /// Whether an engine of this interface can be told `--host=::` on any node. An older one fails where there is no IPv6.
    pub(crate) fn is_dual_stack(interface: i32) -> bool {
        interface >= 3
    }
}

/// How the operator is installed.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Installation {
    /// Whether models that do not set spec.engineUpdate keep their image when the operator's changes
    #[arg(long, value_name = "POLICY", default_value = "Pinned", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["Pinned", "Automatic"]).map(engine_update))]
    pub engine_update: EngineUpdate,
    /// The gateway's address, for status.url. Without a gateway, no model is put to sleep
    #[arg(long, value_name = "URL", value_parser = gateway_url)]
    pub gateway_url: Option<String>,
    /// Reconcile only this namespace [default: all]
    #[arg(long, value_name = "NAMESPACE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub watch_namespace: Option<String>,
    /// Act only while holding a Lease in the operator's own namespace, so that several may run
    #[arg(long, requires = "pod_name")]
    pub leader_election: bool,
    /// This operator's name in that Lease
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    pub pod_name: Option<String>,
}

/// Everything that `plimsoll-operator run` is told.
#[derive(Clone, Debug, clap::Args)]
#[allow(missing_docs, reason = "a comment on a flattened group would replace the command's help")]
pub struct Options {
    #[command(flatten)]
    pub engine: Engine,
    #[command(flatten)]
    pub installation: Installation,
    /// Where /livez, /readyz and /metrics are served
    #[arg(long, default_value = "127.0.0.1:8080")]
    pub health_address: SocketAddr,
}

fn engine_update(policy: String) -> EngineUpdate {
    if policy.eq_ignore_ascii_case("Pinned") { EngineUpdate::Pinned } else { EngineUpdate::Automatic }
}

fn gateway_url(url: &str) -> Result<String, &'static str> {
    let parsed = reqwest::Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let is_base = parsed.is_some_and(|url| url.query().is_none() && url.fragment().is_none());
    is_base.then(|| url.trim_end_matches('/').into()).ok_or("it must be like http://HOST[:PORT][/PATH]")
}
