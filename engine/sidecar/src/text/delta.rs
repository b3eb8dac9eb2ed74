//! What dialects make their replies of.

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Scored, TokenId};

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    /// At one of the model's own end tokens.
    Eos(TokenId),
    /// At one of the request's stop tokens.
    StopToken(TokenId),
    StopString(String),
    /// Where its constraint allowed no more.
    Matched,
    /// At `max_tokens`, or at the end of the context.
    Length,
}

/// A token, and where its text starts in the choice, in characters. An echo counts.
pub(crate) struct Placed {
    pub scored: Scored,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub prompt: Tokens,
    pub cached: Tokens,
    pub output: Tokens,
    /// The output up to the end of its reasoning.
    pub reasoning: Tokens,
}

impl Usage {
    /// Its prompt, cached and output tokens.
    pub(crate) fn counts(self) -> [u64; 3] {
        [self.prompt, self.cached, self.output].map(|tokens| tokens.0 as u64)
    }
}

/// A part of one choice. Its text can lag behind its tokens, by part of a character or of a stop string.
#[derive(Default)]
pub(crate) struct Delta {
    pub choice: usize,
    pub is_first: bool,
    /// Whether another replica has sent it already.
    pub is_replayed: bool,
    /// The prompt's text, in the first delta of a choice that asked for it.
    pub echo: String,
    /// Likewise its tokens. The first has nothing before it, and so no score.
    pub prompt: Vec<Placed>,
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// Whether the choice has had any call so far.
    pub has_called: bool,
    pub tokens: Vec<Placed>,
    /// All that a model that pools gives.
    pub vector: Vec<f32>,
    pub finish: Option<FinishReason>,
    /// Of this choice so far.
    pub usage: Usage,
}

impl Delta {
    /// Adds the next delta of the same choice.
    pub(crate) fn append(&mut self, next: Self) {
        if next.is_first {
            *self = next;
            return;
        }
        self.text += &next.text;
        self.reasoning += &next.reasoning;
        next.calls.into_iter().for_each(|call| call.join(&mut self.calls));
        self.tokens.extend(next.tokens);
        self.is_replayed = next.is_replayed;
        (self.has_called, self.finish, self.usage) = (next.has_called, next.finish, next.usage);
        if self.finish.is_some() {
            // It may be kept for long, and has paid only for what it uses.
            self.tokens.shrink_to_fit();
        }
    }

    /// Whether it has more than tokens.
    pub(crate) fn has_content(&self) -> bool {
        !(self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty() && self.finish.is_none())
    }

    /// Its reasoning, text and calls, in the order that they came.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        let continued = self.calls.iter().take_while(|call| call.name.is_none()).count();
        let (earlier, new) = self.calls.split_at(continued);
        let reasoning = (!self.reasoning.is_empty()).then_some(Piece::Reasoning(&self.reasoning));
        let text = (!self.text.is_empty()).then_some(Piece::Text(&self.text));
        earlier.iter().map(Piece::Call).chain(reasoning).chain(text).chain(new.iter().map(Piece::Call))
    }

    pub(crate) fn echoed_text(&self) -> String {
        [&*self.echo, &self.text].concat()
    }

    pub(crate) fn token_ids(&self) -> impl Iterator<Item = TokenId> + Clone {
        self.tokens.iter().map(|placed| placed.scored.token)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Piece<'a> {
    Reasoning(&'a str),
    Text(&'a str),
    Call(&'a Call),
}

/// A tool call, or more of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    /// Among the calls of its choice.
    pub index: usize,
    /// Only its first part has it.
    pub name: Option<String>,
    pub arguments: String,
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
