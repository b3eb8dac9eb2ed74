//! One request's tokens, and how far the model has got with them.

mod draft;
mod guided;
mod results;

use std::sync::Arc;

use plimsoll_model::Slots;
use plimsoll_plan::{Blocks, Tokens};
use plimsoll_protocol::{Adapter, Constraint, Event, Generation, Owner, RequestId, Sampling, TokenId};

use crate::drafts::Lookup;
use crate::groups::{Counts, Pools, Tables};
use crate::logits_processor::LogitsRules;
use crate::random::uniform;
use crate::{Carried, Chunk, SampleRequest, Step, TokenSource};

/// What a sequence that may stop at any token is expected to generate, until it has generated more.
pub(crate) const SHORT_OUTPUT: usize = 64;
/// A sequence that has computed tokens again keeps its place for a step for each so many, so that it is worth doing.
const REDONE_PER_STEP: usize = 64;

pub(crate) struct Sequence {
    pub id: RequestId,
    pub owner: Owner,
    /// Its id, or the one that it had before it was resumed.
    pub first_id: RequestId,
    pub adapter: Option<Arc<Adapter>>,
    /// Those of its adapter, while it runs.
    pub slots: Slots,
    /// Whether its prompt is pooled.
    is_pooled: bool,
    second_text: Option<usize>,
    /// The latest step that it sat out.
    pub last_missed: u64,
    /// The most tokens that it has ever had computed.
    furthest: usize,
    /// The steps that take it further, before it can be pre-empted for another's share.
    grace: usize,
    /// Its constraint while the guide follows that, and how many times the guide has been made to forget it.
    followed: Option<Box<Constraint>>,
    closings: u16,
    /// The most tokens that it can come to.
    longest: Tokens,
    /// The prompt, then the output so far.
    tokens: Vec<TokenId>,
    prompt_length: usize,
    sampling: Sampling,
    pub rules: LogitsRules,
    /// Whether its latest row has gone into a step ahead of its mask.
    pub awaits_mask: bool,
    /// What its biases and its constraint count for among the open tokens.
    logits_processor_tokens: Tokens,
    logprobs: Option<usize>,
    /// The position of the next token to sample. A pre-emption does not move it, so nothing is reported twice.
    next_sample_position: usize,
    /// The position of the next token to report. It trails `next_sample_position` by what is in flight.
    next_report: usize,
    /// The sample request, in the latest step that it joined, that samples its next token.
    last_sample: usize,
    has_started: bool,
    /// How many tokens have their keys and values in `tables`, once the steps in flight have run.
    computed: usize,
    tables: Tables,
    lookup: Lookup,
    /// How many draft tokens it adds to the step being made.
    draft: usize,
}

impl Sequence {
    pub(crate) fn new(id: RequestId, generation: Generation, vocab: usize, is_pooled: bool) -> Self {
        let (longest, logits_processor_tokens) = (generation.longest(), generation.logits_processor_tokens());
        let Generation { prompt: mut tokens, resumed, sampling, stop_tokens, logprobs, score_prompt, .. } = generation;
        let prompt_length = tokens.len();
        tokens.extend(resumed);
        let earliest_stop = prompt_length + generation.min_tokens.0;
        let constraint = generation.constraint.filter(|_| longest.0 > prompt_length);
        let first_sample_position = if score_prompt { 1 } else { tokens.len() };
        Self {
            id,
            owner: generation.owner,
            first_id: generation.first_id.unwrap_or(id),
            adapter: generation.adapter,
            slots: Slots::default(),
            is_pooled,
            second_text: generation.second_text,
            last_missed: 0,
            furthest: 0,
            grace: 0,
            followed: None,
            closings: 0,
            longest,
            tokens,
            prompt_length,
            sampling,
            rules: LogitsRules::new(generation.logit_bias, stop_tokens, earliest_stop, constraint),
            awaits_mask: false,
            logits_processor_tokens,
            logprobs: logprobs.map(|alternatives| alternatives.min(vocab)),
            next_sample_position: first_sample_position,
            next_report: first_sample_position,
            last_sample: 0,
            has_started: false,
            computed: 0,
            tables: Tables::new(generation.cache_scope),
            lookup: Lookup::new(id),
            draft: 0,
        }
    }

    /// How many of the open tokens are its own.
    pub(crate) fn size(&self) -> usize {
        self.tokens.len() + self.logits_processor_tokens.0
    }

    /// Logits come only from rows that run, so the cache cannot stand in for the row before the next sample request.
    fn reusable(&self) -> usize {
        self.next_sample_position - 1
    }

    /// How many more blocks must be free before it can be admitted.
    pub(crate) fn blocks_lacking(&self, pools: &Pools) -> Counts {
        self.tables.lacking(pools, &self.tokens[..self.reusable()], self.length())
    }

    /// How many more blocks it can take in the next `steps`.
    pub(crate) fn growth(&self, pools: &Pools, steps: usize) -> Counts {
        pools.needs(self.length() + self.output_left().min(steps)).minus(pools.needs(self.length()))
    }

    /// How many blocks its release would free.
    pub(crate) fn own_blocks(&self, pools: &Pools) -> Counts {
        self.tables.own(pools)
    }

