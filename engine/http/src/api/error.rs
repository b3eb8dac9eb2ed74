//! The shape of an error in each dialect.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use serde_json::{Value, json};

use super::Dialect;

/// What kind of error it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorClass {
    /// Its status.
    pub status: StatusCode,
    /// Its name for programs, logs and metrics.
    pub name: &'static str,
}

impl ErrorClass {
    /// The request is wrong.
    pub const INVALID: Self = Self::new(StatusCode::BAD_REQUEST, "invalid_request_error");
    /// No model has that name.
    pub const UNKNOWN_MODEL: Self = Self::new(StatusCode::NOT_FOUND, "model_not_found");
    /// No route has that path.
    pub const UNKNOWN_ROUTE: Self = Self::new(StatusCode::NOT_FOUND, "route_not_found");
    /// The route takes another method.
    pub const WRONG_METHOD: Self = Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed");
    /// The body came too slowly.
    pub const BODY_TIMED_OUT: Self = Self::new(StatusCode::REQUEST_TIMEOUT, "body_timed_out");
    /// The body is over the limit.
    pub const BODY_TOO_LARGE: Self = Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large");
    /// The request crashes workers. Not a 5xx, which clients and proxies would send again, to kill the next replica.
    pub const KILLED_WORKER: Self = Self::new(StatusCode::UNPROCESSABLE_ENTITY, "request_killed_worker");
    /// The finished output does not match its JSON schema.
    pub const SCHEMA_MISMATCH: Self = Self::new(StatusCode::UNPROCESSABLE_ENTITY, "schema_mismatch");
    /// The replica has other weights than those that began a stream, or makes another prompt of its request.
    pub const CANNOT_RESUME: Self = Self::new(StatusCode::CONFLICT, "cannot_resume");
    /// A queue is full.
    pub const OVERLOADED: Self = Self::new(StatusCode::TOO_MANY_REQUESTS, "overloaded");
    /// Nothing serves the model yet.
    pub const NOT_READY: Self = Self::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready");
    /// The replica is short of memory.
    pub const MEMORY_PRESSURE: Self = Self::new(StatusCode::SERVICE_UNAVAILABLE, "memory_pressure");
    /// The worker stopped, and there is no other.
    pub const WORKER_DIED: Self = Self::new(StatusCode::SERVICE_UNAVAILABLE, "worker_died");

    /// One that only the sidecar or only the gateway knows.
    pub const fn new(status: StatusCode, name: &'static str) -> Self {
        Self { status, name }
    }

    /// Whether the same request may well succeed soon.
    fn is_retryable(self) -> bool {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
    }

    /// Anthropic's clients know only these.
    fn anthropic_type(self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        }
    }
}

/// An error, as a client is told it.
pub struct ErrorBody<'a> {
    /// The shape that it takes.
    pub dialect: Dialect,
    /// Its status and name.
    pub class: ErrorClass,
    /// For a person.
    pub message: String,
    /// The field at fault, if one is.
    pub parameter: Option<&'a str>,
}

impl ErrorBody<'_> {
    /// The body of a response. Its first field is always `error`.
    pub fn json(&self) -> Value {
        let Self { dialect, class: ErrorClass { status, name }, message, parameter } = self;
        let mut details = json!({"message": message, "type": name, "param": parameter, "code": status.as_u16()});
        match dialect {
            Dialect::OpenAi | Dialect::Responses => {}
            Dialect::Anthropic => {
                (details["type"], details["reason"]) = (self.class.anthropic_type().into(), (*name).into());
                return json!({"error": details, "type": "error"});
            }
            Dialect::Sglang => details["retryable"] = self.class.is_retryable().into(),
            Dialect::Tgi => return json!({"error": message, "error_type": name}),
        }
        json!({"error": details})
    }
}

impl IntoResponse for ErrorBody<'_> {
    fn into_response(self) -> Response {
        let challenge = (self.class.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let retry = self.class.is_retryable().then_some([(RETRY_AFTER, "1")]);
        (self.class.status, challenge, retry, Json(self.json())).into_response()
    }
}
