//! The HTTP API in each of its dialects, from outside. `tests/clients` has the real clients' view.
#![allow(clippy::unwrap_used)]

mod agents;
mod cache_salt;
mod choices;
mod cors;
mod extras;
mod key;
mod openapi;
mod properties;
mod schemas;
mod sglang;
mod special_tokens;
mod templates;
mod tgi;
mod tools;

use plimsoll_tests::scripted;
use serde_json::Value;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

/// What is at `pointer` in each item.
fn column(items: &[Value], pointer: &str) -> Vec<Value> {
    items.iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}
