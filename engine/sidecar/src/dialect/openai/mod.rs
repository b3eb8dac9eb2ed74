//! The OpenAI dialect, with vLLM's additions.

pub(crate) mod chat;
pub(crate) mod completions;
mod logprobs;
mod messages;
mod parameters;
mod reply;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};

use crate::dialect::common::Dialect;
use crate::replica::Replica;

pub(crate) async fn models(State(replica): State<Arc<Replica>>) -> Json<Value> {
    Json(json!({"object": "list", "data": replica.names.iter().map(|name| card(&replica, name)).collect::<Value>()}))
}

pub(crate) async fn model(
    State(replica): State<Arc<Replica>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, Response> {
    let name = replica.resolve_name(Some(&name)).map_err(|error| Dialect::OpenAi.refuse(&error))?;
    Ok(Json(card(&replica, &name)))
}

fn card(replica: &Replica, name: &str) -> Value {
    let context = replica.report().plan.map(|plan| plan.limits.max_context);
    json!({"id": name, "object": "model", "created": replica.started.as_second(), "owned_by": "plimsoll", "max_model_len": context})
}
