//! A back end with no arithmetic that is as easy to upset as a real one.
//!
//! It caches each token where the block table says, and predicts from a hash of the context that it reads back.
//! A block that is wrongly shared, freed or reused therefore changes the output.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use plimsoll_model::CacheGroup::{self, Paged, Window};
use plimsoll_plan::{BLOCK_TOKENS, Limits, Tokens};
use plimsoll_protocol::{Failure, TokenId};
use plimsoll_scheduler::{Backend, Chunk, LogitsProcessor, SampleOutput, SampleRequest, Step, TokenSource};

pub const VOCAB: usize = 50;
/// With this seed or a greater one, the output goes round three tokens, but for a slip now and then.
pub const REPETITIVE_SEED: u64 = 2;

pub struct FakeBackend {
    pub limits: Limits,
    /// For each slot of each group, a hash of its token and all before it, as a real key depends on them all.
    cache: [Vec<u64>; 2],
    /// For each slot of the state, a hash of all the tokens that it has been taken through.
    states: Vec<u64>,
    pub runs_ahead: bool,
    /// The outputs of the latest step.
    latest: Vec<SampleOutput>,
    /// The context and the token of each sample request of a step whose sampling is yet to come.
    unsampled: Option<Vec<(u64, TokenId)>>,
    /// The calls that gave it no step, so that a device would have fallen idle.
    pub stalls: usize,
    pub rows_run: usize,
    pub longest_draft: usize,
    /// The distinct blocks in the paged tables of the latest step.
    pub blocks_seen: usize,
    /// How many sequences sampled a token in it.
    pub samples: usize,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One of the tokens that the logits processor leaves highest, all being equal before it.
fn sample_token(random: u64, logits_processor: Option<&LogitsProcessor>) -> TokenId {
    let mut logits = [0.0; VOCAB];
    logits_processor
        .iter()
        .flat_map(|logits_processor| logits_processor.additions())
        .for_each(|(token, bias)| logits[token as usize] += bias);
    let mask = logits_processor.and_then(|logits_processor| logits_processor.mask.as_ref());
    let allowed = (0..).zip(logits).filter(|&(token, _)| mask.is_none_or(|mask| mask.contains(token)));
    let most = allowed.clone().map(|(_, logit)| logit).fold(f32::MIN, f32::max);
    let best: Vec<TokenId> = allowed.filter(|&(_, logit)| logit == most).map(|(token, _)| token).collect();
    best[(random % best.len() as u64) as usize]
}

impl FakeBackend {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            cache: [limits.kv_tokens, limits.window.map_or(Tokens(0), |it| it.kv_tokens)]
                .map(|size| vec![0; size.blocks().tokens().0]),
            states: vec![0; limits.state_slots],
            runs_ahead: false,
            latest: Vec::new(),
            unsampled: None,
            stalls: 0,
            rows_run: 0,
            longest_draft: 0,
            blocks_seen: 0,
            samples: 0,
        }
    }

    /// The first position that a query at `position` sees in each group.
    fn seen(&self, position: usize) -> impl Iterator<Item = (CacheGroup, usize)> + use<> {
        let window = self.limits.window.map(|window| (Window, (position + 1).saturating_sub(window.length.0)));
        [(Paged, 0)].into_iter().chain(window)
    }

    /// Takes each chunk's state through its `tokens`, and returns the state after each row.
    fn recur(&mut self, step: &Step, tokens: &[TokenId]) -> Vec<u64> {
        let mut after = vec![0; tokens.len()];
        let written =
            |chunk: &Chunk| chunk.state.copies.into_iter().flatten().chain([(chunk.rows.len(), chunk.state.to)]);
        for chunk in step.chunks.iter().filter(|_| self.limits.state_slots > 0) {
            assert_eq!(chunk.state.from.is_none(), chunk.position == 0);
            let mut state = chunk.state.from.map_or(0, |slot| self.states[slot as usize]);
            for row in chunk.rows.clone() {
                state = hash((state, tokens[row]));
                after[row] = state;
            }
            for (rows, slot) in written(chunk) {
                let uses = |other: &&Chunk| other.state.from == Some(slot) || written(other).any(|it| it.1 == slot);
                assert_eq!(step.chunks.iter().filter(uses).count(), 1, "a shared slot was written");
                self.states[slot as usize] = after[chunk.rows.start + rows - 1];
            }
        }
        after
    }

    /// A sum of all that a query at `position` sees before `end`.
    fn context(&self, step: &Step, chunk: &Chunk, position: usize, end: usize) -> u64 {
        let slots = self.seen(position).flat_map(|(group, first)| (first..end).map(move |at| (group, at)));
        slots.fold(0, |sum, (group, at)| self.cache[group as usize][step.slot(chunk, group, at)].wrapping_add(sum))
    }
}

