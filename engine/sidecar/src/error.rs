//! Every way that a request can fail, and the one place that gives each its status.

use axum::http::StatusCode;
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{message}")]
    Invalid { parameter: Option<String>, message: String },
    #[error("{0}")]
    TooLong(String),
    #[error("{0}")]
    ConstraintFailed(String),
    #[error("this API needs a key: send it as `Authorization: Bearer KEY`, or as `x-api-key`")]
    Unauthorized,
    #[error("the model {asked:?} is not served here: use {}", served.join(" or "))]
    UnknownModel { asked: String, served: Vec<String> },
    #[error("there is no route {0}")]
    UnknownRoute(String),
    #[error("{0} is not allowed on this route")]
    WrongMethod(String),
    #[error("the request body is over the limit of {} bytes", .0.0)]
    BodyTooLarge(Bytes),
    #[error("the request body did not arrive within {0} s")]
    BodyTimedOut(u64),
    #[error("{0}: try again shortly")]
    Overloaded(String),
    #[error("the model is not ready: {0}")]
    NotReady(String),
    #[error("the model is short of memory, and takes no new requests for now: {0}")]
    MemoryPressure(String),
    #[error("the worker stopped before this request had finished, and there is no other yet: {0}")]
    WorkerDied(String),
    #[error("the worker died {times} times on this request, the last time with no other running: {cause}")]
    KilledWorker { times: u32, cause: String },
    #[error("the server stopped before this request had finished: send it again")]
    ShutDown,
    #[error("{0}")]
    Internal(String),
}

impl ApiError {
    pub(crate) fn invalid(parameter: &str, message: impl ToString) -> Self {
        Self::Invalid { parameter: Some(parameter.into()), message: message.to_string() }
    }

    pub(crate) fn malformed(message: impl ToString) -> Self {
        Self::Invalid { parameter: None, message: message.to_string() }
    }

    /// The status, and a name for programs and metrics.
    pub(crate) fn class(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid { .. } => (StatusCode::BAD_REQUEST, "invalid_request_error"),
            Self::TooLong(_) => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::ConstraintFailed(_) => (StatusCode::BAD_REQUEST, "constraint_failed"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "authentication_error"),
            Self::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::UnknownRoute(_) => (StatusCode::NOT_FOUND, "route_not_found"),
            Self::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large"),
            Self::BodyTimedOut(_) => (StatusCode::REQUEST_TIMEOUT, "body_timed_out"),
            Self::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Self::NotReady(_) => (StatusCode::SERVICE_UNAVAILABLE, "not_ready"),
            Self::MemoryPressure(_) => (StatusCode::SERVICE_UNAVAILABLE, "memory_pressure"),
            Self::WorkerDied(_) | Self::ShutDown => (StatusCode::SERVICE_UNAVAILABLE, "worker_died"),
            // Not a 5xx, which clients and proxies would send again, to kill the next replica.
            Self::KilledWorker { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "request_killed_worker"),
            Self::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        }
    }

    /// Whether the same request may well succeed soon.
    pub(crate) fn is_worth_retrying(&self) -> bool {
        matches!(self.class().0, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid { parameter, message } => Self::Invalid { parameter: Some(parameter), message },
            Refusal::TooLong { .. } => Self::TooLong(refusal.to_string()),
            Refusal::QueueFull => Self::Overloaded(refusal.to_string()),
        }
    }
}

/// Turns an error into a failure of the sidecar itself, which says what it was doing.
pub(crate) fn cannot<E: std::fmt::Display>(action: impl std::fmt::Display) -> impl FnOnce(E) -> Failure {
    move |error| Failure::new(Reason::EngineError, format!("cannot {action}: {error}"))
}
