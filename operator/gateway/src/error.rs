//! Every way that the gateway itself refuses a request, and the one place that gives each its status.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use plimsoll_plan::Bytes;
use serde_json::json;

use crate::ModelId;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "there is no route {0}: the gateway serves [/NAMESPACE]/v1/completions, /v1/chat/completions and /v1/models, \
         and a model's other routes are under /NAMESPACE/NAME"
    )]
    UnknownRoute(String),
    #[error("this route takes only {0}")]
    WrongMethod(http::Method),
    #[error("there is no model {name:?} in the namespace {namespace:?}: /{namespace}/v1/models lists those there are")]
    UnknownModel { namespace: String, name: String },
    #[error("{0} needs its API key, as `Authorization: Bearer KEY` or as `x-api-key`")]
    WrongKey(ModelId),
    #[error("{0} has no replica, and its API key cannot be checked: {1}")]
    KeyUnchecked(ModelId, &'static str),
    #[error("the request body is over the gateway's limit of {} bytes", .0.0)]
    BodyTooLarge(Bytes),
    #[error("the request body did not arrive within {0} s")]
    BodyTimedOut(u64),
    #[error("{0}: try again shortly")]
    Overloaded(String),
    #[error("{0}")]
    NotReady(String),
    #[error("{0} replicas in a row broke off before they answered; the last: {1}")]
    BrokenOff(u32, String),
}

/// TGI's clients read errors of their own shape. SGLang's read OpenAI's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Dialect {
    #[default]
    OpenAi,
    Tgi,
}

/// The text is the client's, so only so much of it is repeated.
fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(256)].into()
}

impl Error {
    pub fn unknown_model(namespace: &str, name: &str) -> Self {
        Self::UnknownModel { namespace: clipped(namespace), name: clipped(name) }
    }

    pub fn unknown_route(path: &str) -> Self {
        Self::UnknownRoute(clipped(path))
    }

    /// The status, and a name for programs and logs.
    pub fn class(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request_error"),
            Self::WrongKey(_) => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::UnknownRoute(_) => (StatusCode::NOT_FOUND, "route_not_found"),
            Self::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTimedOut(_) => (StatusCode::REQUEST_TIMEOUT, "body_timed_out"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Self::BrokenOff(..) => (StatusCode::BAD_GATEWAY, "replica_failed"),
            Self::KeyUnchecked(..) => (StatusCode::SERVICE_UNAVAILABLE, "key_unchecked"),
            Self::NotReady(_) => (StatusCode::SERVICE_UNAVAILABLE, "not_ready"),
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let ((status, name), message) = (self.class(), self.to_string());
        let body = match dialect {
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": name, "param": null, "code": status.as_u16()}})
            }
            Dialect::Tgi => json!({"error": message, "error_type": name}),
        };
        let mut response = (status, Json(body)).into_response();
        response.headers_mut().extend(match status.as_u16() {
            401 => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            429 | 503 => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        });
        response
    }
}
