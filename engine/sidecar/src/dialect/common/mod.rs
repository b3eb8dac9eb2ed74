//! What the dialects share: reading fields, writing JSON, and the form of a reply.

pub(crate) mod blocks;
mod constraint;
pub(crate) mod content;
mod fields;
pub(crate) mod json;
mod parameters;

pub(crate) use constraint::{Form, at_most_one};
pub(crate) use fields::{Fields, TreeBudget, Unsupported, decode};
use plimsoll_http::{Dialect, Event};
use plimsoll_plan::Limits;

use crate::answer::Answer;
use crate::error::ApiError;
use crate::replica::Replica;
use crate::request::Request;
use crate::text::{Delta, TextModel};

/// A request, and what its dialect must remember for the reply.
pub(crate) type Parsed = Result<(Request, Box<dyn Reply>), ApiError>;
pub(crate) type Parser = fn(&Fields, &TextModel) -> Parsed;

/// Writes one request's deltas as a dialect's JSON.
pub(crate) trait Reply: Send {
    fn dialect(&self) -> Dialect;

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String;

    /// The events for `delta`. They may take parts of it, unless the stream is cumulative.
    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event>;

    /// The data of an event that follows the last delta.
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

/// The plan's limits, and how many requests may be open.
pub(crate) fn planned_limits(replica: &Replica) -> Result<(Limits, usize), ApiError> {
    let limits = replica.planned(|plan| (plan.limits, plan.requests.max_open));
    limits.ok_or_else(|| ApiError::NotReady("it has no plan yet".into()))
}
