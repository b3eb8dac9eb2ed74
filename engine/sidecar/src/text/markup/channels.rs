//! Harmony, in which an output is several messages: `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`.
//!
//! The `analysis` channel is reasoning, and the others are text. A message `to=functions.NAME` is a call, on any
//! channel. Its header is passed on in one spelling, for the stage that reads calls.

use std::sync::Arc;

use super::Signature;
use super::pattern::{MAX_MARKUP, Unread, Wait};
use super::reader::Reader;
use crate::text::Delta;

/// How the header of a call is passed on, up to the name.
pub(super) const CALL: &str = "<|start|>assistant to=functions.";
const BODY: &str = "<|message|>";
const HEADERS: [&str; 2] = ["<|start|>", "<|channel|>"];
const ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
const CONSTRAIN: &str = "<|constrain|>";
const WORDS: [&str; 7] = ["start", "channel", "message", "assistant", "analysis", "commentary", "final"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The prompt ends within the first header, unless it continues a message.
    Start,
    Header,
    Body(Channel),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Channel {
    Reasoning,
    Text,
    Call,
}

#[derive(Clone)]
pub(super) struct ChannelReader {
    separates_reasoning: bool,
    /// With none, nothing reads calls, and their arguments are text.
    tools: Option<Arc<[Signature]>>,
    state: State,
    held: String,
    /// For each channel, what goes before its next character: a line break, once it has had a message.
    joints: [Option<&'static str>; 3],
}

impl ChannelReader {
    pub(super) fn new(separates_reasoning: bool, tools: Option<Arc<[Signature]>>) -> Self {
        Self { separates_reasoning, tools, state: State::Start, held: String::new(), joints: [None; 3] }
    }

    /// Whether it looks for `token`.
    pub(super) fn reads(token: &str) -> bool {
        HEADERS.iter().chain(&ENDS).chain(&[BODY, CONSTRAIN]).any(|marker| *marker == token)
    }

    fn end_header(&mut self, is_last: bool, delta: &mut Delta) -> Result<Channel, Wait> {
        let is_whole = self.held.ends_with(BODY);
        if !is_whole && !is_last && self.held.len() <= MAX_MARKUP {
            return Err(Wait);
        }
        let words = || self.held.split(|it: char| it.is_whitespace() || "<|>".contains(it));
        if !is_whole {
            if !words().all(|word| WORDS.iter().any(|known| known.starts_with(word))) {
                delta.text += &self.held;
            }
            return Ok(Channel::Text);
        }
        let called =
            words().find_map(|word| word.strip_prefix("to=")).zip(self.tools.as_ref()).and_then(|(to, tools)| {
                to.strip_prefix("functions.").or(tools.iter().any(|tool| tool.name == to).then_some(to))
            });
        if let Some(name) = called {
            delta.text.extend([CALL, name, BODY]);
            return Ok(Channel::Call);
        }
        let is_reasoning = self.separates_reasoning && words().any(|word| word == "analysis");
        let channel = if is_reasoning { Channel::Reasoning } else { Channel::Text };
        self.joints[channel as usize] = self.joints[channel as usize].and(Some("\n"));
        Ok(channel)
    }
}

impl Reader for ChannelReader {
    fn held(&mut self) -> &mut String {
        &mut self.held
    }

    fn step(&mut self, is_last: bool, delta: &mut Delta) -> Result<(), Wait> {
        let unread = Unread { text: &self.held, is_last };
        let first = unread.text.chars().next().ok_or(Wait)?;
        let (length, state) = match self.state {
            State::Start if unread.next(&["to="])?.is_some() => (0, State::Header),
            State::Start => (0, State::Body(Channel::Text)),
            State::Header => (self.held.len(), State::Body(self.end_header(is_last, delta)?)),
            State::Body(_) if unread.at(&HEADERS)?.is_some() => (0, State::Header),
            State::Body(channel) => match unread.at(&ENDS)? {
                Some(end) => (end.length, State::Body(Channel::Text)),
                None => {
                    let part = if channel == Channel::Reasoning { &mut delta.reasoning } else { &mut delta.text };
                    *part += self.joints[channel as usize].replace("").unwrap_or_default();
                    part.push(first);
                    (first.len_utf8(), self.state)
                }
            },
        };
        self.held.drain(..length);
        self.state = state;
        Ok(())
    }
}
