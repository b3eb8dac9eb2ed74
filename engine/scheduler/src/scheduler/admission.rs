//! Chooses the waiting sequences that start, and makes room for them.

use plimsoll_protocol::{KeyId, RequestId};

use super::Scheduler;
use crate::claim::{Claim, PATIENCE};
use crate::rows;
use crate::sequence::Sequence;
use crate::shares::Line;

/// The guide gives room back some time after it is asked to, so it is asked only once in this many steps.
const GUIDE_LAG: u64 = 4;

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
        sequence.admit(&mut self.pool, if is_overdue { PATIENCE } else { 1 });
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
        if self.lacks_guide(id) {
            self.relieve_guide(&claim);
            if self.lacks_guide(id) {
                return Err(lack);
            }
        }
        if self.has_free_slot() && self.waiting[&id].blocks_lacking(&self.pool) == 0 {
            return Ok(());
        }

        self.kv_full |= self.has_free_slot();
        let blocks = || self.waiting[&id].blocks_lacking(&self.pool);
        for victim in claim.victims(&self.running, &mut self.shares, &self.pool, blocks) {
            self.preempt(self.running.partition_point(|sequence| sequence.id < victim));
            if self.waiting[&id].blocks_lacking(&self.pool) == 0 {
                return Ok(());
            }
        }
        Err(lack)
    }

    pub(super) fn has_free_slot(&self) -> bool {
        self.running.len() < self.shares.slots()
    }

    /// One that only took the last free blocks would soon be pre-empted, and its prefill wasted.
    fn has_room_to_grow(&self, sequence: &Sequence) -> bool {
        let growth = self.running.iter().chain([sequence]).map(|sequence| sequence.growth(PATIENCE));
        sequence.blocks_needed().0 + growth.sum::<usize>() <= self.pool.free().0
    }

    fn lacks_guide(&self, id: RequestId) -> bool {
        let mut constraints = self.guide.iter().zip(self.waiting[&id].steerer.unopened());
        constraints.any(|(guide, constraint)| !guide.has_room_for(constraint))
    }

    /// Takes a constraint back from the guide: that of a sequence that waits, or else of one that `claim` can pre-empt.
    fn relieve_guide(&mut self, claim: &Claim) {
        if self.steps < self.guide_relieved_at + GUIDE_LAG {
            return;
        }
        let mut sequence = match self.waiting_in_guide.last().copied().and_then(|id| self.dequeue(id)) {
            Some(sequence) => sequence,
            None => {
                let victims = self.running.iter().enumerate();
                let victims = victims.filter(|(_, other)| other.steerer.is_open() && claim.beats(other, &self.shares));
                let Some((place, _)) = victims.max_by_key(|(_, other)| self.shares.excess(other)) else { return };
                self.preempt(place);
                self.preempted.pop().expect("it has just been pre-empted")
            }
        };
        self.guide.iter_mut().for_each(|guide| sequence.leave_guide(guide.as_mut()));
        self.preempted.push(sequence);
        self.guide_relieved_at = self.steps;
    }
}
