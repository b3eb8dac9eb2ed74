//! Keeps a client's stream open while it waits for an event, and ends it with one if its request is refused.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::response::Response;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, stream};
use http::HeaderMap;
use plimsoll_http::{Dialect, Event};
use serde_json::json;
use tokio::time::timeout;

use crate::proxy::events::{MAX_KEPT, is_stream};

/// As often as a replica sends its own.
const EVERY: Duration = Duration::from_secs(5);
const COMMENT: &str = ":\n\n";

/// `parts`, with a comment in each long pause.
pub(super) fn with_comments<T: From<&'static str>>(parts: impl Stream<Item = T>) -> impl Stream<Item = T> {
    stream::unfold(Box::pin(parts), |mut parts| async move {
        Some((timeout(EVERY, parts.next()).await.unwrap_or_else(|_| Some(COMMENT.into()))?, parts))
    })
}

/// Sends `headers` now, then comments until `answer` has come, and then that answer's events.
pub(crate) fn until(answer: BoxFuture<'static, (Response, Dialect)>, headers: HeaderMap) -> Response {
    let later = with_comments(stream::once(answer).then(|(response, dialect)| as_events(response, dialect)));
    let parts = stream::iter([Body::from(COMMENT)]).chain(later);
    let mut response = Response::new(Body::from_stream(parts.flat_map(Body::into_data_stream)));
    *response.headers_mut() = headers;
    response
}

async fn as_events(response: Response, dialect: Dialect) -> Body {
    if is_stream(response.headers()) {
        return response.into_body();
    }
    let refusal = to_bytes(response.into_body(), MAX_KEPT).await;
    Body::from_stream(stream::iter([refusal.map(|body| last_events(&body, dialect, 0))]))
}

/// It is too late for the status of `refusal`, so it becomes an error event after those `sent`, as in a replica's stream.
pub(super) fn last_events(refusal: &[u8], dialect: Dialect, sent: usize) -> Bytes {
    let json = serde_json::from_slice(refusal).unwrap_or_else(|_| json!({"error": String::from_utf8_lossy(refusal)}));
    String::from_iter([dialect.error_event(json, sent)].into_iter().chain(dialect.end_of_stream()).map(written)).into()
}

fn written(Event { name, data }: Event) -> String {
    format!("{}data: {data}\n\n", name.map(|name| format!("event: {name}\n")).unwrap_or_default())
}
