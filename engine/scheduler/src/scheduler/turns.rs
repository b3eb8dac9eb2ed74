//! Moves sequences into the line and out of it, as their LoRA adapters get slots and lose them.

use std::sync::Arc;

use plimsoll_model::Slots;
use plimsoll_protocol::{Adapter, Event, Finish};

use super::Scheduler;

impl Scheduler {
    /// The adapter that must now go into these slots, if any. [`Self::finish_load`] must follow before the next.
    pub fn take_load(&mut self) -> Option<(Arc<Adapter>, Slots)> {
        self.adapters.take_load()
    }

    /// That adapter is in its slots, or cannot be loaded for this reason, which ends its requests and no others.
    pub fn finish_load(&mut self, outcome: Result<(), String>) {
        let Some(adapter) = self.adapters.finish_load(outcome.is_ok()) else { return };
        let own = self.waiting.values().filter(|sequence| sequence.has_adapter(&adapter));
        let Err(problem) = outcome else { return own.for_each(|sequence| self.shares.enqueue(sequence)) };
        let mut ids = Vec::from_iter(own.map(|sequence| sequence.id));
        self.events.extend(ids.iter().map(|&id| (id, Event::Finished(Finish::AdapterFailed(problem.clone())))));
        self.cancel_all(&mut ids);
    }

    pub(super) fn turn_adapters(&mut self) {
        // Computing again what a pre-emption has lost is no part of a turn, or a long prompt might never get further.
        let advancing = self.running.iter().filter(|sequence| !sequence.is_recomputing());
        self.adapters.count_step(Slots(advancing.fold(0, |all, sequence| all | sequence.slots.0)));
        for evicted in self.adapters.make_room() {
            let waiting = self.waiting.values().filter(|sequence| sequence.has_adapter(&evicted));
            waiting.for_each(|sequence| self.shares.dequeue(sequence));
            while let Some(place) = self.running.iter().rposition(|sequence| sequence.has_adapter(&evicted)) {
                self.preempt(place);
            }
        }
    }
}
