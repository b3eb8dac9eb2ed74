//! How a gateway tells the operator that requests wait for a model.
//!
//! Each gateway pod keeps a Lease in the operator's namespace. It thus needs no right to write a ModelDeployment, which
//! would be the right to run any image with any Secret.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use crate::labels;

/// The requests that one gateway holds, by `NAMESPACE/NAME`. Only those with the model's key are counted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeldRequests(pub BTreeMap<String, u32>);

impl HeldRequests {
    /// How long a Lease counts after it was written, so that a gateway that dies keeps no model awake.
    pub const LIFETIME_SECONDS: i32 = 30;

    /// The Lease of the gateway pod `holder`.
    pub fn to_lease(&self, holder: &str, now: Timestamp) -> Lease {
        let ours = [(labels::MANAGED_BY, labels::MANAGER), (labels::DEMAND, "true")];
        let metadata = ObjectMeta {
            name: Some(holder.into()),
            labels: Some(ours.into_iter().map(|(key, value)| (key.into(), value.into())).collect()),
            annotations: Some([(labels::HELD.into(), serde_json::json!(self.0).to_string())].into()),
            ..ObjectMeta::default()
        };
        let spec = LeaseSpec {
            holder_identity: Some(holder.into()),
            renew_time: Some(MicroTime(now)),
            lease_duration_seconds: Some(Self::LIFETIME_SECONDS),
            ..LeaseSpec::default()
        };
        Lease { metadata, spec: Some(spec) }
    }

    /// What `lease` says, or nothing if it has run out or cannot be read.
    pub fn of_lease(lease: &Lease, now: Timestamp) -> Self {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        let is_fresh = renewed.is_some_and(|at| now.duration_since(at.0).as_secs() < Self::LIFETIME_SECONDS.into());
        let held = lease.annotations().get(labels::HELD).filter(|_| is_fresh);
        Self(held.and_then(|held| serde_json::from_str(held).ok()).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_counts_until_it_runs_out() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let held = HeldRequests([("team/chat".into(), 3)].into());
        let lease = held.to_lease("gateway-1", at(100));
        assert_eq!(HeldRequests::of_lease(&lease, at(129)), held);
        assert_eq!(HeldRequests::of_lease(&lease, at(130)), HeldRequests::default());
    }
}
