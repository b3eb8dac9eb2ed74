//! Decides who gets a part of a pool, and when. It does no I/O.
//!
//! - A key leaves a seventh of what it holds free, so one that fills the pool shuts no other out.
//! - The key that holds least is served first. Within a key, the oldest and the smallest take turns.
//! - One that does not fit is overtaken by those that do, for as long as it would not fit without them either.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_plan::Bytes;
use plimsoll_protocol::KeyId;

/// A key may hold this many times what is free.
const KEY_TO_FREE: u64 = 7;
/// An ask is small if it comes to no more than this part of the pool with what it leaves free. One that leaves nothing
/// may be a part of something large.
const SMALL: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    key: KeyId,
    size: u64,
    /// What must be left free, for smaller asks.
    spare: u64,
    /// Orders asks of one size.
    effort: usize,
}

impl Ask {
    pub(crate) fn bytes(key: KeyId, size: Bytes) -> Self {
        Self { key, size: size.0, spare: 0, effort: 0 }
    }

    pub(super) fn one(key: KeyId, effort: usize) -> Self {
        Self { key, size: 1, spare: 0, effort }
    }

    pub(crate) fn leaving(self, spare: Bytes) -> Self {
        Self { spare: spare.0, ..self }
    }

    fn rank(&self, number: u64) -> (u64, usize, u64) {
        (self.size + self.spare, self.effort, number)
    }
}

/// Names a waiter: its key, and a number that rises with arrival.
pub(super) type Place = (KeyId, u64);

#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    key: KeyId,
    size: u64,
    is_small: bool,
    /// The waiter that it went ahead of.
    overtook: Option<Place>,
}

impl Grant {
    fn if_small(self) -> u64 {
        if self.is_small { self.size } else { 0 }
    }
}

/// `Waker` is what is handed back when a waiter is served.
pub(super) struct Ledger<Waker> {
    pub size: u64,
    held: u64,
    by_key: BTreeMap<KeyId, KeyUsage>,
    waiting: BTreeMap<Place, (Ask, Waker)>,
    blocked: Option<Blocked>,
    clock: u64,
}

/// One key's part.
#[derive(Default)]
struct KeyUsage {
    held: u64,
    held_by_small: u64,
    served_at: u64,
    /// When it began to wait, or last had the blocked waiter.
    blocked_at: u64,
    by_size: BTreeSet<(u64, usize, u64)>,
    is_turn_of_smallest: bool,
}

/// The waiter whose turn it is, and what those that have overtaken it hold.
struct Blocked {
    place: Place,
    ask: Ask,
    overtaken: u64,
    by_small: u64,
}

impl<Waker> Default for Ledger<Waker> {
    fn default() -> Self {
        Self { size: 0, held: 0, by_key: BTreeMap::new(), waiting: BTreeMap::new(), blocked: None, clock: 0 }
    }
}

impl<Waker> Ledger<Waker> {
    pub(super) fn held_by(&self, key: KeyId) -> u64 {
        self.by_key.get(&key).map_or(0, |usage| usage.held)
    }

    pub(super) fn most_for(&self, key: KeyId) -> u64 {
        if key == KeyId::default() { self.size } else { self.size - self.size / KEY_TO_FREE }
    }

    pub(super) fn take(&mut self, ask: Ask) -> Option<Grant> {
        (ask.size <= self.size && self.may_have(ask)).then(|| self.grant(ask))
    }

    pub(super) fn release(&mut self, grant: Grant) {
        self.held -= grant.size;
        self.by_key.entry(grant.key).and_modify(|usage| {
            usage.held -= grant.size;
            usage.held_by_small -= grant.if_small();
        });
        if let Some(blocked) = self.blocked.as_mut().filter(|blocked| grant.overtook == Some(blocked.place)) {
            blocked.overtaken -= grant.size;
            blocked.by_small -= grant.if_small();
        }
    }

    pub(super) fn wait(&mut self, ask: Ask, waker: Waker) -> Place {
        self.clock += 1;
        let usage = self.by_key.entry(ask.key).or_default();
        if usage.by_size.is_empty() {
            usage.blocked_at = self.clock;
        }
        usage.by_size.insert(ask.rank(self.clock));
        self.waiting.insert((ask.key, self.clock), (ask, waker));
        (ask.key, self.clock)
    }

    /// Takes a waiter out of line, if it is still there.
    pub(super) fn leave(&mut self, place: Place) -> Option<(Ask, Waker)> {
        self.blocked.take_if(|blocked| blocked.place == place);
        let (ask, waker) = self.waiting.remove(&place)?;
        self.by_key.get_mut(&ask.key)?.by_size.remove(&ask.rank(place.1));
        Some((ask, waker))
    }

