//! A value that is written without quotes, as JSON of a type that its schema allows. What fits no other is a string.

use serde::de::IgnoredAny;

use super::signature::Types;
use super::{escape, quote};
use crate::text::markup::pattern::MAX_HELD;

/// Templates write these in Python's spelling, and so do their models.
const WORDS: [(&str, &str, Types); 4] = [
    ("true", "true", Types::BOOLEAN),
    ("false", "false", Types::BOOLEAN),
    ("null", "null", Types::NULL),
    ("none", "null", Types::NULL),
];

#[derive(Clone)]
pub(super) enum Value {
    /// It may still be something other than a string.
    Held(Types, String),
    String,
    /// A list or an object that is too long to check, and is passed on as it is.
    Unchecked,
}

impl Value {
    pub(super) fn new(types: Types) -> Self {
        // Where a string would be wrong too, JSON of any type is nearer to what the model meant.
        Self::Held(if types.has(Types::STRING) { types } else { Types::NOT_STRING }, String::new())
    }

    pub(super) fn push(&mut self, text: &str, json: &mut String) {
        match self {
            Self::String => escape(text, json),
            Self::Unchecked => *json += text,
            Self::Held(types, held) => {
                *held += text;
                // Its start decides, and a run of white space is not read again for each character.
                let is_ruled_out = !text.trim().is_empty() && !may_be_other(*types, held.trim_start());
                if is_ruled_out || held.len() > MAX_HELD {
                    self.release(json);
                }
            }
        }
    }

    /// Gives out what is held, without waiting for its end.
    pub(super) fn release(&mut self, json: &mut String) {
        let Self::Held(types, held) = self else { return };
        let (held, types) = (std::mem::take(held), *types);
        *self = if held.trim_start().starts_with(['[', '{']) && may_be_other(types, held.trim_start()) {
            Self::Unchecked
        } else {
            json.push('"');
            Self::String
        };
        self.push(&held, json);
    }

    pub(super) fn close(&self, json: &mut String) {
        match self {
            Self::String => json.push('"'),
            Self::Unchecked => {}
            Self::Held(types, held) => write(*types, held, json),
        }
    }
}

/// Adds all of a value.
pub(super) fn write(types: Types, text: &str, json: &mut String) {
    let trimmed = text.trim();
    // It is a common member of an enum, and neither Python's null nor JSON's.
    let is_text = types.has(Types::STRING) && trimmed == "none";
    match WORDS.iter().find(|(word, _, of_word)| !is_text && types.has(*of_word) && word.eq_ignore_ascii_case(trimmed))
    {
        Some((_, spelling, _)) => *json += spelling,
        None if may_be_other(types, trimmed) && serde_json::from_str::<IgnoredAny>(trimmed).is_ok() => *json += trimmed,
        None => quote(text, json),
    }
}

/// Whether a value that starts with `start` may be of one of `types` other than a string.
fn may_be_other(types: Types, start: &str) -> bool {
    match start.chars().next() {
        Some('[') => types.has(Types::ARRAY),
        Some('{') => types.has(Types::OBJECT),
        Some('-' | '0'..='9') => types.has(Types::NUMBER),
        _ => WORDS.iter().any(|(word, _, of_word)| {
            let start = start.trim_end();
            types.has(*of_word) && word.get(..start.len()).is_some_and(|word| word.eq_ignore_ascii_case(start))
        }),
    }
}
