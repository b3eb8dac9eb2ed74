//! One ready pod: how busy it is, and whether it is fit to be sent to.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use plimsoll_api::ApiKeys;
use plimsoll_protocol::{Pressure, Report, State};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::balance::prefix;
use crate::{ModelId, lock};

/// A replica that has failed a request gets no other for this long, by when its report says more.
const REST: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_millis(500);
const REPORT_WITHIN: Duration = Duration::from_secs(2);
/// The pod may run any image, so its answer is bounded like any other input.
const MAX_REPORT_BYTES: usize = 256 << 10;
/// A node that is lost closes no connection. So a replica that has given reports is given up when it has missed so many,
/// and nothing at all has come from it for so long. Both, since it may be the gateway that has not run.
const SILENT_AFTER: (u32, Duration) = (2, Duration::from_secs(4));
/// Reports are read only while the model is in use.
const FOLLOW_FOR: Duration = Duration::from_secs(60);

pub(crate) type Client = hyper_util::client::legacy::Client<HttpConnector, Full<Bytes>>;

pub(crate) fn client() -> Client {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(Duration::from_secs(2)));
    // Where reports cannot be read, only the kernel can tell a slow replica from a node that is gone.
    connector.set_keepalive(Some(Duration::from_secs(10)));
    connector.set_keepalive_interval(Some(Duration::from_secs(5)));
    connector.set_keepalive_retries(Some(3));
    #[cfg(target_os = "linux")]
    connector.set_tcp_user_timeout(Some(Duration::from_secs(25)));
    let mut client = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    // Well within the time and the number of idle connections that a sidecar keeps.
    client.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(30)).pool_max_idle_per_host(32);
    client.http1_max_buf_size(plimsoll_http::BUFFER).build(connector)
}

/// Where a replica listens, and whom it lets in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The API.
    pub api: SocketAddr,
    /// The port of `/report`.
    pub admin: SocketAddr,
    /// The API keys that it checks.
    pub keys: Option<ApiKeys>,
}

pub(crate) struct Replica {
    pub name: String,
    pub endpoint: Endpoint,
    /// The same in every gateway.
    pub seed: u64,
    condition: Mutex<Condition>,
    is_silent: watch::Sender<bool>,
}

#[derive(Default)]
struct Condition {
    open: usize,
    rests_until: Option<Instant>,
    followed_until: Option<Instant>,
    reported: Reported,
    last_heard: Option<Instant>,
    /// How many reports in a row it has missed, if it has ever given one.
    missed: Option<u32>,
}

/// A replica that gives no report is taken to be well.
#[derive(Default)]
struct Reported {
    is_refusing: bool,
    is_under_pressure: bool,
    /// The open requests that did not come from this gateway.
    others: usize,
}

/// A request that a replica has from this gateway.
pub(crate) struct Open(pub Arc<Replica>);

impl Drop for Open {
    fn drop(&mut self) {
        lock(&self.0.condition).open -= 1;
    }
}

impl Replica {
    pub fn new(model: &ModelId, name: &str, endpoint: Endpoint) -> Arc<Self> {
        let (seed, is_silent) = (prefix::hash((model, name)), watch::Sender::new(false));
        Arc::new(Self { name: name.into(), endpoint, seed, condition: Mutex::default(), is_silent })
    }

    pub fn is_usable(&self) -> bool {
        let condition = lock(&self.condition);
        let is_rested = condition.rests_until.is_none_or(|time| time <= Instant::now());
        is_rested && !condition.reported.is_refusing && !*self.is_silent.borrow()
    }

    /// Something has come from it.
    pub fn hear(&self) {
        lock(&self.condition).last_heard = Some(Instant::now());
    }

    /// Ends when it is taken to be lost.
    pub fn silence(&self) -> impl Future<Output = ()> + use<> {
        let mut is_silent = self.is_silent.subscribe();
        async move { _ = is_silent.wait_for(|is_silent| *is_silent).await }
    }

    /// How many requests it has from anyone, and whether it is short of memory.
    pub fn in_flight(&self) -> (usize, bool) {
        let condition = lock(&self.condition);
        (condition.open.saturating_add(condition.reported.others), condition.reported.is_under_pressure)
    }

    pub fn open(self: &Arc<Self>) -> Open {
        lock(&self.condition).open += 1;
        Open(self.clone())
    }

    pub fn rest(&self) {
        lock(&self.condition).rests_until = Some(Instant::now() + REST);
    }

    /// Keeps reading its report for a while.
    pub fn follow(self: &Arc<Self>, client: &Client) {
        if lock(&self.condition).followed_until.replace(Instant::now() + FOLLOW_FOR).is_none() {
            tokio::spawn(read_reports(Arc::downgrade(self), client.clone()));
        }
    }

    /// Returns whether to go on reading.
    fn learn(&self, report: Option<Report>, open_before: usize) -> bool {
        let mut condition = lock(&self.condition);
        let is_idle = condition.open == 0;
        condition.followed_until.take_if(|time| is_idle && *time < Instant::now());
        match report {
            Some(_) => (condition.missed, condition.last_heard) = (Some(0), Some(Instant::now())),
            None => condition.missed = condition.missed.map(|missed| missed.saturating_add(1)),
        }
        let (misses, time) = SILENT_AFTER;
        let is_silent = condition.followed_until.is_some()
            && condition.missed >= Some(misses)
            && condition.last_heard.is_some_and(|heard| heard.elapsed() >= time);
        self.is_silent.send_if_modified(|was| std::mem::replace(was, is_silent) != is_silent);
        let report = report.filter(|_| condition.followed_until.is_some());
        let ours = condition.open.max(open_before);
        condition.reported = report.map_or_else(Reported::default, |report| Reported {
            is_refusing: report.state != State::Serving || report.pressure == Pressure::Critical,
            is_under_pressure: report.pressure != Pressure::Normal,
            others: report.requests.running.saturating_add(report.requests.waiting).saturating_sub(ours),
        });
        condition.followed_until.is_some()
    }
}

async fn read_reports(replica: Weak<Replica>, client: Client) {
    while let Some(replica) = replica.upgrade() {
        let open_before = lock(&replica.condition).open;
        let report = timeout(REPORT_WITHIN, fetch_report(&client, replica.endpoint.admin)).await;
        if !replica.learn(report.ok().flatten(), open_before) {
            return;
        }
        drop(replica);
        sleep(REPORT_EVERY).await;
    }
}

async fn fetch_report(client: &Client, admin: SocketAddr) -> Option<Report> {
    let response = client.get(format!("http://{admin}/report").parse().ok()?).await.ok()?;
    let body = Limited::new(response.status().is_success().then_some(response)?, MAX_REPORT_BYTES);
    serde_json::from_slice(&body.collect().await.ok()?.to_bytes()).ok()
}
