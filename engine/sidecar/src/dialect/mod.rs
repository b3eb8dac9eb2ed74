//! The APIs that clients speak. Each turns a body into a `Request`, and deltas into its own JSON.

pub(crate) mod anthropic;
pub(crate) mod common;
pub(crate) mod openai;
pub(crate) mod retrieval;
pub(crate) mod sglang;
pub(crate) mod tgi;
pub(crate) mod tokenize;

use plimsoll_http::Dialect;

/// The dialect of a request that may never be parsed. Where two share a path, the start of the body tells.
pub(crate) fn detect(path: &str, opening: &[u8]) -> Dialect {
    let opening = String::from_utf8_lossy(opening);
    match path {
        "/generate" | "/tokenize" if opening.contains("\"inputs\"") => Dialect::Tgi,
        "/generate" if opening.contains("\"parameters\"") => Dialect::Tgi,
        "/generate" => Dialect::Sglang,
        "/rerank" if opening.contains("\"texts\"") => Dialect::Tgi,
        "/" | "/generate_stream" | "/info" | "/embed" => Dialect::Tgi,
        _ => Dialect::of_agent_route(path).unwrap_or_default(),
    }
}
