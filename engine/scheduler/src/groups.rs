//! The KV cache's groups: a pool of blocks for each, and a sequence's block table in each.
//!
//! The paged group keeps every position, and its blocks name the prefixes. The window's group keeps only what a query
//! can still see, and the state's group a slot. What they cache goes under the paged group's names, and a prefix is a
//! hit where every group has it.

use std::ops::Range;

use plimsoll_plan::{BLOCK_TOKENS, Blocks, Limits, Tokens};
use plimsoll_protocol::{CacheScope, TokenId};

use crate::blocks::BlockPool;
use crate::prefixes::{Beside, ByTokens, Prefix};
use crate::state::{self, State};
use crate::{BlockId, StateSlots, Step};

/// A number of blocks or slots in each group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts([usize; 3]);

impl Counts {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self([0, 1, 2].map(|group| self.0[group] + other.0[group]))
    }

    /// What is left of each beyond `other`.
    pub(crate) fn minus(self, other: Self) -> Self {
        Self([0, 1, 2].map(|group| self.0[group].saturating_sub(other.0[group])))
    }

    pub(crate) fn is_zero(self) -> bool {
        self == Self::default()
    }
}

pub(crate) struct Pools {
    paged: BlockPool<ByTokens>,
    window: BlockPool<Beside>,
    states: Option<BlockPool<Beside>>,
    /// How many positions a query of the window's group sees.
    length: usize,
    /// The most blocks that a sequence holds of that group, which is 0 if there is none.
    span: usize,
    has_cache: bool,
}

impl Pools {
    pub(crate) fn new(limits: &Limits) -> Self {
        let (length, pool) = limits.window.map_or((usize::MAX, Blocks(0)), |it| (it.length.0, it.kv_tokens.blocks()));
        let blocks = limits.kv_tokens.blocks();
        let (paged, window) = (BlockPool::paged(blocks), BlockPool::beside(pool, blocks));
        let states = (limits.state_slots > 0).then(|| BlockPool::beside(Blocks(limits.state_slots), blocks));
        Self { paged, window, states, length, span: limits.window_span().0, has_cache: limits.has_cache() }
    }

    pub(crate) fn free(&self) -> Counts {
        Counts([self.paged.free().0, self.window.free().0, self.states.as_ref().map_or(0, |states| states.free().0)])
    }

    /// What a sequence of `length` holds at most.
    pub(crate) fn needs(&self, length: usize) -> Counts {
        let blocks = Tokens(length).blocks().0;
        Counts([blocks, blocks.min(self.span), self.states.iter().len()])
    }

    /// How much of the paged group is held, or as large a part of it as is held of the window's, if that is more.
    pub(crate) fn held(&self) -> Blocks {
        let (paged, window) = (self.paged.held().0, self.window.held().0);
        let scaled = (window * (paged + self.paged.free().0)).checked_div(window + self.window.free().0);
        Blocks(paged.max(scaled.unwrap_or(0)))
    }

    /// Whether so many sequences can each have a second state slot, at little cost to the prefix cache.
    pub(crate) fn can_keep_states(&self, count: impl FnOnce() -> usize) -> bool {
        let Some((states, count)) = self.states.as_ref().map(|states| (states, count())) else { return true };
        count <= states.free().0.div_ceil(state::IDLE_SLOTS_TO_A_KEPT_STATE) || states.has_unused(count)
    }

    pub(crate) fn forget_prefixes(&mut self) {
        self.paged.forget_prefixes();
        self.window.forget_prefixes();
        self.states.iter_mut().for_each(BlockPool::forget_prefixes);
    }

    /// The blocks that a sequence of `length` holds of the window's group, when `computed` of its tokens are cached.
    fn window_blocks(&self, computed: usize, length: usize) -> Range<usize> {
        let first = (computed + 1).saturating_sub(self.length) / BLOCK_TOKENS;
        first..Tokens(length).blocks().0.min(first + self.span)
    }

