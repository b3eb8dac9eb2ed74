//! What the sidecar, the worker, the gateway and the operator have in common when they are watched.

mod logging;
mod request_id;
mod usage;

pub use logging::Logging;
pub use request_id::RequestId;
pub use usage::{UsageCounters, User};

/// The status that logs and metrics give a request whose client left first, as nginx does.
pub const CLIENT_LEFT: u16 = 499;

/// As much of a request's path as a log takes. Its query is left out, since some clients put keys there.
pub fn logged_path(uri: &http::Uri) -> String {
    uri.path()[..uri.path().floor_char_boundary(256)].into()
}

/// The bounds of every latency histogram, in seconds: from one step of a fast card to the start of a new node.
pub const LATENCY_BUCKETS: [f64; 20] =
    [0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 20., 40., 80., 240., 600.];
