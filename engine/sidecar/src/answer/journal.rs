//! What another replica needs to go on with a stream: the worker's events that the client has been sent.
//!
//! It puts them through its own writer and reply, and sends nothing of that. So stop strings, tool calls and every
//! dialect's state come to where they were, with no code of their own.
//!
//! The first line has the nonce, and a digest of the weights and the prompts. Each entry after it is a choice's number
//! and then its events: a token's id, or else JSON. A `.` ends the choice.

use std::collections::HashMap;
use std::fmt::Write;

use plimsoll_plan::{Bytes, RequestBudget};
use plimsoll_protocol::{Event, Finish, Scored, TokenId};

use crate::error::ApiError;
use crate::request::{MAX_CHOICES, Nonce};

const END: &str = ".";
/// A token with all its alternatives.
const MAX_ITEM: usize = 1024;

/// That of a request from a gateway. For a new stream it is empty.
pub(crate) struct Journal {
    pub nonce: Nonce,
    pub(super) digest: Option<u128>,
    pub(super) choices: HashMap<usize, Replay>,
}

/// The events that one choice has had elsewhere.
#[derive(Default)]
pub(super) struct Replay {
    pub tokens: Vec<TokenId>,
    pub is_finished: bool,
    logprobs: usize,
    /// Each with a space after it.
    items: String,
    read: usize,
}

impl Journal {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        if bytes.is_empty() {
            return Ok(Self { nonce: Nonce::new(), digest: None, choices: HashMap::new() });
        }
        str::from_utf8(bytes).ok().and_then(Self::of_text).ok_or(ApiError::CannotResume("its journal cannot be read"))
    }

    fn of_text(text: &str) -> Option<Self> {
        let mut lines = text.lines().map(|line| line.split(' '));
        let (mut head, hex) = (lines.next()?, |word| u128::from_str_radix(word, 16).ok());
        let nonce = Nonce { bits: hex(head.next()?)?, created: head.next()?.parse().ok()? };
        let mut journal = Self { nonce, digest: Some(hex(head.next()?)?), choices: HashMap::new() };
        for mut words in lines {
            let choice = words.next()?.parse().ok().filter(|&choice| choice < MAX_CHOICES)?;
            let replay = journal.choices.entry(choice).or_default();
            words.try_for_each(|item| replay.push(item))?;
        }
        Some(journal)
    }

    pub(crate) fn first_line(&self) -> String {
        format!("{:x} {} {:x}", self.nonce.bits, self.nonce.created, self.digest.unwrap_or_default())
    }

    /// The memory that it holds.
    pub(super) fn held(&self) -> Bytes {
        let size =
            |it: &Replay| size_of::<Replay>() + it.items.capacity() + it.tokens.capacity() * size_of::<TokenId>();
        Bytes(self.choices.values().map(size).sum::<usize>() as u64)
    }

    /// What its choices would have paid here for their output so far.
    pub(super) fn output(&self) -> Bytes {
        let cost = |replay: &Replay| {
            let tokens = if replay.is_finished { 0 } else { replay.tokens.len() };
            RequestBudget::OUTPUT_PER_TOKEN * tokens + RequestBudget::OUTPUT_PER_LOGPROB * replay.logprobs
        };
        self.choices.values().map(cost).sum()
    }
}

impl Replay {
    fn push(&mut self, item: &str) -> Option<()> {
        if std::mem::replace(&mut self.is_finished, item == END) {
            return None;
        }
        if item != END {
            let event = event_of(item)?;
            if let Event::Prompt(scored) | Event::Output(scored) = &event {
                self.logprobs += usize::from(scored.logprob.is_some()) + scored.top.len();
            }
            self.tokens.extend(if let Event::Output(scored) = event { Some(scored.token) } else { None });
            self.items.extend([item, " "]);
        }
        Some(())
    }

    pub(super) fn has_begun(&self) -> bool {
        !self.items.is_empty()
    }

    /// Whether the event that was last read ended the choice.
    pub(super) fn has_ended(&self) -> bool {
        self.is_finished && self.read == self.items.len()
    }

    pub(super) fn next_event(&mut self) -> Option<Event> {
        let (item, _) = self.items[self.read..].split_once(' ')?;
        self.read += item.len() + 1;
        event_of(item)
    }
}

fn event_of(item: &str) -> Option<Event> {
    if let Ok(token) = item.parse() {
        return Some(Event::Output(Scored { token, logprob: None, top: Vec::new() }));
    }
    serde_json::from_str(Some(item).filter(|item| item.len() <= MAX_ITEM)?).ok().filter(|event| match event {
        Event::Started { .. } | Event::Prompt(_) | Event::Output(_) => true,
        Event::Finished(finish) => matches!(finish, Finish::Length | Finish::StopToken | Finish::Matched),
        Event::Pooled(_) => false,
    })
}

/// Writes the entry of a choice's next delta.
pub(super) struct Recorder {
    /// Only a cumulative stream sends log probabilities again.
    pub keeps_scores: bool,
    pub items: String,
}

impl Recorder {
    pub(super) fn note(&mut self, event: &Event) {
        _ = match event {
            Event::Prompt(_) if !self.keeps_scores => return,
            Event::Output(it) if !self.keeps_scores || it.logprob.is_none() => write!(self.items, " {}", it.token),
            event => write!(self.items, " {}", serde_json::to_string(event).expect("it has no map")),
        };
    }

    pub(super) fn take_entry(&mut self, choice: usize, is_last: bool) -> String {
        let items = std::mem::take(&mut self.items);
        if is_last { format!("{choice}{items} {END}") } else { format!("{choice}{items}") }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_plan::Tokens;

    use super::*;

    #[test]
    fn a_choices_events_come_back_as_they_were() {
        let scored = |token| Scored { token, logprob: Some(-0.123_456_79), top: vec![(u32::MAX, f32::MIN); 20] };
        let events = [Event::Started { cached: Tokens(16) }, Event::Prompt(scored(1)), Event::Output(scored(2))];
        let mut recorder = Recorder { keeps_scores: true, items: String::new() };
        events.iter().for_each(|event| recorder.note(event));
        let new = Journal::parse(b"").unwrap();
        let text = format!("{}\n0 7\n{}\n0 8\n", new.first_line(), recorder.take_entry(3, true));

        let mut read = Journal::parse(text.as_bytes()).unwrap();
        assert_eq!((read.nonce, &read.choices[&0].tokens), (new.nonce, &vec![7, 8]));
        let replay = read.choices.get_mut(&3).unwrap();
        assert!(std::iter::from_fn(|| replay.next_event()).eq(events) && replay.has_ended());
    }

    #[test]
    fn anything_else_is_refused() {
        for entries in
            ["x 1", "0 x", "0 1 . 2", "0  1", "16384 1", r#"0 {"Pooled":[1]}"#, r#"0 {"Finished":"NotFinite"}"#]
        {
            assert!(Journal::parse(format!("1 2 3\n{entries}").as_bytes()).is_err(), "{entries}");
        }
    }
}
