//! The routes that take a body, from admission to the response.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use plimsoll_plan::{Bytes, Task};
use plimsoll_protocol::KeyId;

use super::admission::{admit, receive, served_model};
use super::body::Incoming;
use super::send;
use crate::dialect;
use crate::dialect::common::{Fields, Parser};
use crate::dialect::tokenize::Converter;
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::{Replica, Serving};

/// Answers a request for the model that came to `path`.
pub(super) async fn answer(
    replica: Arc<Replica>,
    key: KeyName,
    path: &str,
    mut body: Incoming,
    route: (Task, Parser),
) -> Response {
    match admit(&replica, key, &mut body, route).await {
        Ok((answer, reply)) => send::respond(answer, reply).await,
        Err(error) => refuse(&replica, path, &body, &error),
    }
}

/// Answers a request that the tokenizer alone can serve.
pub(super) async fn convert(
    replica: Arc<Replica>,
    key: KeyId,
    path: &str,
    body: Body,
    converter: Converter,
) -> Response {
    let task = move |fields: &Fields, _, replica: &Replica, serving: &Serving| {
        served_model(replica, fields.get::<String>("model")?.as_deref())?;
        let json = converter(fields, &serving.model, &serving.plan().limits, serving.budget.text.size())?;
        // A client that is slow to read must not keep others from the text pool.
        Ok((serving.budget.enqueue(key, Bytes(json.capacity() as u64))?, json))
    };
    let mut body = Incoming::from(body);
    match receive(&replica, key, &mut body, task).await {
        Ok(((reservation, json), _, permit)) => send::json_holding(json, (reservation, permit)),
        Err(error) => refuse(&replica, path, &body, &error),
    }
}

fn refuse(replica: &Replica, path: &str, body: &Incoming, error: &ApiError) -> Response {
    replica.metrics.count_refusal(error.class().name);
    error.response(dialect::detect(path, body.opening()))
}
