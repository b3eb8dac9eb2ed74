//! What is served, and the pool that each group of the KV cache has for it.

use plimsoll_model::{CacheSpec, Heads};
use serde::{Deserialize, Serialize};

use crate::{Blocks, Tokens};

/// What the engine promises to serve, and never exceeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// The most tokens in one request, prompt and output together.
    pub max_context: Tokens,
    /// The most requests that run at once.
    pub max_sequences: usize,
    /// The most tokens in one step.
    pub max_step_tokens: Tokens,
    /// The size of the KV cache, which is 0 for an encoder.
    pub kv_tokens: Tokens,
    /// That of the layers that have a sliding window, if any do.
    #[serde(default)]
    pub window: Option<Window>,
    /// The slots of the layers that keep a state, or 0 if none does. Those that no running request has are copies of
    /// the state for the prefix cache.
    #[serde(default)]
    pub state_slots: usize,
    /// The slots for LoRA adapters.
    #[serde(default)]
    pub adapter_slots: usize,
}

/// The slots for LoRA adapters, where their list may change.
pub const DEFAULT_ADAPTER_SLOTS: usize = 8;

/// A request takes one copy of the state from the prefix cache, and may leave two.
const LEAST_STATE_COPIES: usize = 3;
/// Each so many sequences get a copy that is there even while all of them run.
const SEQUENCES_TO_A_COPY: usize = 8;

/// The KV cache of the layers that have a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// How many positions a query sees.
    pub length: Tokens,
    /// Its size. A request takes only what its queries can still see.
    pub kv_tokens: Tokens,
}

impl Limits {
    /// Those of a model that has only the paged group.
    pub const fn paged(max_context: Tokens, max_sequences: usize, max_step_tokens: Tokens, kv_tokens: Tokens) -> Self {
        Self { max_context, max_sequences, max_step_tokens, kv_tokens, window: None, state_slots: 0, adapter_slots: 0 }
    }

    /// The same, with the pools of the other groups of `cache`.
    pub fn with_groups_of(self, cache: &CacheSpec) -> Self {
        let copies = (self.max_sequences / SEQUENCES_TO_A_COPY).max(LEAST_STATE_COPIES);
        Self { state_slots: cache.state.map_or(0, |_| self.max_sequences + copies), ..self.with_window_of(cache) }
    }

    /// Whether there is a KV cache. With none, each request runs in one step.
    pub fn has_cache(&self) -> bool {
        self.kv_tokens > Tokens(0)
    }

    /// The cache in which every sequence has a full context. A larger one would never be full.
    pub(crate) fn all_full(&self) -> Tokens {
        Blocks(self.max_context.blocks().0 * self.max_sequences).tokens()
    }

    /// The most blocks that one sequence holds of the window's group: a window and a step, which may begin in any slot.
    pub fn window_span(&self) -> Blocks {
        let span = |window: Window| Tokens(window.length.0 - 1 + self.max_step_tokens.0).blocks().0 + 1;
        Blocks(self.window.map_or(0, span).min(self.max_context.blocks().0))
    }

    /// The most blocks in the tables of one sequence.
    pub fn table_blocks(&self) -> usize {
        if self.has_cache() { self.max_context.blocks().0 + self.window_span().0 } else { 0 }
    }

    /// The same, with the window's pool that `cache` needs beside `kv_tokens`.
    ///
    /// Short requests fill both pools alike, and long ones only the paged one. Not knowing which will come, it gives both
    /// the same bytes. But it holds what requests of full length need, and no more than all the sequences can use.
    fn with_window_of(self, cache: &CacheSpec) -> Self {
        let Some(length) = cache.window else { return self };
        let (paged, paged_layers) = (self.kv_tokens.blocks().0, cache.layers - cache.window_layers);
        let span = Self { window: Some(Window { length, kv_tokens: self.kv_tokens }), ..self }.window_span().0;
        let [of_paged, of_window] = cache.heads.map(Heads::kv_width);
        let like_bytes =
            if paged_layers == 0 { paged } else { paged * paged_layers * of_paged / (cache.window_layers * of_window) };
        let at_full_length = paged * length.0 / self.max_context.0;
        let usable = self.max_sequences * (length.blocks().0 + 1) + self.max_step_tokens.blocks().0;
        let blocks = like_bytes.max(at_full_length).min(usable).max(span).min(paged);
        Self { window: Some(Window { length, kv_tokens: Blocks(blocks).tokens() }), ..self }
    }

    /// The same, with no pool larger than `most`, and no more slots than that has blocks.
    pub fn with_pools_within(self, most: Tokens) -> Self {
        let window = self.window.map(|window| Window { kv_tokens: window.kv_tokens.min(most), ..window });
        Self { kv_tokens: self.kv_tokens.min(most), window, state_slots: self.state_slots.min(most.blocks().0), ..self }
    }
}
