//! The probes, the metrics and the report.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use plimsoll_protocol::Report;

use crate::replica::Replica;

pub(super) fn routes() -> Router<Arc<Replica>> {
    Router::new()
        .route("/livez", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/report", get(report))
}

pub(super) async fn readiness(State(replica): State<Arc<Replica>>) -> (StatusCode, String) {
    match replica.readiness() {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
    }
}

async fn metrics(State(replica): State<Arc<Replica>>) -> impl IntoResponse {
    let text = replica.metrics.render(&replica.report());
    text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

async fn report(State(replica): State<Arc<Replica>>) -> Json<Report> {
    Json(replica.report())
}
