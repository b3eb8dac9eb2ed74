//! A claim that cannot be used from every node, which limits replicas and rollouts.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, ResourceExt};

use crate::resource::validate::{Source, Valid};
use crate::runtime::context::Context;

/// A claim's modes cannot be edited, so they change only if it is deleted and made again.
const KNOWN_FOR: Duration = Duration::from_secs(300);

/// What was last read of a resource's claim.
#[derive(Clone)]
pub(crate) struct KnownClaim {
    name: String,
    read: Instant,
    exclusive: Option<ExclusiveClaim>,
}

/// A claim that is ReadWriteOnce or ReadWriteOncePod, and nothing wider.
#[derive(Clone)]
pub(crate) struct ExclusiveClaim {
    pub name: String,
    pub mode: String,
}

impl ExclusiveClaim {
    /// The claim of the model or of its cache, if it is such a one.
    pub(crate) async fn of(context: &Context, valid: &Valid<'_>) -> Option<Self> {
        let name = match &valid.source {
            Source::Claim { name, .. } => name,
            Source::Remote(_) => valid.spec.model.cache_claim.as_ref()?,
        };
        let known = context.memos.with(valid.model, |memo| memo.claim.clone());
        if let Some(known) = known.filter(|known| known.name == *name && known.read.elapsed() < KNOWN_FOR) {
            return known.exclusive;
        }
        let claims = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), valid.model.namespace());
        let claim = claims.get_opt(name).await.inspect_err(|error| tracing::warn!(%error, "cannot read the claim"));
        let exclusive = Self::new(&claim.ok()??);
        let known = KnownClaim { name: name.clone(), read: Instant::now(), exclusive: exclusive.clone() };
        context.memos.with(valid.model, |memo| memo.claim = Some(known));
        exclusive
    }

    pub(crate) fn new(claim: &PersistentVolumeClaim) -> Option<Self> {
        let modes = claim.spec.as_ref()?.access_modes.as_ref()?;
        let mode = modes.first().filter(|_| !modes.iter().any(|mode| mode.ends_with("Many")))?;
        Some(Self { name: claim.name_any(), mode: mode.clone() })
    }
}
