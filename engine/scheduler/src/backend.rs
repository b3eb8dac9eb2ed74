//! What a back end implements, and the data that goes with it.

use std::ops::Range;
use std::sync::Arc;

use plimsoll_model::{CacheGroup, LoraBlock, Slots};
use plimsoll_plan::{BLOCK_TOKENS, Bytes, Limits, MAX_TOP_LOGPROBS};
use plimsoll_protocol::{Failure, Reason, Sampling, TokenId};

use crate::LogitsProcessor;

/// An index into the blocks or the slots of one group of the cache.
pub type BlockId = u32;

/// Holds the weights and the KV cache, and runs steps.
pub trait Backend {
    /// Runs the step's tokens through the model, caches their keys and values, and answers each of its sample requests
    /// in the element of `outputs` with the same index. An error is fatal to the worker.
    ///
    /// A back end that [runs ahead](Self::runs_ahead) only starts `step`, which may be empty. It then waits for the
    /// step of the call before, and `outputs` are for that one.
    ///
    /// `step` is shared so that other threads can read it with no copy. They must drop it before a call succeeds,
    /// here and in [`Self::sample`], or the scheduler copies it after all.
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure>;

    /// Ends the step that was last started, which [defers its sampling](Step::defers_sampling). `step` is that one
    /// again, with all of its logits processors.
    fn sample(&mut self, _step: &Arc<Step>) -> Result<(), Failure> {
        Err(Failure::new(Reason::EngineError, "this back end does not run ahead"))
    }

    /// For a model that pools, the vectors of the step that the last [`Self::run`] answered: a row for each sample
    /// request. With them comes the pitch of the rows.
    fn pooled(&self) -> (&[f32], usize) {
        (&[], 0)
    }

    /// Puts a part of a LoRA adapter into its slot, once the steps that are queued have read what was there.
    fn write_adapter(&mut self, _block: LoraBlock) -> Result<(), Failure> {
        Err(Failure::new(Reason::EngineError, "this back end takes no adapters"))
    }

    /// Whether it works while the host does, so that each step should be queued before the one before it has ended.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// What is free on its device, or on the fullest of them. `None` if it has no memory but the host's.
    fn free_device_memory(&mut self) -> Result<Option<Bytes>, Failure> {
        Ok(None)
    }

    /// Nothing in the KV cache will be read before it is written again, so its host memory can be given back.
    fn discard_cache(&mut self) {}
}

/// One pass through the model. It is flat, so that it is reused from step to step and is cheap to copy to a device.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The input, a token a row.
    pub tokens: Vec<TokenId>,
    /// The rows whose token the step before is still sampling. Only a back end that runs ahead is given any.
    pub carried: Vec<Carried>,
    /// The sequences that the rows belong to, in the order of the rows.
    pub chunks: Vec<Chunk>,
    /// The block tables of all the chunks, one after another.
    pub blocks: Vec<BlockId>,
    /// The rows whose logits are wanted, in order. To a model that pools, the last rows of inputs.
    pub sample_requests: Vec<SampleRequest>,
    /// For the sample requests that have any, in order.
    pub logits_processors: Vec<LogitsProcessor>,
    /// How many rows are draft tokens. If any are, each chunk is one token and then its draft, with one logits processor.
    pub drafted: usize,
    /// Whether some masks depend on tokens that the step before is still sampling. Only the forward pass is then
    /// started, and [`Backend::sample`] follows. Only a back end that runs ahead is given such a step.
    pub defers_sampling: bool,
}

/// A row whose input is the token of one of the previous step's sample requests, in place of its entry in [`Step::tokens`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carried {
    /// The row in this step.
    pub row: usize,
    /// The index of the sample request in the previous step.
    pub sample_request: usize,
}

/// Consecutive tokens of one sequence: a part of its prompt, or its latest token and any draft tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    /// Its rows in the step.
    pub rows: Range<usize>,
    /// The position of its first token. The cache holds all the positions before that.
    pub position: usize,
    /// Where [`Step::blocks`] has its block table in each [`CacheGroup`], from position 0 to its last token.
    /// A window's table begins with entries that mean nothing, for the blocks that no query of the chunk sees.
    pub tables: [Range<usize>; 2],
    /// Its slots in the layers that keep a state, if there are any.
    pub state: StateSlots,
    /// The slots of its LoRA adapter.
    pub adapter: Slots,
    /// The position from which an encoder's tokens are of the second type.
    pub second_text: Option<usize>,
}

