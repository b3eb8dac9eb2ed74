//! What the dialects share: reading fields, sending answers, and the shapes of errors.

mod constraint;
mod errors;
mod fields;
pub(crate) mod json;
mod parameters;
mod send;

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
pub(crate) use constraint::{Form, at_most_one};
pub(crate) use errors::Dialect;
pub(crate) use fields::{Fields, Unsupported, decode};
use plimsoll_plan::{Bytes, Limits};
use plimsoll_protocol::KeyId;

use crate::admission::{admit, model_name, receive};
use crate::answer::{Answer, Piece};
use crate::error::ApiError;
use crate::http::body::Incoming;
use crate::keys::KeyName;
use crate::replica::Replica;
use crate::request::Request;
use crate::text::TextModel;
use crate::tokens::Converter;
use crate::worker::Link;

/// A request, and what its dialect must remember for the reply.
pub(crate) type Parsed = Result<(Request, Box<dyn Reply>), ApiError>;
pub(crate) type Parser = fn(&Fields, &TextModel) -> Parsed;

/// Writes one request's pieces as a dialect's JSON.
pub(crate) trait Reply: Send {
    fn dialect(&self) -> Dialect;

    fn whole(&self, answer: &Answer, choices: &[Piece]) -> String;

    /// The data of the event for `piece`, if it is worth one.
    fn event(&mut self, answer: &Answer, piece: &Piece) -> Option<String>;

    /// The data of events that must come before the one for `piece`. They may take parts of it.
    fn events_before(&mut self, _: &Answer, _: &mut Piece) -> Vec<String> {
        Vec::new()
    }

    /// The data of an event that follows the last piece.
    fn last_event(&self, _: &Answer) -> Option<String> {
        None
    }

    /// The headers of a whole answer.
    fn headers(&self, _: &Answer) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// Where the model came from, as the command line gave it.
#[derive(Clone)]
pub(crate) struct ModelPath(pub String);

/// Answers a request to generate that came to `path`.
pub(crate) async fn generate(replica: Arc<Replica>, key: KeyName, path: &str, body: Body, parse: Parser) -> Response {
    let mut body = Incoming::from(body);
    match admit(&replica, key, &mut body, parse).await {
        Ok((answer, reply)) => send::respond(answer, reply).await,
        Err(error) => refuse(&replica, path, &body, &error),
    }
}

/// Answers a request that the tokenizer alone can serve.
pub(crate) async fn convert(
    replica: Arc<Replica>,
    key: KeyId,
    path: &str,
    body: Body,
    converter: Converter,
) -> Response {
    let work = move |fields: &Fields, replica: &Replica, link: &Link| {
        model_name(replica, fields.get::<String>("model")?.as_deref())?;
        let json = converter(fields, &link.model, &link.plan().limits, link.budget.text.size())?;
        // A client that is slow to read must not keep others from the text pool.
        Ok((link.budget.enqueue(key, Bytes(json.capacity() as u64))?, json))
    };
    let mut body = Incoming::from(body);
    match receive(&replica, key, &mut body, work).await {
        Ok(((reservation, json), _, ticket)) => send::json_holding(json, (reservation, ticket)),
        Err(error) => refuse(&replica, path, &body, &error),
    }
}

fn refuse(replica: &Replica, path: &str, body: &Incoming, error: &ApiError) -> Response {
    replica.metrics.count_refusal(error.class().1);
    Dialect::of(path, body.opening()).refuse(error)
}

/// The plan's limits, and how many requests may be open.
pub(crate) fn planned_limits(replica: &Replica) -> Result<(Limits, usize), ApiError> {
    let limits = replica.planned(|plan| (plan.limits, plan.requests.max_open));
    limits.ok_or_else(|| ApiError::NotReady("it has no plan yet".into()))
}