    /// The next waiter that can be served now.
    pub(super) fn serve(&mut self) -> Option<(Waker, Grant)> {
        self.by_key.retain(|_, usage| usage.held > 0 || !usage.by_size.is_empty());
        if self.blocked.is_none() {
            self.block_next();
        }
        let place = self.unblocked().or_else(|| self.next_that_fits())?;
        self.by_key.get_mut(&place.0)?.is_turn_of_smallest = self.oldest(place.0) == Some(place);
        let (ask, waker) = self.leave(place)?;
        Some((waker, self.grant(ask)))
    }

    /// What small ones hold is what its spare room is for.
    fn unblocked(&self) -> Option<Place> {
        let Blocked { place, ask, by_small, .. } = *self.blocked.as_ref()?;
        (self.size_of(ask) <= self.free() && self.need(ask) <= self.free() + by_small).then_some(place)
    }

    /// Keys take turns at this, or one whose small asks keep it busy would never get room for a large one.
    fn block_next(&mut self) -> Option<()> {
        let firsts = self.by_key.iter().filter_map(|(&key, usage)| Some((usage.blocked_at, self.candidates(key)?[0])));
        let (_, place) = firsts.filter(|(_, place)| !self.may_have(self.waiting[place].0)).min()?;
        self.blocked = Some(Blocked { place, ask: self.waiting[&place].0, overtaken: 0, by_small: 0 });
        self.clock += 1;
        self.by_key.get_mut(&place.0).map(|usage| usage.blocked_at = self.clock)
    }

    fn next_that_fits(&self) -> Option<Place> {
        let fitting = self.by_key.iter().filter_map(|(&key, usage)| {
            let place = self.candidates(key)?.into_iter().find(|place| self.may_have(self.waiting[place].0))?;
            Some((usage.held, usage.served_at, place))
        });
        fitting.min().map(|(.., place)| place)
    }

    /// The oldest and the smallest of a key's waiters, the one whose turn it is first.
    fn candidates(&self, key: KeyId) -> Option<[Place; 2]> {
        let usage = self.by_key.get(&key)?;
        let mut places = [(key, usage.by_size.first()?.2), self.oldest(key)?];
        places.rotate_left(usize::from(!usage.is_turn_of_smallest));
        Some(places)
    }

    fn oldest(&self, key: KeyId) -> Option<Place> {
        self.waiting.range((key, 0)..=(key, u64::MAX)).next().map(|(&place, _)| place)
    }

    fn free(&self) -> u64 {
        self.size.saturating_sub(self.held)
    }

    fn size_of(&self, ask: Ask) -> u64 {
        ask.size.min(self.size)
    }

    /// What must be free for `ask`. It is never more than the pool.
    fn need(&self, ask: Ask) -> u64 {
        // What its key's large ones hold does not count against a small one, or they would hold it up.
        let usage = self.by_key.get(&ask.key).filter(|_| ask.key != KeyId::default());
        let held = usage.map_or(0, |usage| if self.is_small(ask) { usage.held_by_small } else { usage.held });
        let size = self.size_of(ask);
        size + (ask.spare + held / KEY_TO_FREE).min((self.size - size) / 2)
    }

    fn is_small(&self, ask: Ask) -> bool {
        ask.spare > 0 && ask.size + ask.spare <= self.size / SMALL
    }

    fn may_have(&self, ask: Ask) -> bool {
        let may_overtake = |blocked: &Blocked| {
            let (size, need) = (self.size_of(ask), self.need(blocked.ask));
            let are_its_elders_in_the_way = self.held - blocked.overtaken + need > self.size;
            are_its_elders_in_the_way
                || blocked.overtaken + size + need <= self.size
                || (self.is_small(ask) && blocked.by_small + size + self.size_of(blocked.ask) <= self.size)
        };
        self.need(ask) <= self.free() && self.blocked.as_ref().is_none_or(may_overtake)
    }

    fn grant(&mut self, ask: Ask) -> Grant {
        let overtook = self.blocked.as_ref().map(|blocked| blocked.place);
        let grant = Grant { key: ask.key, size: self.size_of(ask), is_small: self.is_small(ask), overtook };
        self.clock += 1;
        self.held += grant.size;
        let usage = self.by_key.entry(ask.key).or_default();
        usage.held += grant.size;
        usage.held_by_small += grant.if_small();
        usage.served_at = self.clock;
        if let Some(blocked) = &mut self.blocked {
            blocked.overtaken += grant.size;
            blocked.by_small += grant.if_small();
        }
        grant
    }
}

#[cfg(test)]
mod tests;
