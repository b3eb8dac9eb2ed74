//! Turns the worker's events for one request into pieces of text. A whole answer is its pieces joined, so streaming
//! cannot change it.

mod echo;
mod writer;

use std::sync::Arc;

pub(crate) use echo::Echo;
use plimsoll_checkpoint::Tokenizer;
use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Finish, Generation, Scored, TokenId};
pub(crate) use writer::Writer;

use crate::allowance::Allowance;
use crate::error::ApiError;
use crate::replica::Ticket;
use crate::worker::{Link, Subscription};

/// Why the output ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// At a stop token or a stop string.
    Stop,
    /// At `max_tokens`.
    Length,
}

/// A token, and where its text starts in the answer, in characters.
pub(crate) struct Placed {
    pub scored: Scored,
    pub offset: usize,
}

/// A part of an answer. Its text can lag behind its tokens, by part of a character or of a stop string.
#[derive(Default)]
pub(crate) struct Piece {
    pub text: String,
    pub tokens: Vec<Placed>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub prompt: Tokens,
    pub cached: Tokens,
    pub output: Tokens,
}

/// A request that the worker has. Dropping it cancels what is left.
pub(crate) struct Answer {
    /// The name that the model goes by in this answer.
    pub model_name: String,
    pub prompt: Vec<TokenId>,
    pub usage: Usage,
    /// Ahead of the ticket, so that the worker hears of a cancellation before its room is given to another.
    events: Option<Subscription>,
    link: Arc<Link>,
    writer: Writer,
    max_tokens: Tokens,
    pub ticket: Ticket,
}

impl Answer {
    pub(crate) fn start(
        link: Arc<Link>,
        generation: Generation,
        allowance: Allowance,
        writer: Writer,
        model_name: String,
        ticket: Ticket,
    ) -> Result<Self, ApiError> {
        let (prompt, max_tokens) = (generation.prompt.clone(), generation.max_tokens);
        let usage = Usage { prompt: Tokens(prompt.len()), ..Usage::default() };
        let events = Some(link.submit(generation, allowance)?);
        Ok(Self { model_name, prompt, usage, events, link, writer, max_tokens, ticket })
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.link.model.tokenizer
    }

    /// The next piece. The last has an ending or is an error, and then there is none.
    pub(crate) async fn next(&mut self) -> Option<Result<Piece, ApiError>> {
        let piece = loop {
            let event = self.events.as_mut()?.next().await;
            if let Some(piece) = event.and_then(|event| self.absorb(event)).transpose() {
                break piece;
            }
        };
        if !matches!(piece, Ok(Piece { ending: None, .. })) {
            self.events = None;
            self.ticket.record(self.usage, piece.as_ref().err());
        }
        Some(piece)
    }

    /// All the pieces that are left, as one.
    pub(crate) async fn whole(&mut self) -> Result<Piece, ApiError> {
        let mut whole = Piece::default();
        while let Some(Piece { text, tokens, ending }) = self.next().await.transpose()? {
            whole.text += &text;
            whole.tokens.extend(tokens);
            whole.ending = ending;
        }
        Ok(whole)
    }

    fn absorb(&mut self, event: Event) -> Result<Option<Piece>, ApiError> {
        let tokenizer = &self.link.model.tokenizer;
        match event {
            Event::Started { cached } => self.usage.cached = cached,
            Event::Prompt(scored) => self.writer.score_prompt(scored),
            Event::Output(scored) => {
                self.usage.output.0 += 1;
                return Ok(Some(self.writer.write(tokenizer, scored, self.usage.output == self.max_tokens)));
            }
            // The last token ends an answer, so this is reached only when none was asked for.
            Event::Finished(Finish::Length | Finish::StopToken | Finish::Matched) => {
                return Ok(Some(self.writer.end_empty()));
            }
            Event::Finished(Finish::Refused(refusal)) => return Err(refusal.into()),
            Event::Finished(Finish::ConstraintFailed(problem)) => return Err(ApiError::malformed(problem)),
            Event::Finished(Finish::NotFinite) => {
                return Err(ApiError::Internal("the model's logits for this request are not finite numbers".into()));
            }
        }
        Ok(None)
    }
}