    /// The longest start of `tokens` that is cached, by the prefixes that its blocks end.
    fn hit(&self, scope: CacheScope, tokens: &[TokenId]) -> impl Iterator<Item = (BlockId, Prefix)> {
        let mut run = 0;
        let has_rest = |&((_, prefix), blocks): &((BlockId, Prefix), usize)| {
            run = if self.span == 0 || self.window.find(&prefix).is_some() { run + 1 } else { 0 };
            run >= blocks - self.window_blocks(blocks * BLOCK_TOKENS, 0).start
                && self.states.iter().all(|states| states.find(&prefix).is_some())
        };
        let usable = match (self.span, &self.states) {
            (0, None) => usize::MAX,
            _ => self.paged.matches(scope, tokens).zip(1..).filter(has_rest).last().map_or(0, |(_, blocks)| blocks),
        };
        self.paged.matches(scope, tokens).take(usable)
    }

    /// What the window's group has of a hit of so many blocks.
    fn hit_window(&self, scope: CacheScope, tokens: &[TokenId], hit: usize) -> impl Iterator<Item = BlockId> {
        let blocks = self.window_blocks(hit * BLOCK_TOKENS, hit * BLOCK_TOKENS);
        let prefixes = self.paged.matches(scope, tokens).take(blocks.end).skip(blocks.start);
        prefixes.filter_map(|(_, prefix)| self.window.find(&prefix))
    }
}

/// One sequence's blocks.
pub(crate) struct Tables {
    paged: Vec<BlockId>,
    /// From the block with the index `first` on.
    window: Vec<BlockId>,
    first: usize,
    state: Option<State>,
    /// After how many blocks another prompt is likely to part from it: where it parts from the cache, and at its prompt's
    /// end. The windows there are kept longer than the rest, or one long prompt would push out all that is cached.
    forks: [usize; 2],
    /// How many of its blocks are in the prefix cache, and the name of their tokens.
    published: usize,
    prefix: Prefix,
}

