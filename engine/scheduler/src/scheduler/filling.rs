//! Fills a step: the running sequences get their blocks, waiting ones join them, and the rows are divided.

use plimsoll_plan::Tokens;

use super::Scheduler;
use crate::rows;
use crate::sequence::Sequence;

impl Scheduler {
    pub(super) fn fill(&mut self) {
        self.steps += 1;
        self.kv_full = false;
        self.shares.prune();
        if self.limits.adapter_slots > 0 {
            self.turn_adapters();
        }
        self.grow_running();
        let admits_none = self.waiting.len() + self.preempted.len() == 0 || !self.has_free_slot();
        let may_draft = self.follow_for_drafts();
        let has_admitted = self.admit_waiting();
        // Only now, so that none is admitted again in the step that it was pre-empted for.
        while let Some(sequence) = self.preempted.pop() {
            self.enqueue(sequence);
        }

        // A prompt has a sure use for the rows and the blocks, so there are no drafts while one could run.
        if may_draft && admits_none && !has_admitted && self.running.iter().all(Sequence::is_decoding) {
            self.drafter.iter_mut().for_each(|drafter| drafter.draft(&mut self.running, &mut self.pools));
        }
        rows::divide(&self.running, self.limits.max_step_tokens.0, &mut self.rows);
        for (sequence, &rows) in self.running.iter_mut().zip(&self.rows) {
            match rows > 0 && sequence.can_join(&mut self.pools) {
                true => self.next.add(sequence, Tokens(rows), &mut self.pools),
                false => sequence.last_missed = self.steps,
            }
        }
    }

    /// The oldest never gives way here. One request of full length fits the cache, so that one can always go on.
    fn grow_running(&mut self) {
        if self.limits.window.is_some() || self.limits.state_slots > 0 {
            self.running.iter_mut().for_each(|sequence| sequence.slide(&mut self.pools));
        }
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.is_fully_scheduled() || sequence.grow(&mut self.pools) {
                index += 1;
                continue;
            }
            if !std::mem::replace(&mut self.kv_full, true) {
                self.shares.recount(&self.running);
            }
            let victim = (1..self.running.len()).max_by_key(|&place| self.shares.excess(&self.running[place]));
            let victim = victim.unwrap_or(0);
            self.preempt(victim);
            index -= usize::from(victim < index);
        }
    }

    /// Takes the slot and the blocks of the running sequence at `place`.
    pub(super) fn preempt(&mut self, place: usize) {
        let mut sequence = self.running.remove(place);
        self.shares.stop(&sequence);
        sequence.release(&mut self.pools);
        self.preempted.push(sequence);
        self.preemptions += 1;
    }

    /// Returns whether drafts could pay in this step.
    fn follow_for_drafts(&mut self) -> bool {
        let drafter = self.drafter.as_mut().filter(|drafter| !drafter.is_too_busy(&self.running));
        drafter.map(|drafter| drafter.follow(&mut self.running)).is_some()
    }
}
