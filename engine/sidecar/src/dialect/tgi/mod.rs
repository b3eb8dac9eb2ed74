//! Text Generation Inference's own routes.

mod parameters;
mod reply;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
pub(crate) use parameters::{Mode, parse};
use plimsoll_http::Dialect;
use plimsoll_plan::{RequestBudget, Task};
use serde_json::{Value, json};

use crate::config::TEXT_THREADS;
use crate::dialect::common::{ModelPath, planned_limits};
use crate::replica::Replica;
use crate::request::{MAX_CHOICES, MAX_PROMPTS};
use crate::text::StopStrings;

pub(crate) async fn info(
    State(replica): State<Arc<Replica>>,
    Extension(ModelPath(path)): Extension<ModelPath>,
) -> Result<Json<Value>, Response> {
    let (limits, max_open) = planned_limits(&replica).map_err(|error| error.response(Dialect::Tgi))?;
    let (tag, output, batch) = match replica.planned(|plan| plan.task).unwrap_or_default() {
        Task::Generate => ("text-generation", 1, MAX_PROMPTS),
        Task::Embed => ("feature-extraction", 0, RequestBudget::MAX_INPUTS),
        Task::Rerank => ("text-ranking", 0, RequestBudget::MAX_INPUTS),
    };
    Ok(Json(json!({
        "model_id": path,
        "model_sha": null,
        "model_pipeline_tag": tag,
        "max_concurrent_requests": max_open,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": StopStrings::MAX_COUNT,
        "max_input_tokens": limits.max_context.0 - output,
        "max_total_tokens": limits.max_context,
        "validation_workers": TEXT_THREADS,
        "max_client_batch_size": batch,
        "router": "plimsoll",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
    })))
}
