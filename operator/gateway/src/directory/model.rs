//! What the gateway knows of one model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;
use plimsoll_api::ApiKeys;
use tokio::sync::watch;

use crate::directory::replica::Replica;
use crate::error::Error;
use crate::hold::HoldQueue;
use crate::hold::key::{KeyChecker, KeyState};
use crate::metrics::Metrics;

/// Which ModelDeployment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelId {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl ModelId {
    /// The resource `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

/// What the resource says of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// The names that its replicas answer to.
    pub served_names: Vec<String>,
    /// Whether the operator has yet to apply it, so that those are only the names that its spec asks for.
    pub is_pending: bool,
    /// Its share of a name that others serve too.
    pub traffic_weight: Option<u32>,
    /// When it was created, in seconds since 1970.
    pub created: i64,
    /// The most tokens in a request, once that is known.
    pub max_context: Option<i64>,
    /// Whether it is meant to have no replicas just now.
    pub is_asleep: bool,
    /// Whether it waits for somebody to change something.
    pub is_stalled: bool,
    /// How it stands, in words, for a client that has waited in vain.
    pub state: String,
    /// Its API keys, if it has any.
    pub key: Option<KeyState>,
}

/// The resource and its pods come from two watches, so either may be known first.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub listing: Option<Arc<Listing>>,
    pub replicas: Vec<Arc<Replica>>,
    /// By their pods' names.
    pub checkers: BTreeMap<String, KeyChecker>,
}

#[derive(Default)]
pub(crate) struct ModelState {
    pub id: ModelId,
    pub view: watch::Sender<View>,
    /// Requests that wait for a replica.
    pub held: HoldQueue,
    /// Those whose key has yet to be checked wait apart, so that wrong keys cannot crowd out the right one.
    pub unchecked: HoldQueue,
    /// When a request last found no checker.
    pub checker_asked: Mutex<Option<Timestamp>>,
    /// Made by its first request, so that idle models cost no series.
    pub metrics: OnceLock<Arc<Metrics>>,
}

impl ModelState {
    /// Fails if the resource has been deleted.
    pub fn listing(&self) -> Result<Arc<Listing>, Error> {
        self.view.borrow().listing.clone().ok_or_else(|| Error::unknown_model(&self.id.namespace, &self.id.name))
    }

    /// The replicas that may be sent a request now. One from before the spec had its keys never is.
    pub fn usable_replicas(&self) -> Vec<Arc<Replica>> {
        let view = self.view.borrow();
        let Some(listing) = &view.listing else { return Vec::new() };
        let wanted = listing.key.as_ref().map(|state| &state.keys);
        let has_keys = |replica: &Replica| ApiKeys::are_enforced(wanted, replica.endpoint.keys.as_ref());
        view.replicas.iter().filter(|replica| has_keys(replica) && replica.is_usable()).cloned().collect()
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        self.metrics.get_or_init(|| Arc::new(Metrics::new(&self.id)))
    }
}
