//! What the gateway knows of one model.

use std::fmt;
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;

use crate::error::Error;
use crate::hold::Room;
use crate::key::{KeyState, Keyring};
use crate::metrics::Metrics;
use crate::replica::Replica;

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
    /// When it was created, in seconds since 1970.
    pub created: i64,
    /// The most tokens in a request, once that is known.
    pub max_context: Option<i64>,
    /// Whether it is meant to have no replicas just now.
    pub is_asleep: bool,
    /// How it stands, in words, for a client that has waited in vain.
    pub state: String,
    /// What is known of its API key, if it has one.
    pub key: Option<KeyState>,
}

/// The resource and its pods come from two watches, so either may be known first.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub listing: Option<Arc<Listing>>,
    pub replicas: Vec<Arc<Replica>>,
}

#[derive(Default)]
pub(crate) struct Model {
    pub id: ModelId,
    pub view: watch::Sender<View>,
    /// Requests that wait for a replica.
    pub held: Room,
    /// Those whose key has yet to be checked wait apart, so that wrong keys cannot crowd out the right one.
    pub unchecked: Room,
    pub keyring: Keyring,
    /// Made by its first request, so that idle models cost no series.
    pub metrics: OnceLock<Arc<Metrics>>,
}

impl Model {
    /// Fails if the resource has been deleted.
    pub fn listing(&self) -> Result<Arc<Listing>, Error> {
        self.view.borrow().listing.clone().ok_or_else(|| Error::unknown_model(&self.id.namespace, &self.id.name))
    }

    /// The replicas that may be sent a request now.
    pub fn usable_replicas(&self) -> Vec<Arc<Replica>> {
        self.view.borrow().replicas.iter().filter(|replica| replica.is_usable()).cloned().collect()
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        self.metrics.get_or_init(|| Arc::new(Metrics::new(&self.id)))
    }
}
