//! Fills a step: the running sequences first, then prompts, or else drafts.

use plimsoll_plan::Tokens;

use super::Scheduler;
use crate::sequence::Sequence;

impl Scheduler {
    /// Each was admitted only when its elders had left some room, so all have a place unless one was waiting for a mask.
    pub(super) fn fill(&mut self) {
        self.kv_full = false;
        self.grow_running();
        self.draft();
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.is_fully_scheduled()) {
            self.next.add(sequence, self.limits.max_step_tokens);
        }
        self.admit_waiting();
    }

    fn grow_running(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.is_fully_scheduled() || sequence.grow(&mut self.pool) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.insert(youngest.id, youngest);
                self.preemptions += 1;
                self.kv_full = true;
            }
        }
    }

    /// A prompt has a sure use for the rows and the blocks, so there are no drafts while one could run.
    fn draft(&mut self) {
        let Some(drafter) = self.drafter.as_mut().filter(|drafter| !drafter.is_too_busy(&self.running)) else { return };
        drafter.follow(&mut self.running);
        let admits_none = self.waiting.is_empty() || self.running.len() == self.limits.max_sequences;
        if admits_none && self.running.iter().all(Sequence::is_decoding) {
            drafter.draft(&mut self.running, &mut self.pool);
        }
    }

    /// Strictly in order, or a stream of short prompts could keep a long one out for ever.
    fn admit_waiting(&mut self) {
        while !self.kv_full
            && self.running.len() < self.limits.max_sequences
            && Tokens(self.next.step.tokens.len()) < self.limits.max_step_tokens
            && let Some(mut oldest) = self.waiting.first_entry()
        {
            let mut constraints = self.guide.iter().zip(oldest.get().steerer.unopened());
            if constraints.any(|(guide, constraint)| !guide.has_room_for(constraint)) {
                return;
            }
            if !oldest.get_mut().admit(&mut self.pool) {
                self.kv_full = true;
                return;
            }
            let mut sequence = oldest.remove();
            self.events.extend(sequence.announce().map(|started| (sequence.id, started)));
            self.guide.iter_mut().for_each(|guide| sequence.tell(guide.as_mut()));
            self.next.add(&mut sequence, self.limits.max_step_tokens);
            self.running.push(sequence);
        }
    }
}
