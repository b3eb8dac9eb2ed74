//! The half of a model pod that speaks HTTP and text.
//!
//! ```text
//! http ─► openai, sglang, tgi ─► Request ─► Order ─► a Generation for each choice ─► worker::Link ─► the worker
//!                  ▲                                                                      │ events
//!                  └───────────────── Piece ◄─ markup ◄─ Answer ◄─────────────────────────┘
//! ```
//!
//! A dialect turns a body into a [`request::Request`], and pieces into its own JSON. All between is shared.
//! `supervisor` fetches the model and sees workers come and go; `replica` is the record that the probes read.

mod admission;
mod allowance;
mod answer;
mod budget;
mod cache_scope;
mod dialect;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod http;
mod keys;
mod markup;
mod metrics;
mod openai;
mod pressure;
mod recovery;
mod replica;
mod request;
mod sglang;
mod supervisor;
mod text;
mod tgi;
mod tokens;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use plimsoll_checkpoint::ModelSource;
use plimsoll_plan::Sizing;
use plimsoll_protocol::{Failure, Progress, Reason};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::ApiError;
pub use crate::keys::KeySource;
pub use crate::recovery::Recovery;
use crate::replica::Replica;

/// Parsing, templates, tokenizing and large answers run on these, so that probes never wait behind them.
const TEXT_THREADS: usize = 3;
/// How often deadlines are looked at.
const TICK: Duration = Duration::from_millis(250);

/// What to serve, and where.
pub struct Options {
    /// The model.
    pub source: ModelSource,
    /// What its files must be, if they are pinned.
    pub fingerprint: Option<String>,
    /// Its names in the API. There must be at least one.
    pub served_names: Vec<String>,
    /// What the worker plans by.
    pub sizing: Sizing,
    /// Whether to serve random weights of the model's shape, and fetch nothing but its config.
    pub random_weights: bool,
    /// The address of both ports.
    pub host: IpAddr,
    /// The API's port, or 0 for any.
    pub port: u16,
    /// The port of the probes, the metrics and the report, or 0 for any.
    pub admin_port: u16,
    /// Every request to the API's port must bear one of these, but for `/health`.
    pub api_keys: Option<KeySource>,
    /// Where workers come from.
    pub workers: Workers,
    /// What is done when they die, stall or run short of memory.
    pub recovery: Recovery,
    /// Called as a download goes on.
    pub on_download: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// Where workers come from.
pub enum Workers {
    /// A keeper in another process runs them, and connects to this socket. A failure is reported, and the sidecar tries again.
    Socket(PathBuf),
    /// The sidecar runs `PROGRAM worker`. A failure to start is final, since a person is there to read it.
    Child(PathBuf),
}

/// Serves until SIGTERM or SIGINT, and then lets open requests finish.
pub fn run(options: Options) -> Result<(), Failure> {
    block_on(serve(options))
}

/// Answers 204 to any request that has one of the keys, and 401 to any other, for `duration`.
/// The gateway asks this while a model has no replica.
pub fn check_keys(source: &KeySource, address: SocketAddr, duration: Duration) -> Result<(), Failure> {
    block_on(http::check_keys(source, address, duration))
}

fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(TEXT_THREADS).enable_all().build().map_err(cannot("start"))?;
    let outcome = runtime.block_on(work);
    // A download may still be blocking a thread. The next start resumes it.
    runtime.shutdown_background();
    outcome
}

async fn serve(options: Options) -> Result<(), Failure> {
    let is_in_pod = matches!(options.workers, Workers::Socket(_));
    let replica = Replica::new(options.served_names.clone(), options.recovery.clone(), is_in_pod);
    let replica = Arc::new(replica.map_err(cannot("set up metrics"))?);
    let api = http::start(&options, &replica)?;
    tokio::select! {
        failure = supervisor::supervise(&options, &replica, api) => {
            replica.abandon(ApiError::WorkerDied(failure.message.clone())).await;
            Err(failure)
        }
        outcome = drain_when_told(&replica) => outcome,
        never = replica.keep_time() => never,
    }
}

async fn drain_when_told(replica: &Replica) -> Result<(), Failure> {
    let listen = |kind| signal(kind).map_err(cannot("listen for signals"));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let mut told = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    told().await;
    replica.stop_for_good();
    tracing::info!("stopping once the open requests have finished; signal again to stop at once");
    tokio::select! {
        () = replica.drain() => {}
        () = told() => replica.abandon(ApiError::ShutDown).await,
    }
    Ok(())
}

fn cannot<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Failure {
    move |error| Failure::new(Reason::EngineError, format!("cannot {action}: {error}"))
}