    /// Takes blocks for all the tokens so far, of which it must lack none: a prefill that has begun never waits for room.
    pub(crate) fn admit(&mut self, pools: &mut Pools, grace: usize) {
        let reusable = &self.tokens[..self.reusable()];
        self.computed = self.tables.reuse(pools, reusable, self.longest);
        self.grace = grace + self.furthest.saturating_sub(self.computed) / REDONE_PER_STEP;
        self.grow(pools);
    }

    /// The event that says it has begun, the first time that it is admitted.
    pub(crate) fn announce(&mut self) -> Option<Event> {
        let is_first = !std::mem::replace(&mut self.has_started, true);
        is_first.then_some(Event::Started { cached: Tokens(self.computed) })
    }

    /// Frees what has left the window, and the copy of the state that it has started from.
    pub(crate) fn slide(&mut self, pools: &mut Pools) {
        self.tables.slide(pools, &self.tokens[..self.computed.min(self.tokens.len())]);
    }

    /// Takes the blocks that its next rows need, if they are free.
    pub(crate) fn grow(&mut self, pools: &mut Pools) -> bool {
        self.tables.grow(pools, self.length())
    }

    /// Gives up its blocks. If it runs again, it recomputes what the prefix cache has lost by then.
    pub(crate) fn release(&mut self, pools: &mut Pools) {
        self.tables.release(pools);
        self.computed = 0;
    }

    /// Its tokens so far, with the one that a step in flight may be sampling.
    pub(crate) fn length(&self) -> usize {
        self.tokens.len().max(self.next_sample_position)
    }

    pub(crate) fn blocks_needed(&self) -> Blocks {
        Tokens(self.length()).blocks()
    }

    /// Whether all of its work is in flight already.
    pub(crate) fn is_fully_scheduled(&self) -> bool {
        self.next_sample_position == self.longest.0
            && (self.longest.0 > self.prompt_length || self.computed == self.prompt_length)
    }

    /// How many rows it could give the next step. The last samples a token, and so waits for a mask that is late.
    pub(crate) fn rows_ready(&self) -> usize {
        let ready = self.length() - usize::from(!(self.rules.can_sample() || self.rules.is_sampling()));
        if self.is_fully_scheduled() { 0 } else { ready.saturating_sub(self.computed) }
    }

    pub(crate) fn output(&self) -> usize {
        self.length() - self.prompt_length
    }

    pub(crate) fn output_left(&self) -> usize {
        self.longest.0 - self.length()
    }

    pub(crate) fn runs_to_its_limit(&self) -> bool {
        !self.rules.has_stop_tokens()
    }

    /// How many more tokens it is likely to generate. One that may stop is taken to be half way there.
    pub(crate) fn expected_output(&self) -> usize {
        let likely = self.output().max(SHORT_OUTPUT);
        if self.runs_to_its_limit() { self.output_left() } else { self.output_left().min(likely) }
    }

    pub(crate) fn has_adapter(&self, adapter: &Adapter) -> bool {
        self.adapter.as_ref().is_some_and(|own| own.fingerprint == adapter.fingerprint)
    }

    /// Whether it has yet to get back to where it was pre-empted.
    pub(crate) fn is_recomputing(&self) -> bool {
        self.computed < self.furthest
    }

    pub(crate) fn has_grace(&self) -> bool {
        self.grace > 0
    }

    /// Adds `rows` of those that it has ready to `step`, and its draft.
    pub(crate) fn join(&mut self, step: &mut Step, rows: Tokens, pools: &mut Pools) {
        let (first_row, start) = (step.tokens.len(), self.computed);
        let end = start + rows.0;
        if end > self.furthest {
            (self.furthest, self.grace) = (end, self.grace.saturating_sub(1));
        }
        step.tokens.extend(&self.tokens[start..end.min(self.tokens.len())]);
        if end > self.tokens.len() {
            step.carried.push(Carried { row: step.tokens.len(), sample_request: self.last_sample });
            step.tokens.push(0);
        }
        let draft = std::mem::take(&mut self.draft);
        if draft > 0 {
            step.tokens.extend(self.draft_tokens().take(draft).map(|(token, _)| token));
            step.drafted += draft;
        }
        let end = end + draft;
        let (tables, state) = (self.tables.add_to(step, end), self.tables.advance_state(pools, start..end));
        let (rows, adapter, second_text) = (first_row..step.tokens.len(), self.slots, self.second_text);
        if self.is_pooled && end == self.prompt_length {
            step.sample_requests.push(SampleRequest {
                row: rows.end - 1,
                choice: TokenSource::Given(0),
                logprobs: None,
            });
        }
        step.chunks.push(Chunk { rows, position: start, tables, state, adapter, second_text });

        // The row of one position predicts the token at the next.
        let Self { sampling, prompt_length, logprobs, .. } = *self;
        for position in self.next_sample_position..self.longest.0.min(end + 1) {
            let choice = match self.tokens.get(position) {
                Some(&token) => TokenSource::Given(token),
                None => {
                    self.awaits_mask = self.rules.is_sampling();
                    match self.awaits_mask {
                        true => step.defers_sampling = true,
                        false => step
                            .logits_processors
                            .extend(self.rules.processor_for(step.sample_requests.len(), position)),
                    }
                    TokenSource::Sample { sampling, uniform: uniform(sampling.seed, position), prompt_length }
                }
            };
            (self.last_sample, self.next_sample_position) = (step.sample_requests.len(), position + 1);
            step.sample_requests.push(SampleRequest { row: first_row + position - 1 - start, choice, logprobs });
        }
        self.computed = end;
    }
}
