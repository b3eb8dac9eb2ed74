//! What each API key and each of its requests has running, and which of their waiting sequences are next.
//!
//! A request is in line with its oldest waiting sequence alone, so finding the next takes no scan of the queue.

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_plan::Limits;
use plimsoll_protocol::{KeyId, Owner, RequestId};

use crate::sequence::Sequence;

/// The lines that a key's requests stand in. In all but the last, one with fewer sequences running is ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Line {
    /// By its first submission, so that a stream that was paused does not queue twice.
    Oldest,
    /// By the tokens that it is expected to come to, with its constraint counted as some more.
    Shortest,
    /// The same for those that need the guide, which may be full while there is room for the others.
    ShortestGuided,
    /// By what it needs now. If this one does not fit, none does.
    Smallest,
}

type Place = (Line, u32, u64, RequestId);

/// A waiting sequence, as it was when it began to wait.
#[derive(Clone, Copy)]
struct Demand {
    first_id: RequestId,
    length: u32,
    expected_length: u32,
    needs_guide: bool,
}

/// One key's part of the scheduler.
#[derive(Default)]
pub(crate) struct Share {
    /// The sum of its running sequences' [weights](Shares::weight).
    pub load: usize,
    /// The rows that its running prompts have left, and the fewest that any of them has.
    pub backlog: usize,
    pub least_backlog: Option<usize>,
    /// The same rows, with those of its sequences that have only one.
    rows: usize,
    /// Its oldest waiting sequence, and the step at which that first found a slot but no room.
    pub blocked: Option<(RequestId, u64)>,
    /// The oldest and the shortest take turns, so that the first does not starve and the second does not queue.
    pub is_turn_of_shortest: bool,
    running: usize,
    running_by_request: BTreeMap<u64, usize>,
    waiting: BTreeMap<(u64, RequestId), Demand>,
    lines: BTreeSet<Place>,
}

impl Share {
    pub(crate) fn first(&self, line: Line) -> Option<RequestId> {
        let first = self.lines.range((line, 0, 0, RequestId(0))..).next();
        first.filter(|place| place.0 == line).map(|place| place.3)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn running_of(&self, request: u64) -> usize {
        self.running_by_request.get(&request).copied().unwrap_or(0)
    }

    /// Whether any of its requests has more than one sequence running.
    pub(crate) fn has_batch(&self) -> bool {
        self.running > self.running_by_request.len()
    }

    fn places(&self, request: u64) -> Option<[Place; 3]> {
        let (&(_, id), demand) =
            self.waiting.range((request, RequestId(0))..).next().filter(|(at, _)| at.0 == request)?;
        let running = self.running_of(request) as u32;
        let shortest = if demand.needs_guide { Line::ShortestGuided } else { Line::Shortest };
        Some([
            (Line::Oldest, running, demand.first_id.0, id),
            (shortest, running, demand.expected_length.into(), id),
            (Line::Smallest, demand.needs_guide.into(), demand.length.into(), id),
        ])
    }

    fn add_backlog(&mut self, sequence: &Sequence) {
        self.rows += sequence.rows_ready();
        if let rows @ 2.. = sequence.rows_ready() {
            self.backlog += rows;
            self.least_backlog = Some(self.least_backlog.map_or(rows, |least| least.min(rows)));
        }
    }
}

/// The shares of the keys that have a sequence open.
pub(crate) struct Shares {
    keys: BTreeMap<KeyId, Share>,
    slots: usize,
    blocks: usize,
}

impl Shares {
    pub(crate) fn new(limits: &Limits) -> Self {
        let slots = limits.max_sequences.min(limits.max_step_tokens.0);
        Self { keys: BTreeMap::new(), slots, blocks: limits.kv_tokens.blocks().0 }
    }

    /// How many sequences may run.
    pub(crate) fn slots(&self) -> usize {
        self.slots
    }

    /// Its dominant share: its part of the slots or of the blocks, whichever is larger, times the number of both.
    pub(crate) fn weight(&self, sequence: &Sequence) -> usize {
        self.blocks.max(sequence.blocks_needed().0 * self.slots)
    }

    pub(crate) fn of(&self, key: KeyId) -> &Share {
        &self.keys[&key]
    }

    pub(crate) fn of_mut(&mut self, key: KeyId) -> &mut Share {
        self.keys.entry(key).or_default()
    }

    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = KeyId> {
        self.keys.keys().copied()
    }

    /// The rows that all the running sequences have ready.
    pub(crate) fn backlog(&self) -> usize {
        self.keys.values().map(|share| share.rows).sum()
    }

    /// The greater this is, the sooner a running sequence gives up its place.
    pub(crate) fn excess(&self, sequence: &Sequence) -> (usize, usize, RequestId) {
        let share = self.of(sequence.owner.key);
        (share.load, if share.has_batch() { share.running_of(sequence.owner.request) } else { 1 }, sequence.id)
    }

    /// Brings the loads and the backlogs up to date, since every step changes them.
    pub(crate) fn recount(&mut self, running: &[Sequence]) {
        self.keys
            .values_mut()
            .for_each(|share| (share.load, share.backlog, share.least_backlog, share.rows) = (0, 0, None, 0));
        for sequence in running {
            let weight = self.weight(sequence);
            let share = self.of_mut(sequence.owner.key);
            share.load += weight;
            share.add_backlog(sequence);
        }
    }

    /// Forgets the keys that have nothing open.
    pub(crate) fn prune(&mut self) {
        self.keys.retain(|_, share| share.running + share.waiting() > 0);
    }

    pub(crate) fn enqueue(&mut self, sequence: &Sequence) {
        let demand = Demand {
            first_id: sequence.first_id,
            length: sequence.length() as u32,
            expected_length: (sequence.size() + sequence.expected_output()) as u32,
            needs_guide: sequence.rules.unopened().is_some(),
        };
        self.change(sequence.owner, |share| _ = share.waiting.insert((sequence.owner.request, sequence.id), demand));
    }

    pub(crate) fn dequeue(&mut self, sequence: &Sequence) {
        self.change(sequence.owner, |share| _ = share.waiting.remove(&(sequence.owner.request, sequence.id)));
    }

    pub(crate) fn start(&mut self, sequence: &Sequence) {
        self.restart(sequence);
        self.of_mut(sequence.owner.key).add_backlog(sequence);
    }

    /// Undoes [`Self::stop`].
    pub(crate) fn restart(&mut self, sequence: &Sequence) {
        let weight = self.weight(sequence);
        self.change(sequence.owner, |share| {
            share.running += 1;
            *share.running_by_request.entry(sequence.owner.request).or_default() += 1;
            share.load += weight;
        });
    }

    pub(crate) fn stop(&mut self, sequence: &Sequence) {
        let (weight, request) = (self.weight(sequence), sequence.owner.request);
        self.change(sequence.owner, |share| {
            share.running -= 1;
            share.load = share.load.saturating_sub(weight);
            match share.running_of(request) {
                ..=1 => _ = share.running_by_request.remove(&request),
                running => _ = share.running_by_request.insert(request, running - 1),
            }
        });
    }

    fn change(&mut self, owner: Owner, change: impl FnOnce(&mut Share)) {
        let share = self.of_mut(owner.key);
        share.places(owner.request).iter().flatten().for_each(|place| _ = share.lines.remove(place));
        change(share);
        share.lines.extend(share.places(owner.request).into_iter().flatten());
    }
}
