//! The prefix cache: finds the blocks that hold the start of a prompt.
//!
//! A pool forgets a block's name when it reuses the block, and tells no index. So an entry here counts only while its
//! block has the name, and evicting costs no lookup.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};

use plimsoll_plan::{BLOCK_TOKENS, Blocks};
use plimsoll_protocol::{CacheScope, TokenId};

use crate::BlockId;
use crate::blocks::{BlockPool, Name};

/// All the tokens from position 0 to the end of a full block. Prefixes are matched on the tokens themselves, so no
/// collision of hashes can hand one request another's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Prefix {
    pub scope: CacheScope,
    name: Option<Name>,
    /// The block that it ended in, which may have been reused since.
    end: BlockId,
}

impl Prefix {
    /// What comes before the first block of every sequence in `scope`.
    pub(crate) fn root(scope: CacheScope) -> Self {
        Self { scope, name: None, end: 0 }
    }
}

type BlockTokens = [TokenId; BLOCK_TOKENS];
/// The scope and the name of the prefix before a block, and the block's tokens.
type Key = (CacheScope, Option<Name>, BlockTokens);

/// What a block was last cached as.
#[derive(Clone, Copy, Default)]
struct CachedBlock {
    key: Key,
    /// The first block that was cached after this one. It may have been reused since, which its key then shows.
    successor: Option<BlockId>,
}

/// The paged group's index, which names the prefixes.
pub(crate) struct ByTokens {
    cached: Vec<CachedBlock>,
    /// The blocks that were cached as no block's successor, each until it is cached again. Prefixes seldom fork, so they are few.
    /// It goes by a hash of the key, to save memory. The block has the key itself, so a collision only costs a miss.
    by_hash: HashMap<u64, BlockId, foldhash::fast::FixedState>,
    /// Whether each block's last key went into `by_hash`. Kept outside `cached`, so that publishing need not read that.
    is_hashed: Vec<bool>,
    hasher: RandomState,
    next_name: Name,
}

impl BlockPool<ByTokens> {
    pub(crate) fn paged(count: Blocks) -> Self {
        let (cached, is_hashed) = (vec![CachedBlock::default(); count.0], vec![false; count.0]);
        let by_hash = HashMap::with_capacity_and_hasher(count.0, Default::default());
        Self::new(count, ByTokens { cached, by_hash, is_hashed, hasher: RandomState::new(), next_name: Name::MIN })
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
        let (ByTokens { cached, by_hash, hasher, .. }, key) = (&self.index, (before.scope, before.name, *tokens));
        let cached_in = |end: BlockId| {
            let name = self.name(end).filter(|_| cached[end as usize].key == key)?;
            Some(Prefix { name: Some(name), end, ..before })
        };
        let indexed = || cached_in(*by_hash.get(&hasher.hash_one(key))?);
        match self.caches(before.end, &before) {
            true => cached_in(cached[before.end as usize].successor?).or_else(indexed),
            false => indexed(),
        }
    }

    /// Caches a full block that follows `prefix`, unless another holds the same. Moves `prefix` on to its end.
    pub(crate) fn publish(&mut self, id: BlockId, prefix: &mut Prefix, tokens: &BlockTokens) {
        let is_first = self.caches(prefix.end, prefix) && self.index.cached[prefix.end as usize].successor.is_none();
        if !is_first && let Some(twin) = self.find(*prefix, tokens) {
            return *prefix = twin;
        }
        let ByTokens { cached, by_hash, is_hashed, hasher, next_name } = &mut self.index;
        let own = &mut cached[id as usize];
        // What it held before may be cached in another block by now.
        if std::mem::replace(&mut is_hashed[id as usize], !is_first)
            && let Entry::Occupied(entry) = by_hash.entry(hasher.hash_one(own.key))
            && *entry.get() == id
        {
            entry.remove();
        }
        *own = CachedBlock { key: (prefix.scope, prefix.name, *tokens), successor: None };
        match is_first {
            true => cached[prefix.end as usize].successor = Some(id),
            false => _ = by_hash.insert(hasher.hash_one(own.key), id),
        }
        let name = std::mem::replace(next_name, next_name.saturating_add(1));
        self.set_name(id, name);
        (prefix.name, prefix.end) = (Some(name), id);
    }
}

/// Another group's index.
pub(crate) struct Beside {
    /// For each block of the paged group, the one that was last cached beside it.
    blocks: Vec<BlockId>,
    /// Names rise, so a later one than this needs no lookup.
    newest: Option<Name>,
}

impl BlockPool<Beside> {
    /// A pool of `count` blocks, beside a paged group of so many.
    pub(crate) fn beside(count: Blocks, paged: Blocks) -> Self {
        Self::new(count, Beside { blocks: vec![0; if count.0 > 0 { paged.0 } else { 0 }], newest: None })
    }

    /// The block that is cached for the end of `prefix`.
    pub(crate) fn find(&self, prefix: &Prefix) -> Option<BlockId> {
        self.index.blocks.get(prefix.end as usize).copied().filter(|&id| self.caches(id, prefix))
    }

    /// Caches `id` for the end of `prefix`, unless another block is. `prefix` must be cached in the paged group.
    pub(crate) fn publish(&mut self, id: BlockId, prefix: &Prefix) {
        if let Some(name) = prefix.name.filter(|_| prefix.name > self.index.newest || self.find(prefix).is_none()) {
            self.index.blocks[prefix.end as usize] = id;
            self.index.newest = self.index.newest.max(prefix.name);
            self.set_name(id, name);
        }
    }
}

impl<Index> BlockPool<Index> {
    fn caches(&self, id: BlockId, prefix: &Prefix) -> bool {
        prefix.name.is_some() && self.name(id) == prefix.name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_was_last_cached_is_found_and_the_index_never_outgrows_the_pool() {
        const COUNT: usize = 5;
        let (mut pool, mut rng) = (BlockPool::paged(Blocks(COUNT)), fastrand::Rng::with_seed(1));
        let (scope, mut held) = (CacheScope::default(), [None; COUNT]);
        for _ in 0..2000 {
            // Few texts, so that one comes back in another block while its old entry is still there.
            let (id, token) = (pool.allocate().unwrap(), rng.u32(..12));
            held[id as usize] = None;
            if rng.bool() {
                let mut prefix = Prefix::root(scope);
                pool.publish(id, &mut prefix, &[token; BLOCK_TOKENS]);
                held[prefix.end as usize] = Some(token);
            }
            pool.release_one(id, rng.bool());
            if rng.usize(..50) == 0 {
                pool.forget_prefixes();
                held = [None; COUNT];
            }

            for token in 0..12 {
                let found = pool.matches(scope, &[token; BLOCK_TOKENS]).next().map(|(id, _)| id as usize);
                assert_eq!(found, held.iter().position(|&held| held == Some(token)));
            }
            assert!(pool.index.by_hash.len() <= COUNT);
        }
    }
}
