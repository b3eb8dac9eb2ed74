//! Parts a chat model's output into its reasoning, its answer and its tool calls, as the text comes.
//!
//! Both stages decide a character at a time, so the result does not depend on how the text is cut into tokens.

mod calls;
mod format;
mod reasoning;
#[cfg(test)]
mod tests;

pub(crate) use calls::Calls;
pub(crate) use format::CallFormat;
pub(crate) use reasoning::Thinking;

use self::calls::CallReader;
use self::reasoning::ThoughtReader;
use crate::answer::Piece;

/// A tool call, or more of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    /// Among the calls of its choice.
    pub index: usize,
    /// Only its first part has it.
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Clone, Default)]
pub(crate) struct Splitter {
    thoughts: ThoughtReader,
    calls: Option<CallReader>,
}

impl Splitter {
    pub(crate) fn new(thinking: Thinking, calls: Option<Calls>) -> Self {
        Self { thoughts: ThoughtReader::new(thinking), calls: calls.map(CallReader::new) }
    }

    /// The markers that it looks for. Some are special tokens, whose text it must see all the same.
    pub(crate) fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.thoughts.markers().iter().chain(self.calls.as_ref().map_or(&[][..], CallReader::markers)).copied()
    }

    /// Moves the reasoning and the calls out of the piece's text, and holds back what is not certain yet.
    pub(crate) fn split(&mut self, piece: &mut Piece) {
        let (text, is_last) = (std::mem::take(&mut piece.text), piece.ending.is_some());
        let answer = self.thoughts.pass(text, is_last, &mut piece.reasoning);
        match &mut self.calls {
            Some(calls) => calls.pass(&answer, is_last, piece),
            None => piece.text = answer,
        }
    }

    /// The reasoning, the text and the calls of an output that comes in `parts`.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn split_all<'a>(mut self, parts: impl IntoIterator<Item = &'a str>) -> (String, String, Vec<Call>) {
        let last = Piece { ending: Some(crate::answer::Ending::Length), ..Piece::default() };
        let mut whole = Piece::default();
        for mut piece in parts.into_iter().map(|part| Piece { text: part.into(), ..Piece::default() }).chain([last]) {
            self.split(&mut piece);
            whole.append(piece);
        }
        (whole.reasoning, whole.text, whole.calls)
    }
}

impl Call {
    /// Adds this to `calls`, as a call of its own or as more of the last.
    pub(crate) fn join(self, calls: &mut Vec<Self>) {
        match calls.last_mut() {
            Some(last) if last.index == self.index => last.arguments += &self.arguments,
            _ => calls.push(self),
        }
    }
}

/// Holds back text that may be the start of `marker`, and the white space before it.
///
/// Adds `character` to `held`, and moves what is certain to `output`. Returns whether the marker is complete, and then
/// `held` has the marker and that space.
fn seek(marker: &str, held: &mut String, character: char, output: &mut String) -> bool {
    held.push(character);
    if held.ends_with(marker) {
        return true;
    }
    // No marker has white space, or its first character twice.
    let partial = (1..marker.len()).rev().find(|&length| held.ends_with(&marker[..length])).unwrap_or(0);
    let before = &held[..held.len() - partial];
    // A long run of white space is not read again for each of its characters.
    let is_more_space = character.is_whitespace() && before.chars().rev().nth(1).is_none_or(char::is_whitespace);
    let certain = if is_more_space { 0 } else { before.trim_end().len() };
    output.extend(held.drain(..certain));
    false
}
