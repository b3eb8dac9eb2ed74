//! The OpenAI dialect, with vLLM's additions.

pub(crate) mod chat;
pub(crate) mod completions;
mod logprobs;
mod messages;
mod parameters;
mod reply;
pub(crate) mod responses;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::response::Response;
use plimsoll_http::{Dialect, model_card, model_list};
use serde_json::Value;

use crate::replica::Replica;

pub(crate) async fn models(State(replica): State<Arc<Replica>>) -> Json<Value> {
    Json(model_list(replica.served_names().iter().map(|name| card(&replica, name))))
}

pub(crate) async fn model(
    State(replica): State<Arc<Replica>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, Response> {
    let served = replica.resolve_name(Some(&name)).map_err(|error| error.response(Dialect::OpenAi))?;
    Ok(Json(card(&replica, &served.name)))
}

fn card(replica: &Replica, name: &str) -> Value {
    let context = replica.planned(|plan| plan.limits.max_context.0 as i64);
    model_card(name, replica.started.as_second(), context)
}
