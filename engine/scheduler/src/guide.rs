//! What follows the constraints of running requests, beside the steps.

use plimsoll_protocol::{Constraint, Finish, RequestId, TokenId};

/// Says which tokens a constraint allows next. It works while steps run, so a slow constraint holds up no step.
///
/// Each `open` and each `advance` gets one answer from `next`, unless the request is closed first.
pub trait Guide {
    /// Whether it can take `constraint` now. It can if it has no other.
    fn has_room_for(&self, constraint: &Constraint) -> bool;

    /// How many of `open`, from the first on, must be closed for it to take `constraint`. None, if all are not enough.
    fn closings_for(&self, constraint: &Constraint, open: &[RequestId]) -> Option<usize>;

    /// Starts to follow a request, which has generated `output` so far.
    fn open(&mut self, id: RequestId, constraint: Constraint, output: Vec<TokenId>);

    /// The request has generated `token`.
    fn advance(&mut self, id: RequestId, token: TokenId);

    /// Forgets the request. Its room is free at once.
    fn close(&mut self, id: RequestId);

    /// An answer, or how the request must end for want of one. It waits only as long as is worth it: briefly for
    /// one that was just asked for, and a little longer if the caller `is_stalled` with nothing else to do.
    fn next(&mut self, is_stalled: bool) -> Option<(RequestId, Result<Allowed, Finish>)>;
}

/// What may come next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowed {
    /// The tokens that continue the text.
    pub tokens: Mask,
    /// Whether the text may end here.
    pub may_end: bool,
}

/// A set of tokens. Token `t` is bit `t % 32` of word `t / 32`, and there are words for the whole vocabulary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask(pub Vec<u32>);

impl Mask {
    /// The set of `tokens`, in a vocabulary of `vocab`.
    pub fn of(vocab: usize, tokens: impl IntoIterator<Item = TokenId>) -> Self {
        let mut mask = Self(vec![0; vocab.div_ceil(32)]);
        tokens.into_iter().for_each(|token| mask.set(token, true));
        mask
    }

    /// Whether `token` is in it.
    pub fn contains(&self, token: TokenId) -> bool {
        self.0.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// Whether no token is.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub(crate) fn set(&mut self, token: TokenId, is_in: bool) {
        let word = &mut self.0[token as usize / 32];
        *word = *word & !(1 << (token % 32)) | u32::from(is_in) << (token % 32);
    }
}
