//! A step, and whose each of its chunks is.

use std::sync::Arc;

use plimsoll_plan::{Limits, Tokens};
use plimsoll_protocol::RequestId;

use crate::Step;
use crate::groups::Pools;
use crate::sequence::Sequence;

pub(crate) struct Batch {
    pub step: Arc<Step>,
    pub owners: Vec<RequestId>,
    /// Those whose row is void, because its mask came too late. They are in order too.
    pub late: Vec<RequestId>,
}

impl Batch {
    pub(crate) fn with_room_for(limits: &Limits) -> Self {
        Self {
            step: Arc::new(Step::with_room_for(limits)),
            owners: Vec::with_capacity(limits.max_sequences),
            late: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, sequence: &mut Sequence, rows: Tokens, pools: &mut Pools) {
        sequence.join(Arc::make_mut(&mut self.step), rows, pools);
        self.owners.push(sequence.id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        Arc::make_mut(&mut self.step).clear();
        self.owners.clear();
        self.late.clear();
    }
}
