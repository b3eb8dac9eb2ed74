//! The memory of structured output. Grammars run in processes of their own, which the kernel holds to these figures.

use crate::ledger::TOKENIZER_PER_ENTRY;
use crate::{Bytes, Limits, Processor};

/// The tries of a vocabulary.
const TRIES_PER_ENTRY: Bytes = Bytes(256);

/// What the worker's guide may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuideBudget {
    /// All of its heap.
    pub heap: Bytes,
    /// The part of that which is left for the grammars of running requests.
    pub matchers: Bytes,
}

impl GuideBudget {
    /// The stack of a process that runs grammars.
    pub const STACK: Bytes = Bytes::mib(2);
    /// The heap in which the sidecar checks each grammar, and so the most that one may take to compile.
    pub const GRAMMAR_CHECK: Bytes = Bytes::mib(10);

    /// The budget for a model of `vocab` tokens.
    pub fn new(vocab: usize, processor: Processor) -> Self {
        let least = match processor {
            Processor::Cpu => Bytes::mib(16),
            Processor::Gpu => Bytes::mib(128),
        };
        // The tokenizer is read first, and is dropped before any grammar is compiled.
        let tries = TRIES_PER_ENTRY * vocab;
        let heap = (tries + least).max(TOKENIZER_PER_ENTRY * vocab);
        Self { heap, matchers: heap - tries }
    }

    /// A bit for each of `vocab` tokens, in whole words.
    pub fn mask(vocab: usize) -> Bytes {
        Bytes(4) * vocab.div_ceil(32)
    }

    /// The guide, and the one mask that each running sequence has at a time.
    pub(crate) fn total(vocab: usize, processor: Processor, limits: &Limits) -> Bytes {
        Self::new(vocab, processor).heap + Self::STACK + Self::mask(vocab) * limits.max_sequences
    }
}
