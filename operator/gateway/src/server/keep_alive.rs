//! Keeps a client's stream open while its request waits for a first event, from whichever replica gives one.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::response::Response;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use http::HeaderMap;
use plimsoll_http::{Dialect, Event};
use serde_json::json;
use tokio::time::timeout;

use crate::proxy::events::{MAX_KEPT, is_stream};

/// As often as a replica sends its own.
const EVERY: Duration = Duration::from_secs(5);
const COMMENT: &str = ":\n\n";

/// Sends `headers` now, then comments until `answer` has come, and then that answer's events.
pub(crate) fn until(answer: BoxFuture<'static, (Response, Dialect)>, headers: HeaderMap) -> Response {
    let later = stream::unfold(Some(answer), async |answer| {
        let mut answer = answer?;
        Some(match timeout(EVERY, &mut answer).await {
            Ok((response, dialect)) => (as_events(response, dialect).await, None),
            Err(_) => (Body::from(COMMENT), Some(answer)),
        })
    });
    let parts = stream::iter([Body::from(COMMENT)]).chain(later);
    let mut response = Response::new(Body::from_stream(parts.flat_map(Body::into_data_stream)));
    *response.headers_mut() = headers;
    response
}

/// It is too late for a refusal's status, so it becomes an error event, as in a replica's own stream.
async fn as_events(response: Response, dialect: Dialect) -> Body {
    if is_stream(response.headers()) {
        return response.into_body();
    }
    let event = to_bytes(response.into_body(), MAX_KEPT).await.map(|body| {
        let json = serde_json::from_slice(&body).unwrap_or_else(|_| json!({"error": String::from_utf8_lossy(&body)}));
        [dialect.error_event(json, 0)].into_iter().chain(dialect.end_of_stream()).map(written).collect::<String>()
    });
    Body::from_stream(stream::iter([event]))
}

fn written(Event { name, data }: Event) -> String {
    format!("{}data: {data}\n\n", name.map(|name| format!("event: {name}\n")).unwrap_or_default())
}
