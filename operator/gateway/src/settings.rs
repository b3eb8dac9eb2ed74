//! The gateway's bounds.

use std::num::NonZeroUsize;

use plimsoll_http::Origin;
use plimsoll_plan::Bytes;

/// How requests are routed, and how much of them is kept.
#[derive(Clone, Debug, clap::Parser)]
pub struct Settings {
    /// The namespace that /v1 serves, with no namespace before it
    #[arg(long, value_name = "NAMESPACE", default_value = "default")]
    pub default_namespace: String,
    /// How long a request may wait for its model to have a replica
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    pub hold_seconds: u32,
    /// How many requests may wait for one model
    #[arg(long, value_name = "N", default_value = "1024")]
    pub max_held: NonZeroUsize,
    /// How large the bodies that wait for one model may be, together
    #[arg(long, value_name = "SIZE", default_value = "32Mi")]
    pub max_held_bytes: Bytes,
    /// How large one request's body may be
    #[arg(long, value_name = "SIZE", default_value = "16Mi")]
    pub max_body: Bytes,
    /// How large all bodies may be, together. Each is kept until its answer begins
    #[arg(long, value_name = "SIZE", default_value = "128Mi")]
    pub max_buffered: Bytes,
    /// How much is kept of all open streams, so that they can be resumed. Beyond it, a stream ends with its replica
    #[arg(long, value_name = "SIZE", default_value = "128Mi")]
    pub max_resumable: Bytes,
    /// How many clients' connections may have a request at once. More wait their turn
    #[arg(long, value_name = "N", default_value = "4096")]
    pub max_connections: NonZeroUsize,
    /// How long new connections are still taken after SIGTERM, while the news reaches every node's proxy
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    pub linger_seconds: u32,
    /// An origin whose web pages may call the gateway, or * for any; repeat it for more
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    pub cors_origins: Vec<Origin>,
}
