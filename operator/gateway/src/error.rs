//! Every way that the gateway itself refuses a request, and the one place that gives each its status.

use http::StatusCode;
use plimsoll_http::{Dialect, ErrorBody, ErrorClass};
use plimsoll_plan::Bytes;

use crate::ModelId;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "there is no route {0}: the gateway serves [/NAMESPACE]/v1/completions, /v1/chat/completions, /v1/responses, \
         /v1/messages, /v1/embeddings, /v1/rerank and /v1/models, and a model's other routes are under /NAMESPACE/NAME"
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
    #[error("the stream's replica broke off ({0}), and it cannot be resumed: {1}")]
    StreamBroken(String, &'static str),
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
    pub fn class(&self) -> ErrorClass {
        match self {
            Self::Invalid(_) => ErrorClass::INVALID,
            Self::WrongKey(_) => ErrorClass::new(StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::UnknownRoute(_) => ErrorClass::UNKNOWN_ROUTE,
            Self::UnknownModel { .. } => ErrorClass::UNKNOWN_MODEL,
            Self::WrongMethod(_) => ErrorClass::WRONG_METHOD,
            Self::BodyTimedOut(_) => ErrorClass::BODY_TIMED_OUT,
            Self::BodyTooLarge(_) => ErrorClass::BODY_TOO_LARGE,
            Self::Overloaded(_) => ErrorClass::OVERLOADED,
            Self::BrokenOff(..) | Self::StreamBroken(..) => ErrorClass::new(StatusCode::BAD_GATEWAY, "replica_failed"),
            Self::KeyUnchecked(..) => ErrorClass::new(StatusCode::SERVICE_UNAVAILABLE, "key_unchecked"),
            Self::NotReady(_) => ErrorClass::NOT_READY,
        }
    }

    pub fn body(&self, dialect: Dialect) -> ErrorBody<'_> {
        ErrorBody { dialect, class: self.class(), message: self.to_string(), parameter: None }
    }
}
