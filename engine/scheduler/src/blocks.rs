//! Who holds each KV block, and which blocks still hold a prefix that can be reused.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use plimsoll_plan::{BLOCK_TOKENS, Blocks};
use plimsoll_protocol::{CacheScope, TokenId};

use crate::BlockId;

/// Names all the tokens from position 0 to the end of a full block. A name is never given twice, and prefixes are
/// matched on the tokens themselves, so no collision of hashes can hand one request another's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefix {
    pub scope: CacheScope,
    name: u64,
    /// The block that it ended in, which may have been reused since.
    end: BlockId,
}

impl Prefix {
    /// What comes before the first block of every sequence in `scope`.
    pub(crate) fn root(scope: CacheScope) -> Self {
        Self { scope, name: 0, end: 0 }
    }

    /// Its name says all there is to say of its tokens.
    fn key_beside(self) -> Key {
        (self.scope, self.name, BlockTokens::default())
    }
}

/// The tokens of one block.
pub(crate) type BlockTokens = [TokenId; BLOCK_TOKENS];
/// The scope and the name of the prefix before a block, and the block's tokens.
type Key = (CacheScope, u64, BlockTokens);

/// What a full block holds for reuse.
#[derive(Clone, Copy)]
struct CachedBlock {
    key: Key,
    name: u64,
    /// The first block that was cached after this one. It may have been reused since, which its key then shows.
    successor: Option<BlockId>,
    is_indexed: bool,
    /// Whether prompts have been seen to part after it.
    is_fork: bool,
}

#[derive(Clone, Copy)]
struct Block {
    holders: u32,
    cached: Option<CachedBlock>,
    /// Its neighbours in the ring of free blocks, while it has no holder.
    previous: BlockId,
    next: BlockId,
}

/// Free blocks form a ring in the order of their reuse: those that cache nothing, then those that are
/// unlikely to be hit, then a divider, and then the least recently used.
pub(crate) struct BlockPool {
    /// The last two elements are no blocks, but the ring's anchor and its divider.
    blocks: Vec<Block>,
    free: usize,
    /// The cached blocks that are no block's successor. They are few, since prefixes seldom fork, so most need no hashing.
    /// It goes by a hash of the key, to save memory. The block has the key itself, so a collision only costs a miss.
    index: HashMap<u64, BlockId, foldhash::fast::FixedState>,
    /// For keys that have a client's tokens. A pool whose blocks are cached beside another's has only names.
    hasher: Option<RandomState>,
    last_name: u64,
}

impl BlockPool {
    pub(crate) fn new(Blocks(count): Blocks) -> Self {
        let ring = count as BlockId + 2;
        let link = |id| Block { holders: 0, cached: None, previous: (id + ring - 1) % ring, next: (id + 1) % ring };
        let blocks = (0..ring).map(link).collect();
        let index = HashMap::with_capacity_and_hasher(count, Default::default());
        let mut pool = Self { blocks, free: count, index, hasher: Some(RandomState::new()), last_name: 0 };
        let (anchor, divider) = (pool.anchor(), pool.divider());
        pool.join(anchor, pool.blocks[divider as usize].next);
        pool.insert_before(divider, anchor);
        pool
    }

    /// One that is used only through [`Self::publish_beside`] and [`Self::find_beside`].
    pub(crate) fn beside(count: Blocks) -> Self {
        Self { hasher: None, ..Self::new(count) }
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
        first.all(|id| id < self.anchor() && self.cached(id).is_none())
    }

    pub(crate) fn is_held(&self, id: BlockId) -> bool {
        self.blocks[id as usize].holders > 0
    }

    pub(crate) fn is_shared(&self, id: BlockId) -> bool {
        self.blocks[id as usize].holders > 1
    }

    /// The cached blocks that hold the start of `tokens` in `scope`, each with the prefix that ends in it.
    pub(crate) fn matches(&self, scope: CacheScope, tokens: &[TokenId]) -> impl Iterator<Item = (BlockId, Prefix)> {
        tokens.as_chunks().0.iter().scan(Prefix::root(scope), |prefix, tokens| {
            *prefix = self.find(*prefix, tokens)?;
            Some((prefix.end, *prefix))
        })
    }

