//! Keeps the reasoning that opens an output, such as a `<think>` block, apart from the answer.

use super::formats::{Layout, ReasoningFormat};
use super::pattern::{MAX_HELD, MAX_MARKUP, Unread, Wait};
use super::reader::Reader;
use crate::text::{Delta, FinishReason};

/// How an output starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    /// Any reasoning is left in the text.
    Never,
    /// With reasoning, if it opens with the marker.
    Perhaps,
    /// With reasoning, since the prompt has the marker.
    Now,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    /// The white space after a marker belongs to neither part.
    Opened,
    Reasoning,
    /// From a call's opener in the reasoning. It is only a draft if the reasoning is closed later, but some models call
    /// without ever closing it.
    Draft,
    Closed,
    WrappedAnswer,
    Answer,
}

#[derive(Clone)]
pub(super) struct ReasoningReader {
    format: &'static ReasoningFormat,
    call_openers: &'static [&'static str],
    state: State,
    held: String,
}

impl ReasoningReader {
    pub(super) fn new(format: &'static ReasoningFormat, thinking: Thinking, calls: &'static [&'static str]) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answer,
            Thinking::Perhaps => State::Start,
            Thinking::Now => State::Opened,
        };
        Self { format, call_openers: calls, state, held: String::new() }
    }

    /// Whether it looks for `token`.
    pub(super) fn reads(&self, token: &str) -> bool {
        let ReasoningFormat { opening, closing, .. } = self.format;
        let mut markers = [opening, closing].into_iter().chain(self.wrapper().into_iter().flatten());
        self.state != State::Answer && markers.any(|marker| marker.contains(token))
    }

    fn wrapper(&self) -> [&'static [&'static str]; 2] {
        match &self.format.layout {
            Layout::Wrapped(tags) => [&tags[..1], &tags[1..]],
            Layout::Plain | Layout::Channels => [&[], &[]],
        }
    }

    /// Returns how much of a draft to drop, and the next state.
    fn end_draft(&mut self, is_last: bool, delta: &mut Delta) -> Result<(usize, State), Wait> {
        if let Some(draft) = self.held.strip_suffix(self.format.closing) {
            delta.reasoning += draft.trim_end();
            return Ok((self.held.len(), State::Closed));
        }
        if is_last && matches!(delta.finish, Some(FinishReason::Eos(_) | FinishReason::StopToken(_))) {
            delta.text += self.held.trim_start();
            return Ok((self.held.len(), State::Answer));
        }
        if !is_last && self.held.len() <= MAX_HELD {
            return Err(Wait);
        }
        // Its end may be the start of the closing marker.
        let certain = self.held.floor_char_boundary(self.held.len().saturating_sub(MAX_MARKUP));
        delta.reasoning += &self.held[..certain];
        self.call_openers = &[];
        Ok((certain, State::Reasoning))
    }
}

impl Reader for ReasoningReader {
    fn held(&mut self) -> &mut String {
        &mut self.held
    }

    fn step(&mut self, is_last: bool, delta: &mut Delta) -> Result<(), Wait> {
        let (&ReasoningFormat { opening, closing, .. }, [wrap, unwrap]) = (self.format, self.wrapper());
        let unread = Unread { text: &self.held, is_last };
        let first = unread.text.chars().next().ok_or(Wait)?;
        let give = |part: &mut String, state| {
            let plain = unread.plain()?;
            *part += &unread.text[..plain];
            Ok((plain, state))
        };
        let (length, state) = match self.state {
            State::Start => match unread.next(&[opening, closing])? {
                Some(marker) => (marker.length, [State::Opened, State::Closed][marker.index]),
                None => unread.next(wrap)?.map_or((0, State::Answer), |tag| (tag.length, State::WrappedAnswer)),
            },
            State::Opened | State::Closed if first.is_whitespace() => (first.len_utf8(), self.state),
            // A model may repeat the marker that its prompt ends with.
            State::Opened => unread.at(&[opening])?.map_or((0, State::Reasoning), |it| (it.length, State::Opened)),
            State::Reasoning => match unread.next(&[closing])? {
                Some(marker) => (marker.length, State::Closed),
                None if unread.next(self.call_openers)?.is_some() => (0, State::Draft),
                None => give(&mut delta.reasoning, State::Reasoning)?,
            },
            State::Draft => self.end_draft(is_last, delta)?,
            State::Closed => unread.at(wrap)?.map_or((0, State::Answer), |tag| (tag.length, State::WrappedAnswer)),
            State::WrappedAnswer => match unread.next(unwrap)? {
                Some(tag) => (tag.length, State::Answer),
                None => give(&mut delta.text, State::WrappedAnswer)?,
            },
            State::Answer => give(&mut delta.text, State::Answer)?,
        };
        self.held.drain(..length);
        self.state = state;
        Ok(())
    }
}

/// Trims the white space round reasoning whose bounds are already known.
#[derive(Clone, Default)]
pub(super) struct Trimmer {
    space: String,
    has_begun: bool,
}

impl Trimmer {
    pub(super) fn pass(&mut self, text: &str, output: &mut String) {
        for character in text.chars() {
            if !character.is_whitespace() || self.space.len() >= MAX_MARKUP {
                output.extend(self.space.drain(..).chain([character]));
                self.has_begun = true;
            } else if self.has_begun {
                self.space.push(character);
            }
        }
    }
}
