//! The loop: it waits for changes, reconciles a bounded number of resources at once, and retries what fails.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt, stream};
use kube::runtime::controller::{Action, Config, applier};
use kube::runtime::reflector::ObjectRef;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Instrument;

use crate::cause::in_words;
use crate::context::{Context, Engine};
use crate::memo::{Memos, back_off};
use crate::model::Model;
use crate::observe::Reports;
use crate::reconcile::reconcile;
use crate::{cache, health};

const CONCURRENCY: u16 = 16;
/// One change, such as a pod's start, comes as a burst of events.
const DEBOUNCE: Duration = Duration::from_millis(50);
/// A call that hangs must not hold one of the places for ever.
const PASS_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(500);

/// Why the operator cannot run.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// There is no cluster to talk to.
    #[error("cannot make a Kubernetes client: {0}")]
    Kubernetes(#[from] kube::Error),
    /// The client for the sidecars cannot be made.
    #[error("cannot make an HTTP client: {0}")]
    Http(#[from] reqwest::Error),
    /// The probes' port is taken.
    #[error("cannot serve the probes on {0}: {1}. Choose another --health-address")]
    Probes(SocketAddr, std::io::Error),
    /// Signals cannot be handled.
    #[error("cannot listen for signals: {0}")]
    Signals(std::io::Error),
}

#[derive(Debug, thiserror::Error)]
enum PassError {
    #[error("{}", in_words(.0))]
    Api(#[from] kube::Error),
    #[error("it took more than {PASS_TIMEOUT:?}")]
    TimedOut(#[from] tokio::time::error::Elapsed),
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

/// Runs until SIGTERM or SIGINT. A pass that is cut short is safe: the next operator starts from what is stored.
pub async fn run(engine: Engine, health_address: SocketAddr) -> Result<(), StartError> {
    // This fails only if there is a provider already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is the provider that kube is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut terminate = signal(SignalKind::terminate()).map_err(StartError::Signals)?;
    let probes_error = |error| StartError::Probes(health_address, error);
    let listener = TcpListener::bind(health_address).await.map_err(probes_error)?;

    let client = kube::Client::try_default().await?;
    let (cache, changes) = cache::watch(&client);
    let context = Arc::new(Context { client, cache, engine, memos: Memos::default(), reports: Reports::new()? });
    let is_ready = Arc::new(AtomicBool::new(false));
    tokio::select! {
        () = control(&context, changes, &is_ready) => {}
        () = forget_deleted(&context) => {}
        served = health::serve(listener, is_ready.clone()) => served.map_err(probes_error)?,
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    Ok(())
}

async fn control(
    context: &Arc<Context>,
    mut changes: impl Stream<Item = ObjectRef<Model>> + Unpin,
    is_ready: &AtomicBool,
) {
    changes.by_ref().take_until(context.cache.filled()).count().await;
    is_ready.store(true, Ordering::Relaxed);
    let models = context.cache.models.clone();
    tracing::info!(resources = models.len(), engine = context.engine.image, "watching");

    let news = stream::select(changes, context.reports.changes(context.cache.pods.clone()));
    let queue = stream::iter(cache::named(models.state())).chain(news).map(Ok::<_, Infallible>);
    let config = Config::default().concurrency(CONCURRENCY).debounce(DEBOUNCE);
    // Failures are logged by `retry`. The applier's other errors are about resources that have since been deleted.
    applier(|model, context| pass(model, context).boxed(), retry, context.clone(), models, queue, config).count().await;
}

/// Reconciles in a task of its own, so that even a panic fails one resource and no other.
async fn pass(model: Arc<Model>, context: Arc<Context>) -> Result<Action, PassError> {
    let task = async move {
        let action = tokio::time::timeout(PASS_TIMEOUT, reconcile(&model, &context)).await??;
        context.memos.with(&model, |memo| memo.errors = 0);
        Ok(action)
    };
    tokio::spawn(task.in_current_span()).await?
}

fn retry(model: Arc<Model>, error: &PassError, context: Arc<Context>) -> Action {
    let wait = context.memos.with(&model, |memo| {
        memo.errors = memo.errors.saturating_add(1);
        back_off(FIRST_RETRY, memo.errors)
    });
    tracing::warn!(%error, ?wait, "the pass failed, and will be retried");
    Action::requeue(wait)
}

async fn forget_deleted(context: &Context) {
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        context.memos.forget_deleted(&context.cache.models);
    }
}
