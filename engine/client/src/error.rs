//! Why a request failed. What a server says is made safe to print.

use std::iter::successors;

use reqwest::StatusCode;
use serde_json::Value;

use crate::printable;

const MAX_MESSAGE: usize = 500;

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No answer came.
    #[error("cannot reach {address}: {cause}")]
    Unreachable {
        /// The server.
        address: String,
        /// What went wrong.
        cause: String,
    },
    /// The server said no.
    #[error("the server answered {status}: {message}")]
    Refused {
        /// Its status.
        status: StatusCode,
        /// Its reason.
        message: String,
    },
    /// An answer began, but did not end well.
    #[error("the answer broke off: {0}")]
    Broken(String),
    /// No request could be made.
    #[error("{0}")]
    Setup(String),
}

impl Error {
    pub(crate) fn refused(status: StatusCode, body: &[u8]) -> Self {
        let hint =
            if status == StatusCode::UNAUTHORIZED { " (give the key with --api-key or PLIMSOLL_API_KEY)" } else { "" };
        Self::Refused { status, message: message(body) + hint }
    }

    /// Whether the server objects to something in the body.
    pub(crate) fn is_about_the_body(&self) -> bool {
        matches!(self, Self::Refused { status: StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY, .. })
    }
}

/// The message in an error body, wherever this kind of server puts it.
pub(crate) fn message(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let found =
        ["/error/message", "/error", "/message", "/detail"].iter().find_map(|path| json.pointer(path)?.as_str());
    let text = found.map_or_else(|| String::from_utf8_lossy(body), Into::into);
    printable(&text.trim().replace('\n', " ").chars().take(MAX_MESSAGE).collect::<String>())
}

/// The outer errors say only that a request failed.
pub(crate) fn cause(error: &reqwest::Error) -> String {
    let chain = successors(Some(error as &dyn std::error::Error), |error| error.source());
    chain.last().map(|root| printable(&root.to_string())).unwrap_or_default()
}
