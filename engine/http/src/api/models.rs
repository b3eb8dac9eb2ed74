//! The bodies of `/v1/models`.

use serde_json::{Value, json};

/// One model, by one of its names. `created` is in seconds since 1970.
pub fn model_card(name: &str, created: i64, max_context: Option<i64>) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "plimsoll", "max_model_len": max_context})
}

/// A list of [`model_card`]s.
pub fn model_list(cards: impl Iterator<Item = Value>) -> Value {
    json!({"object": "list", "data": Value::from_iter(cards)})
}
