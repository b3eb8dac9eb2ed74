//! What the clients of the hub and of the stores have in common.

use std::error::Error;
use std::time::Duration;

/// How long a server may stay silent, before its answer or in the middle of it.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const USER_AGENT: &str = concat!("plimsoll/", env!("CARGO_PKG_VERSION"));

/// Must come before any HTTP client is built.
pub(crate) fn use_ring() {
    #[allow(deprecated, reason = "ring builds anywhere with a C compiler, and kube uses it too")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails only if a provider is installed already.
    _ = provider.install_default();
}

/// An error with all that led to it: the top of reqwest's says only that a request failed.
pub(crate) fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string);
    // Some errors repeat their cause.
    let join = |all: String, cause: String| if all.contains(&cause) { all } else { format!("{all}: {cause}") };
    chain.reduce(join).unwrap_or_default()
}
