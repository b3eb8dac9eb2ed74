//! Finds tool calls in a model's answer. A call is given out from the first bracket of its arguments, and what turns
//! out to be no call stays in the text.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::CallFormat;
use super::marker::seek;
use crate::text::{Call, Delta, Nesting};

/// The most of a call that is looked through for its name, each time that a bracket opens.
const MAX_HEAD: usize = 512;

/// What to expect.
#[derive(Clone, Debug)]
pub(crate) enum Calls {
    /// Text, calls or both, as the model likes. Calls past the first `most` are dropped.
    Free { format: CallFormat, names: Arc<[String]>, most: usize },
    /// A JSON list of calls, and nothing else.
    List,
    /// The arguments of one call, and nothing else.
    Arguments { name: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Text,
    /// Where a call may start.
    Gap,
    /// In a call whose arguments have not started, or have come before its name.
    Head,
    /// Until the depth is below this again.
    Arguments(usize),
    /// The rest of a call's object.
    Tail,
}

#[derive(Clone)]
pub(super) struct CallReader {
    expected: Calls,
    state: State,
    /// What goes back into the text, if no call comes of it.
    held: String,
    /// Where the punctuation before a call ends, in that.
    head: usize,
    nesting: Nesting,
    count: usize,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl CallReader {
    pub(super) fn new(expected: Calls) -> Self {
        let is_marked = matches!(expected, Calls::Free { format, .. } if format != CallFormat::Llama3);
        let state = if is_marked { State::Text } else { State::Gap };
        Self { expected, state, held: String::new(), head: 0, nesting: Nesting::default(), count: 0 }
    }

    fn format(&self) -> Option<CallFormat> {
        if let Calls::Free { format, .. } = self.expected { Some(format) } else { None }
    }

    pub(super) fn markers(&self) -> &'static [&'static str] {
        self.format().map_or(&[], CallFormat::markers)
    }

    pub(super) fn pass(&mut self, text: &str, is_last: bool, delta: &mut Delta) {
        text.chars().for_each(|character| self.take(character, delta));
        if is_last && !(self.state == State::Gap && self.count > 0) {
            self.give_up(delta);
        }
        delta.has_called = self.count > 0;
    }

    fn take(&mut self, character: char, delta: &mut Delta) {
        // Only ASCII has a meaning to JSON's nesting.
        let byte = if character.is_ascii() { character as u8 } else { b'?' };
        match self.state {
            State::Text => match self.markers().first() {
                Some(opening) if seek(opening, &mut self.held, character, &mut delta.text) => {
                    (self.state, self.head) = (State::Gap, self.held.len());
                }
                Some(_) => {}
                None => delta.text.push(character),
            },
            State::Gap => self.take_in_gap(character, delta),
            State::Head => {
                self.held.push(character);
                if self.nesting.pass(byte) {
                    self.take_in_head(character, delta);
                }
            }
            State::Arguments(depth) => {
                self.nesting.pass(byte);
                self.give(None, character.into(), delta);
                if self.nesting.depth() < depth {
                    self.state = if self.nesting.depth() == 0 { State::Gap } else { State::Tail };
                }
            }
            State::Tail => {
                self.nesting.pass(byte);
                if self.nesting.depth() == 0 {
                    self.state = State::Gap;
                }
            }
        }
    }

    fn take_in_gap(&mut self, character: char, delta: &mut Delta) {
        self.held.push(character);
        if !self.pass_over_punctuation() {
            return;
        }
        let (before, word) = self.held.split_at(self.head);
        let is_bare_name = self.format() == Some(CallFormat::Mistral)
            && before.trim_end().ends_with(self.markers()[0])
            && !character.is_whitespace()
            && word.len() <= MAX_HEAD;
        let name = match &self.expected {
            Calls::Arguments { name } if word == "{" => name.clone(),
            _ if word == "{" => {
                self.nesting.pass(b'{');
                self.state = State::Head;
                return;
            }
            _ if is_bare_name && character == '{' => word.split(['[', '{']).next().unwrap_or_default().into(),
            _ if is_bare_name => return,
            _ => {
                // It may hold the start of a marker.
                let word = self.held.split_off(self.head);
                self.give_up(delta);
                return word.chars().for_each(|character| self.take(character, delta));
            }
        };
        self.nesting.pass(b'{');
        self.begin(name, "{".into(), State::Arguments(1), delta);
    }

    /// Moves `head` past white space, separators and markers. Returns whether something else has come.
    fn pass_over_punctuation(&mut self) -> bool {
        let separators = match self.format() {
            Some(CallFormat::Llama3) if self.count == 0 => "",
            Some(CallFormat::Llama3 | CallFormat::Hermes) => ",;",
            Some(CallFormat::Mistral) | None => "[],",
        };
        while let Some(first) = self.held[self.head..].chars().next() {
            let word = &self.held[self.head..];
            self.head += match self.markers().iter().find(|marker| marker.starts_with(word)) {
                Some(marker) if *marker == word => word.len(),
                Some(_) => return false,
                None if first.is_whitespace() || separators.contains(first) => first.len_utf8(),
                None => return true,
            };
        }
        false
    }

    fn take_in_head(&mut self, character: char, delta: &mut Delta) {
        let head = &self.held[self.head..];
        if character == '{' && self.nesting.depth() == 2 && head.len() <= MAX_HEAD {
            // If these are the arguments, then the call is whole with nothing in them.
            let closed = format!("{head}}}}}");
            if let Some((name, Some(arguments))) = self.parse(&closed)
                && arguments.as_ptr() == closed[head.len() - 1..].as_ptr()
            {
                self.begin(name, "{".into(), State::Arguments(2), delta);
            }
        } else if self.nesting.depth() == 0 {
            let Some((name, arguments)) = self.parse(head) else { return self.give_up(delta) };
            // Some models write them as a string, as the API does.
            let arguments = arguments.map_or("{}".into(), |json| serde_json::from_str(json).unwrap_or(json.to_owned()));
            self.begin(name, arguments, State::Gap, delta);
        }
    }

    fn parse<'a>(&self, json: &'a str) -> Option<(String, Option<&'a str>)> {
        let Written { name, arguments } = serde_json::from_str(json).ok()?;
        // With no marker, only its name tells a call from an answer in JSON.
        let is_answer =
            matches!(&self.expected, Calls::Free { format: CallFormat::Llama3, names, .. } if !names.contains(&name));
        (!is_answer).then_some((name, arguments.map(RawValue::get)))
    }

    fn begin(&mut self, name: String, arguments: String, next: State, delta: &mut Delta) {
        (self.state, self.held, self.head) = (next, String::new(), 0);
        self.count += 1;
        self.give(Some(name), arguments, delta);
    }

    fn give(&self, name: Option<String>, arguments: String, delta: &mut Delta) {
        if !matches!(self.expected, Calls::Free { most, .. } if self.count > most) {
            Call { index: self.count - 1, name, arguments }.join(&mut delta.calls);
        }
    }

    /// Puts what was held back into the text, but for the punctuation that closed an earlier call.
    fn give_up(&mut self, delta: &mut Delta) {
        let opening = self.markers().first().and_then(|opening| self.held.find(opening));
        let start = if self.count == 0 { 0 } else { self.held[..opening.unwrap_or(self.head)].trim_end().len() };
        delta.text += &self.held[start..];
        (self.state, self.held, self.head) = (State::Text, String::new(), 0);
    }
}
