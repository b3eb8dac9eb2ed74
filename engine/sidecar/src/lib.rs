//! The half of a model pod that speaks HTTP and text.
//!
//! Each layer is a folder, and imports only from the rows below it.
//!
//! ```text
//! http                  the ports, the routes, admission, and sending a response
//! dialect               OpenAI, Anthropic, SGLang, TGI and retrieval: a body into a Request, and deltas into JSON
//! answer  supervisor    validates a Request and runs its choices │ fetches the model and restarts workers
//! replica               its state, probes and metrics, and what requests are served with
//! link                  the channel to the worker, which keeps requests across a restart
//! budget                the plan's memory for requests, shared fairly among keys
//! request               a request and a chat in no dialect
//! text                  tokenizing, stop strings, reasoning and tool calls
//! config  keys  error
//! ```
//!
//! One request:
//!
//! ```text
//! body ─► Request ─► ValidatedRequest ─► a Generation for each choice ─► Link ─► the worker
//! JSON ◄─ Delta ◄─ Answer ◄─ events ◄─ Link ◄─ the worker
//! ```
//!
//! A dialect turns a body into a `Request`, by way of a `Chat` if it has messages, and deltas into its own JSON.
//! All between is shared.

mod answer;
mod budget;
mod config;
mod dialect;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod http;
mod keys;
#[cfg(test)]
mod layers;
mod link;
mod replica;
mod request;
mod supervisor;
mod text;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use plimsoll_http::Origin;
use plimsoll_protocol::Failure;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::TEXT_THREADS;
pub use crate::config::{AdapterList, Options, Recovery, Workers};
use crate::error::{ApiError, cannot};
pub use crate::keys::KeySource;
use crate::replica::Replica;

/// Serves until SIGTERM or SIGINT, and then lets open requests finish.
pub fn run(options: Options) -> Result<(), Failure> {
    block_on(serve(options))
}

/// Answers 204 to any request that has one of the keys, and 401 to any other, for `duration`.
/// The gateway asks this while a model has no replica.
pub fn check_keys(source: &KeySource, address: SocketAddr, duration: Duration) -> Result<(), Failure> {
    block_on(http::check_keys(source, address, duration))
}

fn block_on(task: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(TEXT_THREADS).enable_all().build().map_err(cannot("start"))?;
    let outcome = runtime.block_on(task);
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