    /// The prefix that is `before` and then `tokens`, if it is cached.
    fn find(&self, before: Prefix, tokens: &BlockTokens) -> Option<Prefix> {
        let key = (before.scope, before.name, *tokens);
        let held_by = |end| {
            self.cached(end).filter(|cached| cached.key == key).map(|cached| Prefix {
                name: cached.name,
                end,
                ..before
            })
        };
        let indexed = || held_by(*self.index.get(&self.hash(&key))?);
        match self.cached(before.end).filter(|cached| cached.name == before.name) {
            Some(cached) => held_by(cached.successor?).or_else(indexed),
            None => indexed(),
        }
    }

    /// Takes a free block to write to, and forgets what it held.
    pub(crate) fn allocate(&mut self) -> Option<BlockId> {
        let after = |id: BlockId| self.blocks[id as usize].next;
        let id = if after(self.anchor()) == self.divider() { after(self.divider()) } else { after(self.anchor()) };
        if id == self.anchor() {
            return None;
        }
        if let Some(cached) = self.block(id).cached.take().filter(|cached| cached.is_indexed) {
            self.index.remove(&self.hash(&cached.key));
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
        table.iter().rev().for_each(|&id| self.release_one(id, true));
    }

    /// Takes a holder from a block. Unless a hit on it `is_likely`, it is reused before any on which one is.
    pub(crate) fn release_one(&mut self, id: BlockId, is_likely: bool) {
        self.block(id).holders -= 1;
        if !self.is_held(id) {
            let next = match (self.cached(id), is_likely) {
                (None, _) => self.blocks[self.anchor() as usize].next,
                (Some(_), false) => self.divider(),
                (Some(_), true) => self.anchor(),
            };
            self.insert_before(id, next);
            self.free += 1;
        }
    }

    /// Caches a full block for reuse, unless another holds the same. Returns the prefix that ends in it.
    pub(crate) fn publish(&mut self, id: BlockId, before: Prefix, tokens: BlockTokens) -> Prefix {
        if let Some(twin) = self.find(before, &tokens) {
            return twin;
        }
        let key = (before.scope, before.name, tokens);
        let last = self.block(before.end).cached.as_mut();
        let childless = last.filter(|cached| cached.name == before.name && cached.successor.is_none());
        let is_indexed = childless.is_none();
        match childless {
            Some(cached) => cached.successor = Some(id),
            None => _ = self.index.insert(self.hash(&key), id),
        }
        self.last_name += 1;
        self.block(id).cached =
            Some(CachedBlock { key, name: self.last_name, successor: None, is_indexed, is_fork: false });
        Prefix { name: self.last_name, end: id, ..before }
    }

    /// The block that is cached beside the one in which `prefix` ends in the paged group.
    pub(crate) fn find_beside(&self, prefix: Prefix) -> Option<BlockId> {
        let key = prefix.key_beside();
        self.index.get(&self.hash(&key)).copied().filter(|&id| self.cached(id).is_some_and(|cached| cached.key == key))
    }

    /// Makes `id` that block, unless there is one.
    pub(crate) fn publish_beside(&mut self, id: BlockId, prefix: Prefix) {
        if self.find_beside(prefix).is_none() {
            let key = prefix.key_beside();
            self.index.insert(self.hash(&key), id);
            self.block(id).cached =
                Some(CachedBlock { key, name: prefix.name, successor: None, is_indexed: true, is_fork: false });
        }
    }

    /// Notes that prompts part after `prefix`, if a block is cached beside it.
    pub(crate) fn mark_fork(&mut self, prefix: Prefix) {
        if let Some(cached) = self.find_beside(prefix).and_then(|id| self.block(id).cached.as_mut()) {
            cached.is_fork = true;
        }
    }

    pub(crate) fn is_fork(&self, id: BlockId) -> bool {
        self.cached(id).is_some_and(|cached| cached.is_fork)
    }

    /// Forgets every cached block.
    pub(crate) fn forget_prefixes(&mut self) {
        self.index.clear();
        self.blocks.iter_mut().for_each(|block| block.cached = None);
    }

    fn hash(&self, key: &Key) -> u64 {
        self.hasher.as_ref().map_or(key.1, |hasher| hasher.hash_one(key))
    }

    fn anchor(&self) -> BlockId {
        self.blocks.len() as BlockId - 2
    }

    fn divider(&self) -> BlockId {
        self.anchor() + 1
    }

    fn cached(&self, id: BlockId) -> Option<&CachedBlock> {
        self.blocks[id as usize].cached.as_ref()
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
