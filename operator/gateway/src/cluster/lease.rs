//! Keeps this pod's Lease, through which the operator learns what is held. Nothing is written at rest.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use plimsoll_api::HeldRequests;
use tokio::time::{Instant, sleep, timeout};

use crate::Gateway;

const RENEW_EVERY: Duration = Duration::from_secs(HeldRequests::LIFETIME_SECONDS as u64 / 3);
/// Between two writes, however fast requests come and go.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub(super) struct OwnPod {
    /// This pod's name, which its Lease takes
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pod_name: String,
    /// This pod's namespace, which must be the operator's
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAMESPACE")]
    pod_namespace: String,
    /// This pod's uid, so that its Lease is deleted with it
    #[arg(long, env = "POD_UID", value_name = "UID")]
    pod_uid: Option<String>,
}

pub(super) async fn publish(gateway: &Gateway, client: &Client, pod: &OwnPod) {
    let leases = Api::<Lease>::namespaced(client.clone(), &pod.pod_namespace);
    // After a write that failed, what is stored is not known.
    let (mut stored, mut renewed) = (Some(HeldRequests::default()), Instant::now());
    loop {
        let held = gateway.held_requests();
        let is_due = held != HeldRequests::default() && renewed.elapsed() >= RENEW_EVERY;
        if stored.as_ref() == Some(&held) && !is_due {
            _ = timeout(RENEW_EVERY / 2, gateway.held_changed.notified()).await;
            continue;
        }
        renewed = Instant::now();
        let written = write(&leases, pod, &held).await;
        stored = written
            .inspect_err(|error| tracing::warn!(%error, "cannot write the Lease that wakes models"))
            .ok()
            .map(|()| held);
        sleep(if stored.is_some() { PAUSE } else { 4 * PAUSE }).await;
    }
}

async fn write(leases: &Api<Lease>, pod: &OwnPod, held: &HeldRequests) -> Result<(), Box<dyn std::error::Error>> {
    let mut lease = held.to_lease(&pod.pod_name, Timestamp::now());
    lease.metadata.owner_references = pod.pod_uid.clone().map(|uid| {
        let (api_version, kind, name) = ("v1".into(), "Pod".into(), pod.pod_name.clone());
        vec![OwnerReference { api_version, kind, name, uid, ..OwnerReference::default() }]
    });
    let params = PatchParams::apply("plimsoll-gateway").force();
    timeout(RENEW_EVERY, leases.patch(&pod.pod_name, &params, &Patch::Apply(lease))).await??;
    Ok(())
}
