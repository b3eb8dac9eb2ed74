//! Gives each request an id, and one line in the log when it ends. The line has no text of the client's but the path.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use plimsoll_telemetry::{CLIENT_LEFT, RequestId, logged_path};

use crate::keys::KeyName;
use crate::text::Usage;

/// Users filter these lines by it, in `RUST_LOG`.
const TARGET: &str = "plimsoll_sidecar::http::log";

tokio::task_local! {
    static CURRENT: Arc<Entry>;
}

/// The line is written when the last holder lets go, which for a stream is long after its handler has returned.
pub(crate) struct Entry {
    pub arrived: Instant,
    pub key: OnceLock<KeyName>,
    pub adapter: OnceLock<String>,
    /// How long it took, in time and in the worker's steps.
    pub first_token: OnceLock<(Duration, u64)>,
    /// How it ended, if it reached the worker.
    pub outcome: OnceLock<(&'static str, Usage)>,
    status: OnceLock<u16>,
    id: RequestId,
    method: Method,
    path: String,
}

impl Entry {
    /// That of the request whose handler is running.
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }
}

/// The middleware that makes the entry.
pub(crate) async fn log(request: Request, next: Next) -> Response {
    let entry = Arc::new(Entry {
        arrived: Instant::now(),
        key: OnceLock::new(),
        adapter: OnceLock::new(),
        first_token: OnceLock::new(),
        outcome: OnceLock::new(),
        status: OnceLock::new(),
        id: RequestId::of(request.headers()),
        method: request.method().clone(),
        path: logged_path(request.uri()),
    });
    let mut response = CURRENT.scope(Arc::clone(&entry), next.run(request)).await;
    _ = entry.status.set(response.status().as_u16());
    entry.id.mark(response.headers_mut());
    response
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Load balancers ask every second.
        if self.path.starts_with("/health") {
            return;
        }
        let (outcome, usage) = self.outcome.get().copied().unzip();
        tracing::info!(
            target: TARGET,
            request_id = self.id.as_str(),
            method = self.method.as_str(),
            path = self.path,
            key = self.key.get().map(KeyName::as_str).filter(|name| !name.is_empty()),
            adapter = self.adapter.get().filter(|name| !name.is_empty()),
            status = self.status.get().unwrap_or(&CLIENT_LEFT),
            outcome,
            prompt_tokens = usage.map(|usage| usage.prompt.0),
            cached_tokens = usage.map(|usage| usage.cached.0),
            output_tokens = usage.map(|usage| usage.output.0),
            first_token_seconds = self.first_token.get().map(|(time, _)| time.as_secs_f64()),
            first_token_steps = self.first_token.get().map(|(_, steps)| steps),
            seconds = self.arrived.elapsed().as_secs_f64(),
            "request"
        );
    }
}
