//! Lets in only requests that have an API key, and tells the handlers which.

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use plimsoll_http::presented_keys;

use super::api::refuse;
use crate::error::ApiError;
use crate::keys::{KeyName, Keys};
use crate::replica::request_log::Entry;

/// Every request that reaches a handler of `routes` has a [`KeyName`] among its extensions.
pub(super) fn guard<S: Clone + Send + Sync + 'static>(routes: Router<S>, keys: Option<Keys>) -> Router<S> {
    routes.layer(from_fn_with_state(keys, require))
}

async fn require(State(keys): State<Option<Keys>>, mut request: Request, next: Next) -> Response {
    let name = match keys.filter(|_| request.uri().path() != "/health") {
        Some(keys) => presented_keys(request.headers()).find_map(|key| keys.name_of(key)),
        None => Some(KeyName::default()),
    };
    let Some(name) = name else {
        let (head, body) = request.into_parts();
        return refuse(&head.uri, body, ApiError::Unauthorized).await;
    };
    Entry::current().inspect(|entry| _ = entry.key.set(name.clone()));
    request.extensions_mut().insert(name);
    next.run(request).await
}
