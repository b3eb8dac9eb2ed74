//! The APIs that clients speak. Each turns a body into a `Request`, and deltas into its own JSON.

pub(crate) mod common;
pub(crate) mod openai;
pub(crate) mod sglang;
pub(crate) mod tgi;
pub(crate) mod tokenize;
