//! Logs and counts each request once, however it ends. Nothing of its body, its query or its key is kept.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use plimsoll_http::{ADAPTER_NAME, Dialect, KEY_NAME, Record, USAGE};
use plimsoll_telemetry::{CLIENT_LEFT, RequestId, User, logged_path};

use crate::directory::model::{ModelId, ModelState};
use crate::metrics::Metrics;

/// Users filter these lines by it, in `RUST_LOG`.
const TARGET: &str = "plimsoll_gateway::record";

/// Of a key or an adapter. The pod that tells them may run any image.
const MAX_NAME: usize = 253;

pub(crate) struct RequestLog {
    pub id: RequestId,
    pub metrics: Arc<Metrics>,
    pub dialect: Dialect,
    /// The last that was tried.
    pub replica: Option<String>,
    /// Set once the answer has failed, or has all been passed on. Until then, an end means that the client has left.
    pub status: Option<StatusCode>,
    pub error: Option<String>,
    pub resumes: u32,
    user: User,
    /// Its prompt, cached and output tokens, as far as a replica has told them.
    usage: Option<[u64; 3]>,
    method: http::Method,
    path: String,
    model: Option<ModelId>,
    arrived: Instant,
    held: Duration,
    held_since: Option<Instant>,
    retries: u32,
}

impl RequestLog {
    pub fn new(head: &http::request::Parts, unrouted: &Arc<Metrics>) -> Self {
        Self {
            id: RequestId::of(&head.headers),
            metrics: unrouted.clone(),
            dialect: Dialect::of_agent_route(head.uri.path()).unwrap_or_default(),
            replica: None,
            status: None,
            error: None,
            resumes: 0,
            user: User::default(),
            usage: None,
            method: head.method.clone(),
            path: logged_path(&head.uri),
            model: None,
            arrived: Instant::now(),
            held: Duration::ZERO,
            held_since: None,
            retries: 0,
        }
    }

    pub fn is_for(&mut self, model: &ModelState) {
        (self.model, self.metrics) = (Some(model.id.clone()), model.metrics().clone());
    }

    pub async fn holding<T>(&mut self, hold: impl Future<Output = T>) -> T {
        self.held_since = Some(Instant::now());
        let outcome = hold.await;
        self.end_hold();
        outcome
    }

    fn end_hold(&mut self) {
        self.held += self.held_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    /// A replica did not take it.
    pub fn passed_over(&mut self, cause: &'static str) {
        self.retries += 1;
        self.metrics.retries.with_label_values(&[cause]).inc();
        let request_id = self.id.as_str();
        tracing::debug!(target: TARGET, request_id, replica = self.replica, cause, "a replica was passed over");
    }

    /// Only the first failure counts, since others may follow from it.
    pub fn fail(&mut self, status: StatusCode, kind: &str) {
        if self.error.is_none() {
            (self.status, self.error) = (Some(status), Some(kind.into()));
        }
    }

    /// A replica's answer has begun.
    pub fn begin(&mut self, headers: &HeaderMap) {
        self.metrics.first_byte.observe(self.arrived.elapsed().as_secs_f64());
        let bytes = |name| headers.get(name).map_or(&[][..], |value| value.as_bytes());
        let name = |header| String::from_utf8_lossy(bytes(header)).chars().take(MAX_NAME).collect();
        self.user = User { key: name(KEY_NAME), adapter: name(ADAPTER_NAME) };
        self.usage = Record::parse(bytes(USAGE)).map(|record| record.usage);
    }

    /// A replica that resumes a stream may not yet have counted all of its choices.
    pub fn note_usage(&mut self, so_far: [u64; 3]) {
        self.usage.get_or_insert_default().iter_mut().zip(so_far).for_each(|(most, now)| *most = now.max(*most));
    }

    /// Its stream goes on with another replica. `how` says what became of the last.
    pub fn resumed(&mut self, how: &str) {
        self.resumes += 1;
        self.metrics.resumes.with_label_values(&["ok"]).inc();
        tracing::debug!(target: TARGET, request_id = self.id.as_str(), replica = self.replica, how, "a stream was resumed");
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        self.end_hold();
        let status = self.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        self.metrics.requests.with_label_values(&[status.to_string()]).inc();
        if !self.held.is_zero() {
            self.metrics.hold.observe(self.held.as_secs_f64());
        }
        self.usage.inspect(|&usage| self.metrics.usage.count(&self.user, usage));
        let ([prompt_tokens, cached_tokens, output_tokens], User { key, adapter }) =
            ([0, 1, 2].map(|kind| self.usage.map(|usage| usage[kind])), &self.user);
        tracing::info!(
            target: TARGET,
            request_id = self.id.as_str(),
            method = self.method.as_str(),
            path = self.path,
            model = self.model.as_ref().map(tracing::field::display),
            replica = self.replica,
            status,
            error = self.error,
            key = Some(key).filter(|name| !name.is_empty()),
            adapter = Some(adapter).filter(|name| !name.is_empty()),
            prompt_tokens,
            cached_tokens,
            output_tokens,
            retries = self.retries,
            resumes = self.resumes,
            held_seconds = self.held.as_secs_f64(),
            seconds = self.arrived.elapsed().as_secs_f64(),
            "request"
        );
    }
}
