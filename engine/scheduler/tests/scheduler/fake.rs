//! A back end with no arithmetic that is as easy to upset as a real one.
//!
//! It caches each token where the block table says, and predicts from a hash of the context that it reads back.
//! A block that is wrongly shared, freed or reused therefore changes the output.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use plimsoll_plan::{BLOCK_TOKENS, Limits, Tokens};
use plimsoll_protocol::{Failure, TokenId};
use plimsoll_scheduler::{Backend, Choice, Reading, Steering, Step};

pub const VOCAB: usize = 50;
/// With this seed or a greater one, the output goes round three tokens, but for a slip now and then.
pub const REPETITIVE_SEED: u64 = 2;

pub struct FakeBackend {
    limits: Limits,
    /// For each slot, a hash of its token and all before it, as a real key depends on them all.
    cache: Vec<u64>,
    pub runs_ahead: bool,
    /// The readings of the latest step.
    latest: Vec<Reading>,
    pub rows_run: usize,
    pub longest_draft: usize,
    /// The distinct blocks in the tables of the latest step.
    pub blocks_seen: usize,
    /// How many sequences drew a token in it.
    pub draws: usize,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One of the tokens that steering leaves highest, all being equal before it.
fn draw(random: u64, steering: Option<&Steering>) -> TokenId {
    let mut logits = [0.0; VOCAB];
    steering.iter().flat_map(|steering| steering.additions()).for_each(|(token, bias)| logits[token as usize] += bias);
    let mask = steering.and_then(|steering| steering.mask.as_ref());
    let allowed = (0..).zip(logits).filter(|&(token, _)| mask.is_none_or(|mask| mask.contains(token)));
    let most = allowed.clone().map(|(_, logit)| logit).fold(f32::MIN, f32::max);
    let best: Vec<TokenId> = allowed.filter(|&(_, logit)| logit == most).map(|(token, _)| token).collect();
    best[(random % best.len() as u64) as usize]
}

impl FakeBackend {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            cache: vec![0; limits.kv_tokens.blocks().tokens().0],
            runs_ahead: false,
            latest: Vec::new(),
            rows_run: 0,
            longest_draft: 0,
            blocks_seen: 0,
            draws: 0,
        }
    }

    fn slot(table: &[u32], position: usize) -> usize {
        table[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
    }

    fn context(&self, table: &[u32], length: usize) -> u64 {
        (0..length).fold(0, |sum, position| self.cache[Self::slot(table, position)].wrapping_add(sum))
    }
}

impl Backend for FakeBackend {
    fn run(&mut self, step: &Step, readings: &mut [Reading]) -> Result<(), Failure> {
        assert!(Tokens(step.tokens.len()) <= self.limits.max_step_tokens);
        assert!(step.chunks.len() <= self.limits.max_sequences);
        assert!(step.chunks.iter().all(|chunk| !chunk.rows.is_empty()));
        assert!(self.runs_ahead || step.carried.is_empty());
        let drafts = step.chunks.iter().map(|chunk| step.draft(chunk).len());
        assert_eq!(drafts.clone().sum::<usize>(), step.drafted, "a prompt shares a step with drafts");
        self.longest_draft = drafts.fold(self.longest_draft, usize::max);
        let mut tokens = step.tokens.clone();
        step.carried.iter().for_each(|carried| tokens[carried.row] = self.latest[carried.readout].token.unwrap());
        let earlier = std::mem::replace(&mut self.latest, vec![Reading::default(); step.readouts.len()]);
        self.rows_run += step.tokens.len();
        self.blocks_seen = step.blocks.iter().collect::<HashSet<_>>().len();
        self.draws = step.readouts.iter().filter(|readout| matches!(readout.choice, Choice::Sample { .. })).count();

        for (row, token) in tokens.iter().enumerate() {
            let (chunk, position) = step.locate(row);
            assert!(Tokens(position) < self.limits.max_context);
            let table = step.table(chunk);
            let written = table[position / BLOCK_TOKENS];
            assert_eq!(step.blocks.iter().filter(|&&block| block == written).count(), 1, "a shared block was written");
            self.cache[Self::slot(table, position)] = hash((self.context(table, position), token));
        }
        for (index, readout) in step.readouts.iter().enumerate() {
            let (chunk, position) = step.locate(readout.row);
            let context = self.context(step.table(chunk), position + 1);
            let reading = &mut self.latest[index];
            reading.logprob = -((context % 1000) as f32);
            reading.token = Some(match readout.choice {
                Choice::Given(token) => token,
                Choice::Sample { uniform, sampling, .. } => {
                    let random = hash((context, uniform.to_bits()));
                    let repeats = sampling.seed >= REPETITIVE_SEED && !random.is_multiple_of(13);
                    let next_in_turn = u64::from(tokens[readout.row] + 1) % 3;
                    draw(if repeats { next_in_turn } else { random }, step.steering_of(readout.row))
                }
            });
        }
        readings.copy_from_slice(if self.runs_ahead { &earlier } else { &self.latest });
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }
}
