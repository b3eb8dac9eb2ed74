//! The gateway: one address for all models, which holds a request while its model has no replica to take it.
//!
//! ```text
//! server ─► request ─► proxy ─► balance ─► a replica ─► proxy::relay ─► the client
//!              │         │ no replica
//!              ▼         ▼
//! cluster ─► directory  hold ─► HeldRequests ─► cluster::lease ─► the operator
//! ```
//!
//! A stream whose replica goes is sent round again by `proxy::resume`.
//!
//! Only `cluster` knows Kubernetes. A [`Gateway`] is told of models and replicas through its [`Directory`], and says
//! what it holds through [`Gateway::held_requests`]. Gateways share nothing, so any number can run.

mod balance;
pub mod cluster;
mod directory;
mod error;
mod hold;
mod metrics;
mod proxy;
mod request;
mod server;
mod settings;

use std::sync::Arc;

use plimsoll_plan::Bytes;
use tokio::sync::{Notify, Semaphore, watch};

use crate::balance::prefix;
pub use crate::directory::Directory;
pub use crate::directory::model::{Listing, ModelId};
use crate::directory::replica;
pub use crate::directory::replica::Endpoint;
pub use crate::hold::key::{KeyChecker, KeyState};
pub use crate::server::Stage;
pub use crate::settings::Settings;

/// What all requests share.
pub struct Gateway {
    /// The models, and their ready replicas.
    pub directory: Directory,
    /// Whether it takes requests yet, or still.
    pub stage: watch::Sender<Stage>,
    settings: Settings,
    client: replica::Client,
    prefixes: prefix::Table,
    /// A permit for each byte of request bodies that may be kept.
    buffer: Arc<Semaphore>,
    /// The same for the bodies and journals of streams.
    journals: Arc<Semaphore>,
    held_changed: Notify,
    /// Of the requests that name no model that exists.
    unrouted: Arc<metrics::Metrics>,
}

impl Gateway {
    /// A gateway that knows of no model yet.
    pub fn new(settings: Settings) -> Arc<Self> {
        let pool = |size: Bytes| Arc::new(Semaphore::new(size.as_usize().min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            directory: Directory::default(),
            stage: watch::Sender::new(Stage::Starting),
            client: replica::client(),
            prefixes: prefix::Table::new(),
            buffer: pool(settings.max_buffered),
            journals: pool(settings.max_resumable),
            held_changed: Notify::new(),
            unrouted: Arc::new(metrics::Metrics::new(&ModelId::default())),
            settings,
        })
    }
}

/// No lock here guards a rule that a panic could leave half kept.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
