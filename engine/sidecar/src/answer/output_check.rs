//! Validates the JSON of an answer or a call that no grammar has held to all of its schema. The delta that would end
//! it waits for the verdict, so a client never sees one end that is not valid.

use std::sync::Arc;

use plimsoll_grammar::{Coverage, Rejection};
use plimsoll_protocol::KeyId;

use crate::budget::offload;
use crate::error::ApiError;
use crate::replica::Serving;
use crate::request::Settings;
use crate::text::{Call, Delta, FinishReason, Piece};

pub(super) struct OutputCheck {
    settings: Arc<Settings>,
    serving: Arc<Serving>,
    key: KeyId,
    open: Option<Document>,
}

/// An answer, or a call's arguments.
struct Document {
    tool: Option<String>,
    is_constrained: bool,
    json: String,
}

impl OutputCheck {
    /// That of a choice, if it needs one.
    pub(super) fn of(settings: &Arc<Settings>, serving: &Arc<Serving>, key: KeyId) -> Option<Self> {
        let is_needed = is_approximate(settings) || !settings.strict_tools.is_empty();
        is_needed.then(|| Self { settings: Arc::clone(settings), serving: Arc::clone(serving), key, open: None })
    }

    /// `is_constrained` says whether a constraint has made `delta`.
    pub(super) async fn pass(&mut self, delta: &Delta, is_constrained: bool) -> Result<(), ApiError> {
        let mut ended = Vec::new();
        for piece in delta.pieces() {
            let (is_new, tool, text) = match piece {
                Piece::Call(Call { name, arguments, .. }) => (name.is_some(), name.clone(), &**arguments),
                Piece::Text(text) => (self.open.as_ref().is_none_or(|open| open.tool.is_some()), None, text),
                Piece::Reasoning(_) => continue,
            };
            if is_new {
                let next = Document { tool, is_constrained, json: String::new() };
                ended.extend(self.open.take());
                self.open = next.schema(&self.settings).is_some().then_some(next);
            }
            self.open.iter_mut().for_each(|open| open.json += text);
        }
        // What is cut off says so by its finish reason.
        ended.extend(self.open.take_if(|_| delta.finish.as_ref().is_some_and(|it| *it != FinishReason::Length)));
        for document in ended {
            let turn = self.serving.budget.grammar_check_turn(self.key, document.json.len()).await;
            let settings = Arc::clone(&self.settings);
            offload(move || {
                // The work goes on if the client leaves, so it holds the turn itself.
                let _turn = turn;
                document.validate(&settings)
            })
            .await??;
        }
        Ok(())
    }
}

fn is_approximate(settings: &Settings) -> bool {
    settings.coverage.get() == Some(&Coverage::Approximate)
}

impl Document {
    /// What it has yet to be shown to match.
    fn schema<'a>(&self, settings: &'a Settings) -> Option<&'a str> {
        match &settings.structure {
            Some(structure) if self.is_constrained && is_approximate(settings) => {
                structure.constraint.schema(self.tool.as_deref())
            }
            // A stop string can cut a call short, whatever the masks have allowed.
            _ if self.is_constrained && settings.stop_strings.size() == 0 => None,
            _ => settings.strict_tools.iter().find(|(name, _)| Some(name) == self.tool.as_ref()).map(|it| &*it.1),
        }
    }

    fn validate(&self, settings: &Settings) -> Result<(), ApiError> {
        let Some(schema) = self.schema(settings) else { return Ok(()) };
        let what = self.tool.as_ref().map_or("answer".into(), |tool| format!("call of {tool:?}"));
        match plimsoll_grammar::validate(schema, &self.json) {
            Ok(None) => Ok(()),
            Ok(Some(how)) => Err(ApiError::SchemaMismatch(format!("the model's {what} misses its schema: {how}"))),
            Err(Rejection::Invalid(why)) => {
                Err(ApiError::ConstraintFailed(format!("the model's {what} could not be validated: {why}")))
            }
            Err(rejection @ Rejection::Unavailable(_)) => Err(ApiError::NotReady(rejection.to_string())),
        }
    }
}
