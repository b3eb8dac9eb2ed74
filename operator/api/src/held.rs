//! How a gateway tells the operator that requests wait for a model.
//!
//! Each gateway pod keeps a Lease in the operator's namespace. It thus needs no right to write a ModelDeployment, which
//! would be the right to run any image with any Secret.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::labels;

/// The requests that one gateway holds, by `NAMESPACE/NAME`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeldRequests {
    /// How many wait for each model. Only those with the model's key are counted.
    pub counts: BTreeMap<String, u32>,
    /// When a request last made the gateway ask for a Job to check a model's API keys.
    pub key_checks: BTreeMap<String, Time>,
}

impl HeldRequests {
    /// How long a Lease counts after it was written, so that a gateway that dies keeps no model awake.
    pub const LIFETIME_SECONDS: i32 = 30;
    /// How long a Job that checks keys answers, and so how often wrong keys can start one.
    pub const KEY_CHECK_SECONDS: i64 = 30;

    /// The Lease of the gateway pod `holder`.
    pub fn to_lease(&self, holder: &str, now: Timestamp) -> Lease {
        let ours = [(labels::MANAGED_BY, labels::MANAGER), (labels::DEMAND, "true")];
        let maps = [(labels::HELD, json!(self.counts)), (labels::KEY_CHECKS, json!(self.key_checks))];
        let metadata = ObjectMeta {
            name: Some(holder.into()),
            labels: Some(ours.into_iter().map(|(key, value)| (key.into(), value.into())).collect()),
            annotations: Some(maps.into_iter().map(|(key, map)| (key.into(), map.to_string())).collect()),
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
        match is_fresh {
            true => Self { counts: read(lease, labels::HELD), key_checks: read(lease, labels::KEY_CHECKS) },
            false => Self::default(),
        }
    }
}

fn read<T: DeserializeOwned + Default>(lease: &Lease, annotation: &str) -> T {
    lease.annotations().get(annotation).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_counts_until_it_runs_out() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let held = HeldRequests {
            counts: [("team/chat".into(), 3)].into(),
            key_checks: [("team/code".into(), Time(at(90)))].into(),
        };
        let lease = held.to_lease("gateway-1", at(100));
        assert_eq!(HeldRequests::of_lease(&lease, at(129)), held);
        assert_eq!(HeldRequests::of_lease(&lease, at(130)), HeldRequests::default());
    }
}
