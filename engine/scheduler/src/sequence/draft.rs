//! The draft tokens that a sequence adds to a step.

use plimsoll_protocol::TokenId;

use super::Sequence;
use crate::drafts::Index;
use crate::groups::Pools;

impl Sequence {
    pub(crate) fn look_up(&mut self, index: &mut Index, budget: &mut usize) {
        self.lookup.catch_up(index, &self.tokens, self.prompt_length, budget);
    }

    /// Whether it has no more than its latest token to run.
    pub(crate) fn is_decoding(&self) -> bool {
        self.computed + 1 >= self.length()
    }

    /// The tokens that could follow its latest in a step, each with the chance that the sample after it is of use.
    pub(crate) fn draft_tokens(&self) -> impl Iterator<Item = (TokenId, f32)> {
        let (next, in_flight) = (self.length(), self.length() - self.tokens.len());
        let room = self.longest.0.min(self.rules.same_until(next)).saturating_sub(next + 1);
        let draft_tokens = self.lookup.draft_tokens(&self.tokens).take(in_flight + room);
        draft_tokens.take_while(|&(token, _)| !self.rules.stops_at(token)).skip(in_flight)
    }

    /// Adds one of its draft tokens to its next chunk, unless that needs a block and none is free.
    pub(crate) fn lengthen_draft(&mut self, pools: &mut Pools) {
        self.draft += usize::from(self.tables.grow(pools, self.length() + self.draft + 1));
    }

    /// Forgets the rows from position `end` on, and gives back their blocks.
    pub(super) fn take_back(&mut self, end: usize, pools: &mut Pools) {
        (self.computed, self.next_sample_position) = (end, end + 1);
        self.tables.truncate(pools, end);
    }
}
