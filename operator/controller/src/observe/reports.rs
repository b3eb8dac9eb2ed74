//! Fetches the sidecars' `/report`: for a pass, and between passes to learn when one is due.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::reflector::{ObjectRef, Store};
use plimsoll_protocol::Report;

use super::pod_state::is_live;
use crate::children::{ADMIN_PORT, SIDECAR};
use crate::resource::model::ModelResource;
use crate::runtime::cache::model_of;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The pod may run any image, so its answer is bounded like any other input.
const MAX_BYTES: usize = 1 << 20;
/// How long a report stands in for those that are missed, so that a busy sidecar does not make the status flap.
const STANDS_FOR: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(1500);
const POLLS_AT_ONCE: usize = 64;

#[derive(Clone)]
pub(crate) struct Reports {
    client: reqwest::Client,
    /// By the pod's uid.
    latest: Arc<Mutex<HashMap<String, Dated>>>,
}

struct Dated {
    fetched: Instant,
    report: Arc<Report>,
}

/// A sidecar has started, but gives no report.
#[derive(Debug)]
pub(crate) struct Unreachable;

impl Reports {
    pub fn new() -> Result<Self, reqwest::Error> {
        let direct = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        // An idle connection to each of a thousand pods would cost more than making one when it is needed.
        let client = direct.tls_certs_only([]).pool_max_idle_per_host(0).timeout(TIMEOUT).build()?;
        Ok(Self { client, latest: Arc::default() })
    }

    /// Nothing, unless the pod is live and its sidecar has started.
    pub async fn fetch(&self, pod: &Pod) -> Option<Result<Arc<Report>, Unreachable>> {
        let (address, uid, fetched) = (address(pod)?, pod.uid()?, Instant::now());
        let report = self.get(address).await.inspect_err(|error| tracing::debug!(%address, %error, "no report")).ok();
        let mut latest = self.latest();
        // Of two fetches at once, the one that began later has the last word.
        if let Some(report) = report.filter(|_| latest.get(&uid).is_none_or(|last| last.fetched <= fetched)) {
            latest.insert(uid.clone(), Dated { fetched, report: Arc::new(report) });
        }
        latest.get(&uid).filter(|last| last.fetched.elapsed() < STANDS_FOR).map(|last| Ok(last.report.clone())).or_else(
            || {
                latest.remove(&uid);
                Some(Err(Unreachable))
            },
        )
    }

    /// Polls every sidecar for as long as the stream is, and names the resources whose reports have news.
    pub fn changes(&self, pods: Store<Pod>) -> impl Stream<Item = ObjectRef<ModelResource>> + use<> {
        let (keeper, poller) = (self.clone(), self.clone());
        let rounds = stream::repeat(()).then(|()| tokio::time::sleep(POLL_PAUSE)).flat_map(move |()| {
            let running = pods.state_filter(|pod| address(pod).is_some());
            let uids: HashSet<_> = running.iter().filter_map(|pod| pod.metadata.uid.as_ref()).collect();
            keeper.latest().retain(|uid, _| uids.contains(uid));
            stream::iter(running)
        });
        // Across rounds, so that none waits for a silent pod of the last.
        rounds.map(move |pod| poller.clone().poll(pod)).buffer_unordered(POLLS_AT_ONCE).filter_map(std::future::ready)
    }

    async fn poll(self, pod: Arc<Pod>) -> Option<ObjectRef<ModelResource>> {
        let before = self.latest().get(&pod.uid()?).map(|last| gist(&last.report));
        let after = self.fetch(&pod).await?.ok().map(|report| gist(&report));
        model_of(&*pod).filter(|_| before != after)
    }

    fn latest(&self) -> MutexGuard<'_, HashMap<String, Dated>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn get(&self, address: SocketAddr) -> Result<Report, Box<dyn std::error::Error>> {
        let mut response = self.client.get(format!("http://{address}/report")).send().await?.error_for_status()?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if body.len() + chunk.len() > MAX_BYTES {
                return Err(format!("it is longer than {MAX_BYTES} bytes").into());
            }
            body.extend(chunk);
        }
        Ok(serde_json::from_slice(&body)?)
    }
}

fn address(pod: &Pod) -> Option<SocketAddr> {
    let status = pod.status.as_ref().filter(|_| is_live(pod))?;
    status.init_container_statuses.iter().flatten().find(|it| it.name == SIDECAR && it.started == Some(true))?;
    Some(SocketAddr::new(status.pod_ip.as_ref()?.parse::<IpAddr>().ok()?, ADMIN_PORT))
}

/// The report without the figures that move with every request.
fn gist(report: &Report) -> Report {
    let Report { kv, requests, demand, .. } = Report::default();
    Report { kv, requests, demand, held_requests: report.held_requests.min(1), ..report.clone() }
}
