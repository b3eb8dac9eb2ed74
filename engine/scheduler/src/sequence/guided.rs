//! A sequence's dealings with the guide.

use plimsoll_protocol::{Finish, RequestId};

use super::Sequence;
use crate::groups::Pools;
use crate::{Allowed, Guide, LogitsProcessor};

/// The guide knows a sequence by a new name each time that it is opened, so that a late answer is not taken for a
/// new one. A name is the sequence's id in these low bits, under the count of its closings.
const ID_BITS: u32 = 48;

impl Sequence {
    /// What the guide knows it by.
    pub(crate) fn name(&self) -> RequestId {
        RequestId(self.id.0 | u64::from(self.closings) << ID_BITS)
    }

    /// The id of the sequence that the guide knows by `name`.
    pub(crate) fn id_in(name: RequestId) -> RequestId {
        RequestId(name.0 & ((1 << ID_BITS) - 1))
    }

    /// Gives `guide` its constraint, or its latest token, if it is yet to hear of either.
    pub(crate) fn tell(&mut self, guide: &mut dyn Guide) {
        // One that has been pre-empted is opened only once there is room for it.
        let is_running = !self.tables.is_empty();
        if is_running && let Some(constraint) = self.rules.open() {
            self.followed = Some(Box::new(constraint.clone()));
            guide.open(self.name(), constraint, self.tokens[self.prompt_length..].to_vec());
        } else if self.next_report + usize::from(self.awaits_mask) == self.next_sample_position && self.rules.sampled()
        {
            guide.advance(self.name(), self.tokens[self.tokens.len() - 1]);
        }
    }

    /// A row can go ahead of its mask only if it can be taken back. For a state, this takes the second slot that needs.
    pub(crate) fn can_join(&mut self, pools: &mut Pools) -> bool {
        !self.rules.is_sampling() || self.tables.keep_state(pools)
    }

    /// The logits processor of the row that went ahead. If the mask is not there yet, the row is to run again.
    pub(crate) fn mask_or_rewind(&mut self, pools: &mut Pools) -> Option<LogitsProcessor> {
        let is_late = !self.rules.can_sample();
        self.awaits_mask = false;
        self.tables.choose_state(pools, is_late);
        if is_late {
            self.furthest = self.computed - 1;
            self.take_back(self.furthest, pools);
            return None;
        }
        self.rules.processor_for(self.last_sample, self.next_sample_position - 1)
    }

    /// Makes `guide` forget it, until it is told again.
    pub(crate) fn leave_guide(&mut self, guide: &mut dyn Guide) {
        if let Some(constraint) = self.followed.take() {
            guide.close(self.name());
            self.rules.close(*constraint);
            self.closings = self.closings.wrapping_add(1);
        }
    }

    /// Takes in what may come next. Returns how it ended, if it has.
    pub(crate) fn hear(&mut self, name: RequestId, answer: Result<Allowed, Finish>) -> Option<Finish> {
        if name == self.name() {
            self.rules.hear(answer, self.tokens.len());
        }
        self.constraint_ending()
    }

    /// A prompt is scored to its end first.
    pub(super) fn constraint_ending(&self) -> Option<Finish> {
        self.rules.ending().filter(|_| self.next_report >= self.prompt_length)
    }
}