impl Chunk {
    /// The type of an encoder's token at `position`: 1 in the second text of a pair, or else 0.
    pub fn token_type(&self, position: usize) -> usize {
        usize::from(self.second_text.is_some_and(|start| position >= start))
    }
}

/// Where a chunk's state comes from, and where it goes. No other chunk of its step has a slot that it writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateSlots {
    /// The state before its first row. At position 0 that is zeros, and has no slot.
    pub from: Option<BlockId>,
    /// The state after its last row. It is often the same slot.
    pub to: BlockId,
    /// For the prefix cache: after how many of its rows the state is copied, and to which slot.
    pub copies: [Option<(usize, BlockId)>; 2],
}

/// What to take from the logits of one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SampleRequest {
    /// The row.
    pub row: usize,
    /// Which token.
    pub choice: TokenSource,
    /// How many alternatives to give with the token's log probability, or `None` for no log probabilities.
    pub logprobs: Option<usize>,
}

/// How a sample request comes by its token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenSource {
    /// It is known already, and only its score is wanted.
    Given(TokenId),
    /// It is sampled.
    Sample {
        /// From which distribution.
        sampling: Sampling,
        /// A number in `[0, 1)`, fixed by the seed and the position.
        uniform: f64,
        /// Where the output starts, for the penalties. The back end caches each position's token with its keys.
        prompt_length: usize,
    },
}

/// The answer to a [`SampleRequest`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SampleOutput {
    /// The token, or `None` if the logits were not finite.
    pub token: Option<TokenId>,
    /// Its log probability, if asked for.
    pub logprob: f32,
    /// As many of the likeliest tokens as were asked for, best first.
    pub top: [(TokenId, f32); MAX_TOP_LOGPROBS],
}

impl Step {
    /// An empty step with room for the largest that `limits` allow.
    pub(crate) fn with_room_for(limits: &Limits) -> Self {
        Self {
            tokens: Vec::with_capacity(limits.max_step_tokens.0),
            carried: Vec::with_capacity(limits.max_sequences),
            chunks: Vec::with_capacity(limits.max_sequences),
            blocks: Vec::with_capacity(limits.max_sequences * limits.table_blocks()),
            sample_requests: Vec::with_capacity(limits.max_step_tokens.0),
            logits_processors: Vec::with_capacity(limits.max_step_tokens.0),
            drafted: 0,
            defers_sampling: false,
        }
    }

    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.carried.clear();
        self.chunks.clear();
        self.blocks.clear();
        self.sample_requests.clear();
        self.logits_processors.clear();
        (self.drafted, self.defers_sampling) = (0, false);
    }

    /// The logits processor for `row`, if it has one.
    pub fn logits_processor_of(&self, row: usize) -> Option<&LogitsProcessor> {
        let place = self
            .logits_processors
            .binary_search_by_key(&row, |logits_processor| self.sample_requests[logits_processor.sample_request].row);
        place.ok().map(|place| &self.logits_processors[place])
    }

    /// The tokens of `chunk` that are draft tokens.
    pub fn draft(&self, chunk: &Chunk) -> &[TokenId] {
        if self.drafted > 0 { &self.tokens[chunk.rows.start + 1..chunk.rows.end] } else { &[] }
    }

    /// A block table of `chunk`.
    pub fn table(&self, chunk: &Chunk, group: CacheGroup) -> &[BlockId] {
        &self.blocks[chunk.tables[group as usize].clone()]
    }

    /// Which of a group's token slots has `position` of the sequence of `chunk`.
    pub fn slot(&self, chunk: &Chunk, group: CacheGroup, position: usize) -> usize {
        self.table(chunk, group)[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
    }

    /// The rows that a model pools for `sample_request`: all of its input that is in the step.
    pub fn pooled_rows(&self, sample_request: &SampleRequest) -> Range<usize> {
        self.locate(sample_request.row).0.rows.clone()
    }

    /// The chunk that `row` is in, and the row's position in its sequence.
    pub fn locate(&self, row: usize) -> (&Chunk, usize) {
        let chunk = &self.chunks[self.chunks.partition_point(|chunk| chunk.rows.end <= row)];
        (chunk, chunk.position + row - chunk.rows.start)
    }
}
