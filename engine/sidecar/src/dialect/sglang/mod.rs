//! SGLang's own routes.

mod parameters;
mod reply;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
pub(crate) use parameters::parse;
use plimsoll_http::Dialect;
use serde_json::{Value, json};

use crate::dialect::common::{ModelPath, planned_limits};
use crate::keys::KeyName;
use crate::replica::{Permit, Replica};

/// SGLang's front end chooses a chat template by `model_path`.
pub(crate) async fn model_info(
    State(replica): State<Arc<Replica>>,
    Extension(ModelPath(path)): Extension<ModelPath>,
) -> Json<Value> {
    Json(json!({
        "model_path": path,
        "tokenizer_path": path,
        "served_model_name": replica.names.first(),
        "is_generation": replica.planned(|plan| plan.task == plimsoll_model::Task::Generate),
        "preferred_sampling_params": null,
        "weight_version": "default",
        "has_image_understanding": false,
    }))
}

pub(crate) async fn server_info(
    State(replica): State<Arc<Replica>>,
    Extension(ModelPath(path)): Extension<ModelPath>,
) -> Result<Json<Value>, Response> {
    let (limits, _) = planned_limits(&replica).map_err(|error| error.response(Dialect::Sglang))?;
    Ok(Json(json!({
        "model_path": path,
        "served_model_name": replica.names.first(),
        "context_length": limits.max_context,
        "max_req_input_len": limits.max_context.0 - 1,
        "max_total_num_tokens": limits.kv_tokens,
        "max_running_requests": limits.max_sequences,
        "chunked_prefill_size": limits.max_step_tokens,
        "version": env!("CARGO_PKG_VERSION"),
    })))
}

pub(crate) async fn flush_cache(
    State(replica): State<Arc<Replica>>,
    Extension(key): Extension<KeyName>,
) -> Result<&'static str, Response> {
    let (serving, _permit) = Permit::open(&replica, key.id()).map_err(|error| error.response(Dialect::Sglang))?;
    serving.link.shed();
    Ok("The prefix cache is flushed as soon as no request is open.\n")
}
