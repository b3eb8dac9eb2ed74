//! Turns a call's arguments into JSON as they come. Those that are cut off stay so: no value is made up.

mod quoted;
mod signature;
mod tagged;
mod value;

pub(crate) use signature::Signature;

use self::quoted::Quoted;
use self::tagged::Tagged;
use super::formats::Syntax;
use super::pattern::{Unread, Wait};
use crate::text::Nesting;

/// It starts after the object's first brace.
#[derive(Clone)]
pub(super) enum Arguments {
    Json(Nesting),
    Quoted(Quoted),
    Tagged(Tagged),
}

pub(super) struct Step {
    /// The bytes that were read.
    pub length: usize,
    pub is_done: bool,
}

impl Step {
    /// What follows is no part of the arguments, although they are not complete.
    const BROKEN_OFF: Self = Self { length: 0, is_done: true };

    fn over(length: usize) -> Self {
        Self { length, is_done: false }
    }
}

impl Arguments {
    /// `tool` is an index into the signatures.
    pub(super) fn new(syntax: Syntax, tool: Option<usize>) -> Self {
        match syntax {
            Syntax::Json => Self::Json(Nesting::in_object()),
            Syntax::Quoted(quote) => Self::Quoted(Quoted::new(quote)),
            Syntax::Tagged(tags) => Self::Tagged(Tagged::new(tags, tool)),
        }
    }

    pub(super) fn step(&mut self, unread: Unread, tools: &[Signature], json: &mut String) -> Result<Step, Wait> {
        match self {
            Self::Json(nesting) => {
                let Some(character) = unread.first()?.filter(|&character| !is_markup(nesting, character)) else {
                    return Ok(Step::BROKEN_OFF);
                };
                json.push(character);
                Ok(Step { length: character.len_utf8(), is_done: nesting.depth() == 0 })
            }
            Self::Quoted(reader) => reader.step(unread, json),
            Self::Tagged(reader) => reader.step(unread, tools, json),
        }
    }
}

/// Gives `character` to `nesting`, and returns whether it starts a tag, as it does if the model forgot a brace.
pub(super) fn is_markup(nesting: &mut Nesting, character: char) -> bool {
    // Only ASCII has a meaning to JSON's nesting.
    nesting.pass(if character.is_ascii() { character as u8 } else { b'?' }) && character == '<'
}

/// Adds `text` as the inside of a JSON string.
fn escape(text: &str, json: &mut String) {
    let quoted = serde_json::Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

fn quote(text: &str, json: &mut String) {
    *json += &serde_json::Value::from(text).to_string();
}
