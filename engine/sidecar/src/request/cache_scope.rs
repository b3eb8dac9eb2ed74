//! Decides which requests share the prefix cache. A hit shows in `cached_tokens` and in the time to the first token, so
//! whoever shares it can test guesses at the others' prompts.

use plimsoll_protocol::{Adapter, CacheScope};
use sha2::{Digest, Sha256};

use crate::keys::KeyName;

/// A digest of the salts that a request gave, so that it has one size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheSalt([u8; 32]);

impl CacheSalt {
    pub(crate) const MAX_BYTES: usize = 1024;

    /// This and one more, which is as private as either.
    pub(crate) fn and(self, salt: &str) -> Self {
        Self(digest(&[&self.0, salt.as_bytes()]))
    }
}

/// The scope of a prompt. Everything that the cache is private to is one part of this digest.
pub(crate) fn derive(key: &KeyName, salt: CacheSalt, adapter: Option<&Adapter>) -> CacheScope {
    CacheScope(digest(&[key.as_str().as_bytes(), &salt.0, adapter.map_or(&[], |it| it.fingerprint.as_bytes())]))
}

/// Each part comes after its length, so no two lists of parts run together alike.
pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 32] {
    let add = |hash: Sha256, part: &&[u8]| hash.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), add).finalize().into()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn salts_that_run_together_alike_have_different_scopes() {
        let lists: [&[&str]; 6] = [&[], &["ab"], &["a", "b"], &["b", "a"], &["ab\0"], &["AB"]];
        let scopes = lists.map(|salts| {
            derive(&KeyName::default(), salts.iter().copied().fold(CacheSalt::default(), CacheSalt::and), None)
        });
        assert_eq!(HashSet::from(scopes).len(), lists.len());
        assert_ne!(digest(&[b"a", b"bc"]), digest(&[b"ab", b"c"]));
    }
}
