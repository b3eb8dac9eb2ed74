//! The loop: it waits for changes, reconciles a bounded number of resources at once, and retries what fails.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{FutureExt, Stream, StreamExt, stream};
use kube::runtime::controller::{Action, Config, applier};
use kube::runtime::reflector::ObjectRef;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::observe::{Reports, Verdicts};
use crate::reconcile::reconcile;
use crate::resource::model::ModelResource;
use crate::runtime::context::Context;
use crate::runtime::leader::Election;
use crate::runtime::memo::{Memos, back_off};
use crate::runtime::metrics::Metrics;
use crate::runtime::options::{Engine, Installation, Options};
use crate::runtime::{cache, health};
use crate::status::cause::in_words;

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
    /// The metrics cannot be made.
    #[error("cannot make the metrics: {0}")]
    Metrics(#[from] prometheus::Error),
    /// Another operator may be leading by now.
    #[error("cannot renew the leader's Lease, so another operator may have taken over")]
    Deposed,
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

/// Runs as the only operator of every namespace, with no gateway.
pub async fn run(engine: Engine, health_address: SocketAddr) -> Result<(), StartError> {
    run_with(Options { engine, installation: Installation::default(), health_address }).await
}

/// Runs until SIGTERM or SIGINT. A pass that is cut short is safe: the next operator starts from what is stored.
pub async fn run_with(Options { engine, installation, health_address }: Options) -> Result<(), StartError> {
    // This fails only if there is a provider already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is the provider that kube is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut terminate = signal(SignalKind::terminate()).map_err(StartError::Signals)?;
    let listener = plimsoll_http::listen(health_address).map_err(|error| StartError::Probes(health_address, error))?;

    let client = kube::Client::try_default().await?;
    let (cache, changes) = cache::watch(&client, &installation);
    let identity = installation.pod_name.as_deref().filter(|_| installation.leader_election);
    let election = identity.map(|identity| Election::new(&client, installation.watch_namespace.as_deref(), identity));
    let (memos, metrics, reports, verdicts) = (Memos::default(), Metrics::new()?, Reports::new()?, Verdicts::default());
    let platform = OnceCell::new();
    let context =
        Arc::new(Context { client, cache, engine, installation, memos, metrics, platform, reports, verdicts });
    let is_ready = Arc::new(AtomicBool::new(false));
    tokio::select! {
        () = lead(&context, changes, election.as_ref(), &is_ready) => return Err(StartError::Deposed),
        () = forget_deleted(&context) => {}
        () = health::serve(listener, context.clone(), is_ready.clone()) => {}
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    if let Some(election) = election {
        election.resign().await;
    }
    Ok(())
}

/// Returns if the Lease is lost. One that stands by keeps its cache filled, so that it can take over at once.
async fn lead(
    context: &Arc<Context>,
    mut changes: impl Stream<Item = ObjectRef<ModelResource>> + Unpin,
    election: Option<&Election>,
    is_ready: &AtomicBool,
) {
    changes.by_ref().take_until(context.cache.filled()).count().await;
    is_ready.store(true, Ordering::Relaxed);
    let Some(election) = election else { return control(context, changes).await };

    tracing::info!("standing for leader");
    let won = tokio::select! {
        won = election.win() => won,
        _ = changes.by_ref().count() => return,
    };
    tokio::select! {
        () = control(context, changes) => {}
        () = election.keep(won) => {}
    }
}

async fn control(context: &Arc<Context>, changes: impl Stream<Item = ObjectRef<ModelResource>>) {
    context.metrics.lead();
    let models = context.cache.models.clone();
    tracing::info!(resources = models.len(), engine = context.engine.image, "watching");

    let pending_events = stream::select(changes, context.reports.changes(context.cache.pods.clone()));
    let queue = stream::iter(cache::named(models.state())).chain(pending_events).map(Ok::<_, Infallible>);
    let config = Config::default().concurrency(CONCURRENCY).debounce(DEBOUNCE);
    // Failures are logged by `retry`. The applier's other errors are about resources that have since been deleted.
    applier(|model, context| pass(model, context).boxed(), retry, context.clone(), models, queue, config).count().await;
}

/// Reconciles in a task of its own, so that even a panic fails one resource and no other.
async fn pass(model: Arc<ModelResource>, context: Arc<Context>) -> Result<Action, PassError> {
    let (began, shared) = (Instant::now(), context.clone());
    let task = async move {
        let action = tokio::time::timeout(PASS_TIMEOUT, reconcile(&model, &shared)).await??;
        shared.memos.with(&model, |memo| memo.errors = 0);
        Ok(action)
    };
    // If the operator stops leading, the set is dropped, and the pass with it.
    let mut alone = JoinSet::new();
    alone.spawn(task.in_current_span());
    let outcome = alone.join_next().await.expect("it has one task").unwrap_or_else(|panic| Err(panic.into()));
    context.metrics.note_pass(outcome.is_ok(), began.elapsed());
    outcome
}

fn retry(model: Arc<ModelResource>, error: &PassError, context: Arc<Context>) -> Action {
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
