//! Chooses the waiting sequences that start, and makes room for them.

use plimsoll_protocol::{KeyId, RequestId};

use super::Scheduler;
use crate::claim::{Claim, PATIENCE};
use crate::groups::Counts;
use crate::rows;
use crate::sequence::Sequence;
use crate::shares::Line;

/// What a sequence could not get.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lack {
    Rows,
    Slot,
    Room,
}

/// Whose turn it is, as a candidate sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// Its own, which it has had for long without finding room.
    Overdue,
    Own,
    /// That of one which cannot start yet.
    Anothers,
}

impl Scheduler {
    /// The key with the least running goes first, for one sequence at a time. Returns whether any has started.
    pub(super) fn admit_waiting(&mut self) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        self.shares.recount(&self.running);
        let mut decoding = self.running.iter().filter(|sequence| sequence.rows_ready() == 1).count();
        let (mut keys, mut has_admitted) = (Vec::from_iter(self.shares.keys()), false);
        while let Some(place) = (0..keys.len()).min_by_key(|&place| {
            let share = self.shares.of(keys[place]);
            (share.load, share.first(Line::Oldest))
        }) {
            match self.admit_one(keys[place], rows::for_prompts(self.limits.max_step_tokens.0, decoding)) {
                Some(rows) => (has_admitted, decoding) = (true, decoding + usize::from(rows == 1)),
                None => _ = keys.swap_remove(place),
            }
        }
        has_admitted
    }

    /// Starts the first of the key's candidates that can start, and returns the rows that it has ready.
    fn admit_one(&mut self, key: KeyId, prompt_rows: usize) -> Option<usize> {
        let share = self.shares.of(key);
        let oldest = share.first(Line::Oldest)?;
        let blocked_at = share.blocked.filter(|&(id, _)| id == oldest).map(|(_, step)| step);
        let is_overdue = blocked_at.is_some_and(|step| self.steps - step >= PATIENCE as u64);
        let mut lines = [Line::Oldest, Line::Shortest, Line::ShortestGuided, Line::Smallest];
        let is_turn_of_shortest = share.is_turn_of_shortest && !is_overdue;
        if is_turn_of_shortest {
            lines[..3].rotate_left(1);
        }
        let candidates = lines.map(|line| share.first(line));
        for (tried, &id) in candidates.iter().enumerate() {
            let is_untried = |own: &RequestId| !candidates[..tried].contains(&id) && self.waiting.contains_key(own);
            let Some(id) = id.filter(is_untried) else { continue };
            let is_overdue = is_overdue && id == oldest;
            let turn = match (is_overdue, id == oldest || (is_turn_of_shortest && tried < 2)) {
                (true, _) => Turn::Overdue,
                (false, true) => Turn::Own,
                (false, false) => Turn::Anothers,
            };
            match self.make_room(id, prompt_rows, turn) {
                Ok(()) => {
                    self.shares.of_mut(key).is_turn_of_shortest = id == oldest;
                    return self.start(id, is_overdue);
                }
                Err(Lack::Room) if id == oldest => {
                    self.shares.of_mut(key).blocked = Some((id, blocked_at.unwrap_or(self.steps)));
                }
                Err(_) => {}
            }
        }
        None
    }

    fn start(&mut self, id: RequestId, is_overdue: bool) -> Option<usize> {
        let mut sequence = self.dequeue(id)?;
        sequence.slots = sequence.adapter.as_ref().and_then(|it| self.adapters.slots(it)).unwrap_or_default();
        sequence.admit(&mut self.pools, if is_overdue { PATIENCE } else { 1 });
        self.events.extend(sequence.announce().map(|started| (id, started)));
        self.guide.iter_mut().for_each(|guide| sequence.tell(guide.as_mut()));
        self.shares.start(&sequence);
        let (rows, share) = (sequence.rows_ready(), self.shares.of_mut(sequence.owner.key));
        share.blocked.take_if(|&mut (blocked, _)| blocked == id);
        self.running.insert(self.running.partition_point(|other| other.id < id), sequence);
        Some(rows)
    }

    /// Pre-empts what it takes for the waiting sequence `id` to start, if it has a claim to that much.
    fn make_room(&mut self, id: RequestId, prompt_rows: usize, turn: Turn) -> Result<(), Lack> {
        let sequence = &self.waiting[&id];
        if !self.limits.has_cache() {
            // All that runs is over within a step, so nothing is worth pre-empting.
            let fits = self.shares.backlog() + sequence.length() <= self.limits.max_step_tokens.0;
            return if fits && self.has_free_slot() { Ok(()) } else { Err(Lack::Rows) };
        }
        let share = self.shares.of(sequence.owner.key);
        // Prompts of like length are better run one after another: most end sooner, and can reuse each other's blocks.
        if share.backlog >= prompt_rows && share.least_backlog.is_some_and(|least| 2 * sequence.length() > least) {
            return Err(Lack::Rows);
        }
        let lack = if self.has_free_slot() { Lack::Room } else { Lack::Slot };
        let is_overdue = turn == Turn::Overdue && lack == Lack::Room;
        let claim = Claim::new(sequence, &self.running, &self.shares, &self.limits, is_overdue);
        if turn == Turn::Anothers && !claim.is_brief() && !self.has_room_to_grow(sequence) {
            self.kv_full |= lack == Lack::Room;
            return Err(lack);
        }
        let mut victims = Vec::new();
        if !self.has_slot_and_blocks(id) {
            self.kv_full |= self.has_free_slot() && !self.lacks_guide(id);
            let blocks = || self.waiting[&id].blocks_lacking(&self.pools);
            victims = claim.victims(&self.running, &mut self.shares, &self.pools, blocks);
            if victims.is_empty() {
                return Err(lack);
            }
        }
        // All at once or none: those that left one at a time would be back before the next had gone.
        if self.lacks_guide(id) {
            self.guide_victims(id, &claim).ok_or(lack)?.into_iter().for_each(|victim| self.take_from_guide(victim));
        }
        for victim in victims {
            if let Some(place) = self.place_of(victim).filter(|_| !self.has_slot_and_blocks(id)) {
                self.preempt(place);
            }
        }
        if self.has_slot_and_blocks(id) { Ok(()) } else { Err(lack) }
    }

    fn place_of(&self, id: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    fn has_slot_and_blocks(&self, id: RequestId) -> bool {
        self.has_free_slot() && self.waiting[&id].blocks_lacking(&self.pools).is_zero()
    }

    pub(super) fn has_free_slot(&self) -> bool {
        self.running.len() < self.shares.slots()
    }

    /// One that only took the last free blocks would soon be pre-empted, and its prefill wasted.
    fn has_room_to_grow(&self, sequence: &Sequence) -> bool {
        let growth = self.running.iter().chain([sequence]).map(|sequence| sequence.growth(&self.pools, PATIENCE));
        growth.fold(self.pools.needs(sequence.length()), Counts::plus).minus(self.pools.free()).is_zero()
    }

    fn lacks_guide(&self, id: RequestId) -> bool {
        let mut constraints = self.guide.iter().zip(self.waiting[&id].rules.unopened());
        constraints.any(|(guide, constraint)| !guide.has_room_for(constraint))
    }

    /// Whose constraints must go for that of `id`: first of sequences that wait, then of those that `claim` can pre-empt.
    fn guide_victims(&mut self, id: RequestId, claim: &Claim) -> Option<Vec<RequestId>> {
        let waiting = self.waiting_in_guide.iter().rev().map(|id| &self.waiting[id]);
        let preempted = self.preempted.iter().filter(|sequence| sequence.rules.is_open());
        let running = claim.constrained_victims(&self.running, &mut self.shares);
        let names = Vec::from_iter(waiting.chain(preempted).chain(running).map(Sequence::name));
        let count = self.guide.as_ref()?.closings_for(self.waiting[&id].rules.unopened()?, &names)?;
        Some(names[..count].iter().copied().map(Sequence::id_in).collect())
    }

    /// Closes the constraint of `id`, which then sits this step out.
    fn take_from_guide(&mut self, id: RequestId) {
        match self.place_of(id) {
            Some(place) => self.preempt(place),
            None => self.dequeue(id).into_iter().for_each(|sequence| self.preempted.push(sequence)),
        }
        let sequence = self.preempted.iter_mut().rfind(|sequence| sequence.id == id);
        sequence.into_iter().zip(&mut self.guide).for_each(|(sequence, guide)| sequence.leave_guide(guide.as_mut()));
    }
}
