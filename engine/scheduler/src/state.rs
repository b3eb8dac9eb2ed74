//! The group of the layers that keep a state: a slot for each running sequence, and copies for the prefix cache.
//!
//! A state cannot be rewound, so a prefix is a hit only where a copy was made. A step makes one as it passes a place
//! where another prompt is likely to part from this one. Copies are cached under the paged group's names.

use std::ops::Range;

use plimsoll_plan::BLOCK_TOKENS;

use crate::blocks::BlockPool;
use crate::prefixes::{Beside, Prefix};
use crate::{BlockId, StateSlots};

/// A chat's next turn has this prompt but for its last few tokens, which opened the answer.
const OPENING_BLOCKS: usize = 1;
/// A copy that saves no more than this is not worth its slot.
const NEAR_BLOCKS: usize = 4;

/// A second slot may push a copy out of the prefix cache, which keeps the rest.
pub(crate) const IDLE_SLOTS_TO_A_KEPT_STATE: usize = 4;

type SlotPool = BlockPool<Beside>;

/// One sequence's slots.
pub(crate) struct State {
    own: BlockId,
    /// The state before a row that may be taken back.
    kept: Option<BlockId>,
    /// The copy that it starts from, until a step has read that.
    source: Option<BlockId>,
    /// Whether that is only an earlier turn's, so that the next will start from a later one.
    supersedes: bool,
    has_run: bool,
    /// After how many blocks it leaves a copy, and from the step that makes one until it is cached, its slot.
    copies: [(usize, Option<BlockId>); 2],
}

/// After how many blocks to copy the state of a prompt of `length` blocks, of which the paged group has `matched` and
/// `hit` are reused. 0 is for no copy.
pub(crate) fn forks(hit: usize, matched: usize, length: usize) -> [usize; 2] {
    let end = length.saturating_sub(OPENING_BLOCKS);
    [if hit + NEAR_BLOCKS < matched && matched < end { matched } else { 0 }, end]
}

impl State {
    /// `pool` must have a slot free, beside `source`, which is the copy after `hit` blocks.
    pub(crate) fn new(pool: &mut SlotPool, source: Option<BlockId>, hit: usize, forks: [usize; 2]) -> Self {
        let supersedes = forks[1] > hit && source.is_some_and(|source| !pool.is_fork(source));
        source.inspect(|&source| pool.hold(source));
        let own = pool.allocate().expect("a sequence is admitted only where it lacks nothing");
        Self { own, kept: None, source, supersedes, has_run: false, copies: forks.map(|blocks| (blocks, None)) }
    }

    /// The slots for a chunk of these `positions`. A copy for which none is free is not made.
    pub(crate) fn advance(&mut self, pool: &mut SlotPool, positions: Range<usize>) -> StateSlots {
        let from = if std::mem::replace(&mut self.has_run, true) { self.kept.or(Some(self.own)) } else { self.source };
        let copies = self.copies.each_mut().map(|(blocks, slot)| {
            let rows = (*blocks * BLOCK_TOKENS).checked_sub(positions.start);
            let rows = rows.filter(|rows| (1..=positions.len()).contains(rows))?;
            *slot = pool.allocate();
            slot.map(|slot| (rows, slot))
        });
        StateSlots { from, to: self.own, copies }
    }

    /// Goes on in another slot, if one is free.
    pub(crate) fn keep(&mut self, pool: &mut SlotPool) -> bool {
        self.kept = pool.allocate().map(|free| std::mem::replace(&mut self.own, free));
        self.kept.is_some()
    }

    /// Gives up the state that it has kept, or if it `rewinds`, the newer one.
    pub(crate) fn choose(&mut self, pool: &mut SlotPool, rewinds: bool) {
        let kept = self.kept.take().expect("it has kept one");
        pool.release(&[if rewinds { std::mem::replace(&mut self.own, kept) } else { kept }]);
    }

    /// Between two steps, gives up the copy that it has started from.
    pub(crate) fn leave_source(&mut self, pool: &mut SlotPool) {
        if let Some(source) = self.source.take_if(|_| self.has_run) {
            pool.release_one(source, !self.supersedes);
        }
    }

    /// Caches any copy that it has made after `prefix`, which has so many `blocks`.
    pub(crate) fn publish(&mut self, pool: &mut SlotPool, blocks: usize, prefix: &Prefix) {
        for slot in self.copies.iter_mut().filter(|(after, _)| *after == blocks).filter_map(|(_, slot)| slot.take()) {
            pool.publish(slot, prefix);
            pool.release(&[slot]);
        }
        if blocks == self.copies[0].0
            && let Some(copy) = pool.find(prefix)
        {
            pool.mark_fork(copy);
        }
    }

    pub(crate) fn release(mut self, pool: &mut SlotPool) {
        self.leave_source(pool);
        let held = [Some(self.own), self.kept, self.source, self.copies[0].1, self.copies[1].1];
        held.into_iter().flatten().for_each(|slot| pool.release(&[slot]));
    }
}
