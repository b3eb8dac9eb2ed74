//! Turns the events of one choice into its pieces: what text each token adds, and whether the choice ends with it.

use std::sync::Arc;

use plimsoll_checkpoint::Detokenizer;
use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Finish, Scored, TokenId};

use super::job::Job;
use crate::error::ApiError;
use crate::text::markup::Splitter;
use crate::text::{Ending, Piece, Placed, StopStrings, TextModel, Usage};

pub(super) struct Writer {
    job: Arc<Job>,
    model: Arc<TextModel>,
    /// The next piece, as far as it is known.
    piece: Piece,
    next_to_score: usize,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
    splitter: Splitter,
    /// Characters so far, held back or not.
    offset: usize,
}

impl Writer {
    pub(super) fn new(choice: usize, job: Arc<Job>, model: Arc<TextModel>) -> Self {
        let offsets = job.echo.offsets.iter().map(|&offset| offset as usize).chain(std::iter::repeat(0));
        let place = |(&token, offset)| Placed { scored: Scored { token, logprob: None, top: Vec::new() }, offset };
        let listed = if job.settings.opens_with_prompt() { &job.prompt[..] } else { &[] };
        let piece = Piece {
            choice,
            is_first: true,
            echo: job.echo.text.clone(),
            prompt: listed.iter().zip(offsets).map(place).collect(),
            usage: Usage { prompt: Tokens(job.prompt.len()), ..Usage::default() },
            ..Piece::default()
        };
        Self {
            offset: piece.echo.chars().count(),
            piece,
            next_to_score: 1,
            detokenizer: job.detokenizer.clone(),
            stop_strings: job.settings.stop_strings.clone(),
            splitter: job.settings.splitter.clone(),
            job,
            model,
        }
    }

    /// The piece that `event` completes, if any.
    pub(super) fn absorb(&mut self, event: Event) -> Result<Option<Piece>, ApiError> {
        match event {
            Event::Started { cached } => self.piece.usage.cached = cached,
            Event::Prompt(mut scored) => {
                scored.top.truncate(self.job.settings.prompt_logprobs.unwrap_or(0));
                if let Some(placed) = self.piece.prompt.get_mut(self.next_to_score) {
                    placed.scored = scored;
                }
                self.next_to_score += 1;
            }
            Event::Output(scored) => return Ok(Some(self.write(scored))),
            // The last token ends a choice, so either none was asked for, or a smaller plan has cut it short.
            Event::Finished(Finish::Length | Finish::StopToken) => {
                return Ok(Some(self.give(String::new(), Some(Ending::Length))));
            }
            Event::Finished(Finish::Matched) => return Ok(Some(self.give(String::new(), Some(Ending::Matched)))),
            Event::Finished(Finish::ConstraintFailed(problem)) => return Err(ApiError::ConstraintFailed(problem)),
            Event::Finished(Finish::GuideUnavailable(problem)) => return Err(ApiError::NotReady(problem)),
            Event::Finished(Finish::Refused(refusal)) => return Err(refusal.into()),
            Event::Finished(Finish::NotFinite) => {
                return Err(ApiError::Internal("the model's logits for this request are not finite numbers".into()));
            }
        }
        Ok(None)
    }

    /// A stop token is counted and scored, but has no text unless the request keeps it.
    fn write(&mut self, mut scored: Scored) -> Piece {
        let (settings, tokenizer, token) = (&self.job.settings, &self.model.tokenizer, scored.token);
        let stop = self.stop_at(token);
        let is_marker = || self.splitter.markers().any(|marker| tokenizer.id_of(marker) == Some(token));
        let is_skipped = settings.skip_special_tokens && tokenizer.is_special(token) && !is_marker();
        let is_hidden = is_skipped || (stop.is_some() && !settings.keep_stop);
        let text = if is_hidden { String::new() } else { self.detokenizer.push(tokenizer, token) };

        scored.top.truncate(settings.logprobs.unwrap_or(0));
        self.piece.tokens = vec![Placed { scored, offset: self.offset }];
        self.piece.usage.output.0 += 1;
        self.give(text, stop.or((self.piece.usage.output == self.job.max_tokens).then_some(Ending::Length)))
    }

    fn stop_at(&self, token: TokenId) -> Option<Ending> {
        let settings = &self.job.settings;
        let is_eos = !settings.ignore_eos && self.model.eos_tokens.contains(&token);
        is_eos
            .then_some(Ending::Eos(token))
            .or(settings.stop_tokens.contains(&token).then_some(Ending::StopToken(token)))
    }

    /// Completes the piece. With an `ending`, all that was held back goes into it.
    fn give(&mut self, mut text: String, ending: Option<Ending>) -> Piece {
        if ending.is_some() {
            text += &self.detokenizer.finish(&self.model.tokenizer);
        }
        self.offset += text.chars().count();
        let next = Piece { choice: self.piece.choice, usage: self.piece.usage, ..Piece::default() };
        let mut piece = std::mem::replace(&mut self.piece, next);
        let matched = if piece.usage.output > self.job.settings.min_tokens {
            self.stop_strings.pass(&text, ending.is_some(), self.job.settings.keep_stop, &mut piece.text)
        } else {
            piece.text = text;
            None
        };
        piece.ending = matched.map(Ending::StopString).or(ending);
        self.splitter.split(&mut piece);
        piece
    }
}