impl Backend for FakeBackend {
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        assert!(Tokens(step.tokens.len()) <= self.limits.max_step_tokens);
        assert!(step.chunks.len() <= self.limits.max_sequences);
        assert!(step.chunks.iter().all(|chunk| !chunk.rows.is_empty()));
        assert!(self.runs_ahead || step.carried.is_empty() && !step.defers_sampling);
        assert!(self.unsampled.is_none(), "the step before was not sampled");
        self.stalls += usize::from(step.tokens.is_empty());
        let drafts = step.chunks.iter().map(|chunk| step.draft(chunk).len());
        assert_eq!(drafts.clone().sum::<usize>(), step.drafted, "a prompt shares a step with drafts");
        self.longest_draft = drafts.fold(self.longest_draft, usize::max);
        let mut tokens = step.tokens.clone();
        step.carried
            .iter()
            .for_each(|carried| tokens[carried.row] = self.latest[carried.sample_request].token.unwrap());
        let earlier = std::mem::replace(&mut self.latest, vec![SampleOutput::default(); step.sample_requests.len()]);
        self.rows_run += step.tokens.len();
        self.blocks_seen = step.chunks.iter().flat_map(|chunk| step.table(chunk, Paged)).collect::<HashSet<_>>().len();
        self.samples = step
            .sample_requests
            .iter()
            .filter(|sample_request| matches!(sample_request.choice, TokenSource::Sample { .. }))
            .count();

        let states = self.recur(step, &tokens);
        for (row, token) in tokens.iter().enumerate() {
            let (chunk, position) = step.locate(row);
            assert!(Tokens(position) < self.limits.max_context);
            let key = hash((self.context(step, chunk, position, position), token));
            for (index, (group, _)) in self.seen(position).enumerate() {
                let slot = step.slot(chunk, group, position);
                let held = step.chunks.iter().flat_map(|other| {
                    let first = self.seen(other.position).nth(index).unwrap().1;
                    &step.table(other, group)[first / BLOCK_TOKENS..]
                });
                assert_eq!(
                    held.filter(|&&block| block as usize == slot / BLOCK_TOKENS).count(),
                    1,
                    "a shared block was written"
                );
                self.cache[group as usize][slot] = key;
            }
        }
        let last_layer = step.sample_requests.iter().map(|&SampleRequest { row, .. }| {
            let (chunk, position) = step.locate(row);
            (self.context(step, chunk, position, position + 1) ^ states[row], tokens[row])
        });
        self.unsampled = Some(last_layer.collect());
        if !step.defers_sampling {
            self.sample(step)?;
        }
        outputs.copy_from_slice(if self.runs_ahead { &earlier } else { &self.latest });
        Ok(())
    }

    fn sample(&mut self, step: &Arc<Step>) -> Result<(), Failure> {
        let requests = step.sample_requests.iter().zip(self.unsampled.take().unwrap());
        for ((sample_request, (context, token)), output) in requests.zip(&mut self.latest) {
            output.logprob = -((context % 1000) as f32);
            output.token = Some(match sample_request.choice {
                TokenSource::Given(token) => token,
                TokenSource::Sample { uniform, sampling, .. } => {
                    let random = hash((context, uniform.to_bits()));
                    let repeats = sampling.seed >= REPETITIVE_SEED && !random.is_multiple_of(13);
                    let next_in_turn = u64::from(token + 1) % 3;
                    sample_token(
                        if repeats { next_in_turn } else { random },
                        step.logits_processor_of(sample_request.row),
                    )
                }
            });
        }
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }
}
