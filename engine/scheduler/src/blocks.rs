//! Who holds each KV block, and which blocks still hold a prefix that can be reused.

use std::collections::HashMap;

use plimsoll_plan::{BLOCK_TOKENS, Blocks};
use plimsoll_protocol::TokenId;

use crate::BlockId;

/// Names all the tokens from position 0 to the end of a full block. A name is never given twice, and prefixes are
/// matched on the tokens themselves, so no collision of hashes can hand one request another's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Prefix(u64);

/// The tokens of one block.
pub(crate) type BlockTokens = [TokenId; BLOCK_TOKENS];
type Key = (Prefix, BlockTokens);

#[derive(Clone, Copy)]
struct Block {
    holders: u32,
    key: Option<Key>,
    /// Its neighbours in the ring of free blocks, while it has no holder.
    previous: BlockId,
    next: BlockId,
}

/// Free blocks form a ring in the order of their reuse: those with nothing to offer, then the least recently used.
pub(crate) struct BlockPool {
    /// The last element is no block, but the ring's anchor.
    blocks: Vec<Block>,
    free: usize,
    index: HashMap<Key, (BlockId, Prefix)>,
    last_prefix: Prefix,
}

impl BlockPool {
    pub(crate) fn new(Blocks(count): Blocks) -> Self {
        let ring = count as BlockId + 1;
        let link = |id| Block { holders: 0, key: None, previous: (id + ring - 1) % ring, next: (id + 1) % ring };
        Self {
            blocks: (0..ring).map(link).collect(),
            free: count,
            index: HashMap::with_capacity(count),
            last_prefix: Prefix::default(),
        }
    }

    pub(crate) fn free(&self) -> Blocks {
        Blocks(self.free)
    }

    pub(crate) fn held(&self) -> Blocks {
        Blocks(self.anchor() as usize - self.free)
    }

    pub(crate) fn is_held(&self, id: BlockId) -> bool {
        self.blocks[id as usize].holders > 0
    }

    /// The cached blocks that hold the start of `tokens`, each with the prefix that ends in it.
    pub(crate) fn matches(&self, tokens: &[TokenId]) -> impl Iterator<Item = (BlockId, Prefix)> {
        tokens.as_chunks().0.iter().scan(Prefix::default(), |prefix, tokens| {
            let found = *self.index.get(&(*prefix, *tokens))?;
            *prefix = found.1;
            Some(found)
        })
    }

    /// Takes a free block to write to, and forgets what it held.
    pub(crate) fn allocate(&mut self) -> Option<BlockId> {
        let id = self.blocks[self.anchor() as usize].next;
        if id == self.anchor() {
            return None;
        }
        if let Some(key) = self.block(id).key.take() {
            self.index.remove(&key);
        }
        self.hold(id);
        Some(id)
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
        for &id in table.iter().rev() {
            self.block(id).holders -= 1;
            if self.is_held(id) {
                continue;
            }
            let anchor = self.anchor();
            let Block { previous: last, next: first, .. } = *self.block(anchor);
            let (before, after) = if self.block(id).key.is_some() { (last, anchor) } else { (anchor, first) };
            self.join(before, id);
            self.join(id, after);
            self.free += 1;
        }
    }

    /// Offers a full block for reuse, unless another holds the same. Returns the prefix that ends in it.
    pub(crate) fn publish(&mut self, id: BlockId, before: Prefix, tokens: BlockTokens) -> Prefix {
        let key = (before, tokens);
        let entry = self.index.entry(key).or_insert_with(|| {
            self.blocks[id as usize].key = Some(key);
            self.last_prefix.0 += 1;
            (id, self.last_prefix)
        });
        entry.1
    }

    /// Takes every block off offer.
    pub(crate) fn forget_prefixes(&mut self) {
        self.index.clear();
        self.blocks.iter_mut().for_each(|block| block.key = None);
    }

    fn anchor(&self) -> BlockId {
        self.blocks.len() as BlockId - 1
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    fn join(&mut self, first: BlockId, second: BlockId) {
        self.block(first).next = second;
        self.block(second).previous = first;
    }
}