impl Tables {
    pub(crate) fn new(scope: CacheScope) -> Self {
        Self {
            paged: Vec::new(),
            window: Vec::new(),
            first: 0,
            state: None,
            forks: [0; 2],
            published: 0,
            prefix: Prefix::root(scope),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.paged.is_empty()
    }

    /// How many more blocks must be free to admit a sequence of `length`, which can take its `reusable` tokens as cached.
    pub(crate) fn lacking(&self, pools: &Pools, reusable: &[TokenId], length: usize) -> Counts {
        let hits = pools.hit(self.prefix.scope, reusable);
        let (hit, shared, prefix) = hits.fold((0, 0, self.prefix), |(hit, shared, _), (id, prefix)| {
            (hit + 1, shared + usize::from(pools.paged.is_held(id)), prefix)
        });
        let slots =
            |states: &BlockPool<Beside>| 1 + states.find(&prefix).iter().filter(|&&id| !states.is_held(id)).count();
        let in_window = pools.hit_window(self.prefix.scope, reusable, hit).filter(|&id| pools.window.is_held(id));
        let window = pools.window_blocks(hit * BLOCK_TOKENS, length).len();
        let needed = Counts([Tokens(length).blocks().0, window, pools.states.as_ref().map_or(0, slots)]);
        needed.minus(Counts([shared, in_window.count(), 0]).plus(pools.free()))
    }

    /// How many blocks their release would free.
    pub(crate) fn own(&self, pools: &Pools) -> Counts {
        Counts([pools.paged.unshared(&self.paged), pools.window.unshared(&self.window), self.state.iter().len()])
    }

    /// Takes what is cached of `reusable`, for a sequence that can grow to `longest`. Returns how many tokens that is.
    pub(crate) fn reuse(&mut self, pools: &mut Pools, reusable: &[TokenId], longest: Tokens) -> usize {
        let scope = self.prefix.scope;
        self.paged.reserve_exact(longest.blocks().0);
        self.window.reserve_exact(longest.blocks().0.min(pools.span));
        for (block, prefix) in pools.hit(scope, reusable) {
            self.paged.push(block);
            self.prefix = prefix;
        }
        self.published = self.paged.len();
        if pools.span > 0 || pools.states.is_some() {
            self.forks = [pools.paged.matches(scope, reusable).count(), reusable.len() / BLOCK_TOKENS];
        }
        if let Some(states) = &mut pools.states {
            self.forks = state::forks(self.published, self.forks[0], self.forks[1]);
            self.state = Some(State::new(states, states.find(&self.prefix), self.published, self.forks));
        }
        self.window.extend(pools.hit_window(scope, reusable, self.published));
        self.first = pools.window_blocks(self.published * BLOCK_TOKENS, 0).start;
        self.paged.iter().for_each(|&block| pools.paged.hold(block));
        self.window.iter().for_each(|&block| pools.window.hold(block));
        self.published * BLOCK_TOKENS
    }

    /// Gives up what no row after the `computed` tokens reads. It stays in the prefix cache until reused.
    pub(crate) fn slide(&mut self, pools: &mut Pools, computed: &[TokenId]) {
        self.state.iter_mut().zip(&mut pools.states).for_each(|(state, pool)| state.leave_source(pool));
        let first = pools.window_blocks(computed.len(), 0).start;
        if first > self.first {
            // Their step may still be in flight, but whoever reads them is queued after it.
            self.publish(pools, computed);
            let likely = self.forks.map(|blocks| pools.window_blocks(blocks * BLOCK_TOKENS, 0).start..blocks);
            for (index, id) in (self.first..).zip(self.window.drain(..first - self.first)) {
                pools.window.release_one(id, likely.iter().any(|blocks| blocks.contains(&index)));
            }
            self.first = first;
        }
    }

    /// Takes blocks for `length` tokens, or in a window for as many as a step can reach. Returns whether they were free.
    pub(crate) fn grow(&mut self, pools: &mut Pools, length: usize) -> bool {
        let blocks = if pools.has_cache { Tokens(length).blocks().0 } else { 0 };
        pools.paged.fill(&mut self.paged, blocks)
            && pools.window.fill(&mut self.window, pools.span.min(blocks - self.first))
    }

    /// Gives back the blocks that come after `length` tokens.
    pub(crate) fn truncate(&mut self, pools: &mut Pools, length: usize) {
        let kept = Tokens(length).blocks().0;
        pools.paged.release(self.paged.drain(kept..).as_slice());
        pools.window.release(self.window.drain(self.window.len().min(kept - self.first)..).as_slice());
    }

    pub(crate) fn release(&mut self, pools: &mut Pools) {
        pools.paged.release(&self.paged);
        pools.window.release(&self.window);
        self.state.take().into_iter().zip(&mut pools.states).for_each(|(state, pool)| state.release(pool));
        *self = Self::new(self.prefix.scope);
    }

    /// Puts the full blocks of the `computed` tokens in the prefix cache.
    pub(crate) fn publish(&mut self, pools: &mut Pools, computed: &[TokenId]) {
        for tokens in computed.as_chunks().0.iter().take(self.paged.len()).skip(self.published) {
            pools.paged.publish(self.paged[self.published], &mut self.prefix, tokens);
            if let Some(&block) = self.window.get(self.published - self.first) {
                pools.window.publish(block, &self.prefix);
            }
            self.published += 1;
            if let (Some(state), Some(pool)) = (&mut self.state, &mut pools.states) {
                state.publish(pool, self.published, &self.prefix);
            }
        }
    }

    /// The slots for a chunk of these `positions`.
    pub(crate) fn advance_state(&mut self, pools: &mut Pools, positions: Range<usize>) -> StateSlots {
        let group = self.state.as_mut().zip(pools.states.as_mut());
        group.map(|(state, pool)| state.advance(pool, positions)).unwrap_or_default()
    }

    /// Has the next chunk leave the state as it is, and write to another slot. Returns whether it can.
    pub(crate) fn keep_state(&mut self, pools: &mut Pools) -> bool {
        self.state.iter_mut().zip(&mut pools.states).all(|(state, pool)| state.keep(pool))
    }

    /// Frees one of those two slots.
    pub(crate) fn choose_state(&mut self, pools: &mut Pools, rewinds: bool) {
        self.state.iter_mut().zip(&mut pools.states).for_each(|(state, pool)| state.choose(pool, rewinds));
    }

    /// Adds the tables up to position `end` to `step`, and returns where it has each.
    pub(crate) fn add_to(&self, step: &mut Step, end: usize) -> [Range<usize>; 2] {
        let blocks = Tokens(end).blocks().0.min(self.paged.len());
        let mut add = |table: &[BlockId]| {
            step.blocks.extend(table);
            step.blocks.len() - blocks..step.blocks.len()
        };
        let window = if self.window.is_empty() { &[] } else { &self.window[..blocks - self.first] };
        [add(&self.paged[..blocks]), add(window)]
    }
}
