//! All that is left to chance in a request. One that is resumed on another replica brings it along.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Nonce {
    pub bits: u128,
    /// When the request came, in seconds since 1970.
    pub created: i64,
}

impl Nonce {
    pub(crate) fn new() -> Self {
        Self { bits: fastrand::u128(..), created: jiff::Timestamp::now().as_second() }
    }

    /// The answer's id, such as `msg_…`.
    pub(crate) fn id(self, prefix: &str) -> String {
        format!("{prefix}{:032x}", self.bits)
    }

    /// The seed of a prompt that has been given none.
    pub(crate) fn seed(self, prompt: usize) -> u64 {
        Rng::with_seed((self.bits as u64).wrapping_add(prompt as u64)).u64(..)
    }

    /// For the ids of its tool calls.
    pub(crate) fn call_ids(self) -> Rng {
        Rng::with_seed((self.bits >> 64) as u64)
    }
}
