//! Every way that a request can fail, and the one place that gives each its status.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use plimsoll_http::{Dialect, ErrorBody, ErrorClass};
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
    #[error("{0}")]
    SchemaMismatch(String),
    #[error("this API needs a key: send it as `Authorization: Bearer KEY`, or as `x-api-key`")]
    Unauthorized,
    #[error("the model {asked:?} is not served here: use {}", served.join(" or "))]
    UnknownModel { asked: String, served: Vec<String> },
    #[error("the adapter {0:?} cannot be served: {1}")]
    AdapterFailed(String, String),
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
    #[error("the stream's replica has gone, and another cannot go on with it: {0}")]
    CannotResume(&'static str),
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

    /// For a kind of tool, content or the like that other servers have.
    pub(crate) fn unsupported(parameter: &str, what: &str, kind: &str, remedy: &str) -> Self {
        let kind = &kind[..kind.floor_char_boundary(64)];
        Self::invalid(parameter, format!("{what} of type {kind:?} is not supported: {remedy}"))
    }

    /// The same error, as one about the item `index` of the list `parameter`.
    pub(crate) fn within(self, parameter: &str, index: usize) -> Self {
        match self {
            Self::Invalid { message, .. } => Self::invalid(parameter, format!("{parameter}[{index}]: {message}")),
            other => other,
        }
    }

    /// The status, and a name for programs and metrics.
    pub(crate) fn class(&self) -> ErrorClass {
        match self {
            Self::Invalid { .. } => ErrorClass::INVALID,
            Self::TooLong(_) => ErrorClass::new(StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::ConstraintFailed(_) => ErrorClass::new(StatusCode::BAD_REQUEST, "constraint_failed"),
            Self::SchemaMismatch(_) => ErrorClass::SCHEMA_MISMATCH,
            Self::Unauthorized => ErrorClass::new(StatusCode::UNAUTHORIZED, "authentication_error"),
            Self::UnknownModel { .. } => ErrorClass::UNKNOWN_MODEL,
            Self::AdapterFailed(..) => ErrorClass::new(StatusCode::FAILED_DEPENDENCY, "adapter_failed"),
            Self::UnknownRoute(_) => ErrorClass::UNKNOWN_ROUTE,
            Self::WrongMethod(_) => ErrorClass::WRONG_METHOD,
            Self::BodyTooLarge(_) => ErrorClass::BODY_TOO_LARGE,
            Self::BodyTimedOut(_) => ErrorClass::BODY_TIMED_OUT,
            Self::Overloaded(_) => ErrorClass::OVERLOADED,
            Self::NotReady(_) => ErrorClass::NOT_READY,
            Self::MemoryPressure(_) => ErrorClass::MEMORY_PRESSURE,
            Self::WorkerDied(_) | Self::ShutDown => ErrorClass::WORKER_DIED,
            Self::KilledWorker { .. } => ErrorClass::KILLED_WORKER,
            Self::CannotResume(_) => ErrorClass::CANNOT_RESUME,
            Self::Internal(_) => ErrorClass::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
        }
    }

    /// As a client of `dialect` is told it. TGI has statuses and names of its own for some.
    pub(crate) fn body(&self, dialect: Dialect) -> ErrorBody<'_> {
        let class = self.class();
        let class = match (dialect, class.status) {
            (Dialect::Tgi, StatusCode::BAD_REQUEST) => ErrorClass::new(StatusCode::UNPROCESSABLE_ENTITY, "validation"),
            (Dialect::Tgi, StatusCode::PAYLOAD_TOO_LARGE) => ErrorClass::new(class.status, "validation"),
            (Dialect::Tgi, StatusCode::INTERNAL_SERVER_ERROR) => {
                ErrorClass::new(StatusCode::FAILED_DEPENDENCY, "generation")
            }
            _ => class,
        };
        let parameter = match self {
            Self::Invalid { parameter, .. } => parameter.as_deref(),
            Self::UnknownModel { .. } | Self::AdapterFailed(..) => Some("model"),
            _ => None,
        };
        ErrorBody { dialect, class, message: self.to_string(), parameter }
    }

    pub(crate) fn response(&self, dialect: Dialect) -> Response {
        self.body(dialect).into_response()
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
