//! The harness of the whole-system tests and the benchmarks.
#![allow(clippy::unwrap_used, reason = "a harness fails by panicking")]

pub mod adapters;
pub mod bench;
pub mod cgroup;
pub mod clients;
pub mod gpu;
pub mod hub;
pub mod metrics;
pub mod models;
pub mod pod;
pub mod program;
pub mod reference;
pub mod retrieval;
pub mod scripted;
pub mod server;
pub mod stores;

use std::io::Write;
use std::time::{Duration, Instant};

/// Long enough for a slow machine under load. No test measures speed by it.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Must come before any HTTP client is built, even one that speaks no TLS.
fn use_ring() {
    #[allow(deprecated, reason = "the provider that the product uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The start of a client for the servers that tests run.
pub fn plain_http() -> reqwest::blocking::ClientBuilder {
    use_ring();
    reqwest::blocking::Client::builder().tls_certs_only([]).no_proxy()
}

/// Polls until `check` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(value) = check() {
            return value;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("gave up waiting until {what}");
}

/// The number in the variable `CHAOS_name`.
pub fn chaos_setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("CHAOS_{name}")).map_or(default, |text| text.parse().unwrap())
}

/// Says that a test cannot run here, past the test runner's capture. In CI, everything must run.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test cannot run: {why}");
    announce_skip(why);
}

fn announce_skip(why: &str) {
    let notice = format!("\nSKIPPED {}: {why}\n", std::thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}
