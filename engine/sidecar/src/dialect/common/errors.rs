//! How each dialect words an error.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::ApiError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    OpenAi,
    Sglang,
    Tgi,
}

impl Dialect {
    /// The dialect of a request that may never be parsed. Where two share a path, the start of the body tells.
    pub(crate) fn of(path: &str, opening: &[u8]) -> Self {
        let opening = String::from_utf8_lossy(opening);
        match path {
            "/generate" | "/tokenize" if opening.contains("\"inputs\"") => Self::Tgi,
            "/generate" if opening.contains("\"parameters\"") => Self::Tgi,
            "/generate" => Self::Sglang,
            "/" | "/generate_stream" | "/info" => Self::Tgi,
            _ => Self::OpenAi,
        }
    }

    pub(crate) fn refuse(self, error: &ApiError) -> Response {
        let (status, json) = self.word(error);
        (status, error.is_worth_retrying().then_some([(RETRY_AFTER, "1")]), Json(json)).into_response()
    }

    pub(crate) fn word(self, error: &ApiError) -> (StatusCode, Value) {
        let ((status, kind), message) = (error.class(), error.to_string());
        let parameter = match error {
            ApiError::Invalid { parameter, .. } => parameter.as_deref(),
            ApiError::UnknownModel { .. } => Some("model"),
            _ => None,
        };
        let mut details = json!({"message": message, "type": kind, "param": parameter, "code": status.as_u16()});
        match self {
            Self::OpenAi => {}
            Self::Sglang => details["retryable"] = error.is_worth_retrying().into(),
            Self::Tgi => {
                let (status, kind) = match status {
                    StatusCode::BAD_REQUEST => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
                    StatusCode::PAYLOAD_TOO_LARGE => (status, "validation"),
                    StatusCode::INTERNAL_SERVER_ERROR => (StatusCode::FAILED_DEPENDENCY, "generation"),
                    _ => (status, kind),
                };
                return (status, json!({"error": message, "error_type": kind}));
            }
        }
        (status, json!({"error": details}))
    }
}
