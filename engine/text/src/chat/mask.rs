//! Replaces each character of a client's strings that could help to spell a special token, so that it can be put back.
//!
//! The substitutes are ASCII punctuation, which `tojson`, `trim`, `upper` and the like pass on as it is. A client may
//! write those characters too, so there are two masks. Their renderings differ just where a character was replaced,
//! and the pair of substitutes there says which it was.

use std::borrow::Cow;
use std::cell::RefCell;

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::SpecialTokens;
use crate::Message;

/// Neighbours come first, so that keys sort alike under both masks.
const PUNCTUATION: &str = "%&()*+;=?@^~!#";

/// The characters that have been replaced in one chat.
pub(super) struct Substitutes<'a> {
    special: &'a SpecialTokens,
    alphabet: Vec<char>,
    replaced: RefCell<Vec<char>>,
}

impl<'a> Substitutes<'a> {
    pub(super) fn new(special: &'a SpecialTokens) -> Self {
        let alphabet = PUNCTUATION.chars().filter(|&character| !special.is_spelt_with(character)).collect();
        Self { special, alphabet, replaced: RefCell::default() }
    }

    pub(super) fn masks(&self) -> [Mask<'_>; 2] {
        [0, 1].map(|side| Mask { substitutes: Some(self), side, allows_markers: true })
    }

    pub(super) fn is_unused(&self) -> bool {
        self.replaced.borrow().is_empty()
    }

    /// Two different characters for each index, as far as the alphabet goes.
    fn pair(&self, index: usize) -> Option<[char; 2]> {
        let size = self.alphabet.len();
        let distance = Some(1 + index.checked_div(size)?).filter(|&distance| distance < size)?;
        Some([index, index + distance].map(|place| self.alphabet[place % size]))
    }

    /// Past the last pair, a character is lost, which is still safe.
    fn pair_for(&self, character: char) -> [char; 2] {
        let mut replaced = self.replaced.borrow_mut();
        let index = replaced.iter().position(|&known| known == character).unwrap_or(replaced.len());
        if index == replaced.len() {
            replaced.push(character);
        }
        self.pair(index).unwrap_or([char::REPLACEMENT_CHARACTER; 2])
    }

    /// Adds to `text` what the same part of the two renderings stands for, unless they differ in more than their masks.
    pub(super) fn restore(&self, first: Option<&str>, second: Option<&str>, text: &mut String) -> Option<()> {
        let (first, second) = first.zip(second).filter(|(first, second)| first.len() == second.len())?;
        let replaced = self.replaced.borrow();
        for (one, other) in first.chars().zip(second.chars()) {
            let original = || (0..replaced.len()).find(|&index| self.pair(index) == Some([one, other]));
            text.push(if one == other { one } else { replaced[original()?] });
        }
        Some(())
    }
}

/// How a client's strings are given to the template.
#[derive(Clone, Copy)]
pub(crate) struct Mask<'a> {
    substitutes: Option<&'a Substitutes<'a>>,
    side: usize,
    allows_markers: bool,
}

impl Mask<'_> {
    /// As they are.
    pub(crate) const NONE: Self = Self { substitutes: None, side: 0, allows_markers: true };

    /// For what comes from third parties: tools, their results, and documents.
    pub(crate) fn without_markers(self) -> Self {
        Self { allows_markers: false, ..self }
    }

    fn apply(self, text: &str) -> Cow<'_, str> {
        let Some(substitutes) = self.substitutes else { return text.into() };
        let replace = |text: &str, places: &mut dyn Iterator<Item = usize>| {
            let mut places = places.peekable();
            places.peek()?;
            let mut masked = String::with_capacity(text.len());
            masked.extend(text.char_indices().map(|(at, character)| match places.next_if_eq(&at) {
                Some(_) => substitutes.pair_for(character)[self.side],
                None => character,
            }));
            Some(masked)
        };
        let special = substitutes.special;
        let name = special.is_name(text.trim()).then(|| text.len() - text.trim_start().len());
        let others = special.delimiters_in(text, self.allows_markers).filter(|&at| Some(at) != name);
        let text = replace(text, &mut name.into_iter().chain(others)).map_or(Cow::Borrowed(text), Cow::Owned);
        let masked = replace(&text, &mut special.bare_tokens_in(&text));
        masked.map_or(text, Cow::Owned)
    }
}

/// A value with each of its strings masked, its keys too.
pub(crate) struct Masked<'a, T: ?Sized>(pub &'a T, pub Mask<'a>);

impl Serialize for Masked<'_, Value> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let &Self(value, mask) = self;
        match value {
            Value::String(text) => serializer.serialize_str(&mask.apply(text)),
            Value::Array(items) => Masked(&items[..], mask).serialize(serializer),
            Value::Object(fields) => {
                serializer.collect_map(fields.iter().map(|(key, value)| (mask.apply(key), Masked(value, mask))))
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => value.serialize(serializer),
        }
    }
}

impl Serialize for Masked<'_, [Value]> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|item| Masked(item, self.1)))
    }
}

impl Serialize for Masked<'_, Message> {
    /// The role is left alone: it is one of a few words, and some templates make their tokens from it.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let &Self(message, mask) = self;
        let mask = if message.role == "tool" { mask.without_markers() } else { mask };
        let mut fields = serde_json::to_value(message).map_err(serde::ser::Error::custom)?;
        message.overrides.iter().for_each(|(key, value)| fields[key] = value.clone());
        let has_markup = !message.appended.is_empty();
        if has_markup {
            let appended = message.appended.iter().flat_map(|(markup, text)| [(*markup).into(), mask.apply(text)]);
            fields["content"] = [mask.apply(&message.content)].into_iter().chain(appended).collect::<String>().into();
        }
        let mask_of = |key: &str| if key == "role" || (key == "content" && has_markup) { Mask::NONE } else { mask };
        let fields = fields.as_object().into_iter().flatten();
        serializer.collect_map(fields.map(|(key, value)| (key, Masked(value, mask_of(key)))))
    }
}
