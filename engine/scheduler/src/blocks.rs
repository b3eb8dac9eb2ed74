//! Who holds each KV block, and which free block is reused next.

use std::num::NonZeroU64;

use plimsoll_plan::Blocks;

use crate::BlockId;

/// Stands for a prefix. None is given twice.
pub(crate) type Name = NonZeroU64;

/// It is kept small, since a step may visit hundreds that are far apart.
#[derive(Clone, Copy, Default)]
struct Block {
    holders: u32,
    /// Of the prefix that ends in it, if it is cached.
    name: Option<Name>,
    /// While it has a name, whether prompts have been seen to part after that.
    is_fork: bool,
    /// Its neighbours in the ring of free blocks, while it has no holder.
    previous: BlockId,
    next: BlockId,
}

/// Free blocks form a ring in the order of their reuse: those that cache nothing, then those that are
/// unlikely to be hit, then a divider, and then the least recently used.
pub(crate) struct BlockPool<Index> {
    /// The last two elements are no blocks, but the ring's anchor and its divider.
    blocks: Vec<Block>,
    free: usize,
    /// How its cached blocks are found.
    pub index: Index,
}

impl<Index> BlockPool<Index> {
    pub(crate) fn new(Blocks(count): Blocks, index: Index) -> Self {
        let ring = count as BlockId + 2;
        let link = |id| Block { previous: (id + ring - 1) % ring, next: (id + 1) % ring, ..Block::default() };
        let mut pool = Self { blocks: (0..ring).map(link).collect(), free: count, index };
        let (anchor, divider) = (pool.anchor(), pool.divider());
        pool.join(anchor, pool.blocks[divider as usize].next);
        pool.insert_before(divider, anchor);
        pool
    }

    pub(crate) fn free(&self) -> Blocks {
        Blocks(self.free)
    }

    pub(crate) fn held(&self) -> Blocks {
        Blocks(self.anchor() as usize - self.free)
    }

    /// Whether so many free blocks cache nothing.
    pub(crate) fn has_unused(&self, count: usize) -> bool {
        let next = |id: &BlockId| Some(self.blocks[*id as usize].next);
        let mut first = std::iter::successors(next(&self.anchor()), next).take(count);
        first.all(|id| id < self.anchor() && self.name(id).is_none())
    }

    pub(crate) fn is_held(&self, id: BlockId) -> bool {
        self.blocks[id as usize].holders > 0
    }

    /// How many blocks the release of `table` would free.
    pub(crate) fn unshared(&self, table: &[BlockId]) -> usize {
        table.iter().filter(|&&id| self.blocks[id as usize].holders <= 1).count()
    }

    /// Takes a free block to write to, and forgets what it held.
    pub(crate) fn allocate(&mut self) -> Option<BlockId> {
        let after = |id: BlockId| self.blocks[id as usize].next;
        let id = if after(self.anchor()) == self.divider() { after(self.divider()) } else { after(self.anchor()) };
        if id == self.anchor() {
            return None;
        }
        self.block(id).name = None;
        self.hold(id);
        Some(id)
    }

    /// Adds free blocks to `table` until it has so many. Returns whether there were enough.
    pub(crate) fn fill(&mut self, table: &mut Vec<BlockId>, wanted: usize) -> bool {
        table.extend(std::iter::from_fn(|| self.allocate()).take(wanted.saturating_sub(table.len())));
        table.len() >= wanted
    }

    /// Adds a holder to a block, keeping what it holds.
    pub(crate) fn hold(&mut self, id: BlockId) {
        let Block { holders, previous, next, .. } = *self.block(id);
        if holders == 0 {
            self.join(previous, next);
            self.free -= 1;
        }
        self.block(id).holders += 1;
    }

    /// Gives up a block table. The end goes first, so that a prefix outlasts what follows it.
    pub(crate) fn release(&mut self, table: &[BlockId]) {
        table.iter().rev().for_each(|&id| self.release_one(id, true));
    }

    /// Takes a holder from a block. Unless a hit on it `is_likely`, it is reused before any on which one is.
    pub(crate) fn release_one(&mut self, id: BlockId, is_likely: bool) {
        self.block(id).holders -= 1;
        if !self.is_held(id) {
            let next = match (self.name(id), is_likely) {
                (None, _) => self.blocks[self.anchor() as usize].next,
                (Some(_), false) => self.divider(),
                (Some(_), true) => self.anchor(),
            };
            self.insert_before(id, next);
            self.free += 1;
        }
    }

    pub(crate) fn name(&self, id: BlockId) -> Option<Name> {
        self.blocks[id as usize].name
    }

    pub(crate) fn set_name(&mut self, id: BlockId, name: Name) {
        let block = self.block(id);
        (block.name, block.is_fork) = (Some(name), false);
    }

    /// Notes that prompts part after a cached block.
    pub(crate) fn mark_fork(&mut self, id: BlockId) {
        self.block(id).is_fork = true;
    }

    pub(crate) fn is_fork(&self, id: BlockId) -> bool {
        self.blocks[id as usize].is_fork
    }

    /// Forgets every cached block.
    pub(crate) fn forget_prefixes(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.name = None);
    }

    fn anchor(&self) -> BlockId {
        self.blocks.len() as BlockId - 2
    }

    fn divider(&self) -> BlockId {
        self.anchor() + 1
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    fn insert_before(&mut self, id: BlockId, next: BlockId) {
        self.join(self.blocks[next as usize].previous, id);
        self.join(id, next);
    }

    fn join(&mut self, first: BlockId, second: BlockId) {
        self.block(first).next = second;
        self.block(second).previous = first;
    }
}
