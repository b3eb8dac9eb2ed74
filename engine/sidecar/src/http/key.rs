//! The API key, if there is one.

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use plimsoll_protocol::{Failure, Reason};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::api::refuse;
use crate::error::ApiError;

/// Only a digest is kept. Digests are of one length, so comparing them does not tell the key's.
#[derive(Clone, Copy)]
pub(super) struct ApiKey([u8; 32]);

impl ApiKey {
    /// A Secret that was made from a file ends in a newline. An empty key is refused, since it would mean an open API.
    pub(super) fn new(key: &str) -> Result<Self, Failure> {
        let key = key.trim_ascii();
        if key.is_empty() || key.contains(char::is_control) {
            let problem = "the API key (--api-key, or PLIMSOLL_API_KEY) must be one line of text, and not empty";
            return Err(Failure::new(Reason::EngineError, problem));
        }
        Ok(Self(Sha256::digest(key).into()))
    }

    fn accepts(&self, authorization: &[u8]) -> bool {
        authorization.split_at_checked("Bearer ".len()).is_some_and(|(scheme, key)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && Sha256::digest(key.trim_ascii()).ct_eq(&self.0).into()
        })
    }
}

pub(super) async fn require(State(key): State<ApiKey>, request: Request, next: Next) -> Response {
    let given = request.headers().get(AUTHORIZATION);
    if request.uri().path() == "/health" || given.is_some_and(|given| key.accepts(given.as_bytes())) {
        return next.run(request).await;
    }
    let (head, body) = request.into_parts();
    ([(WWW_AUTHENTICATE, "Bearer")], refuse(&head.uri, body, ApiError::Unauthorized).await).into_response()
}
