//! Whose mask is made next.

use std::collections::VecDeque;
use std::time::Duration;

use plimsoll_protocol::RequestId;

/// Half of the time goes to the request that has waited longest, so none starves. The other half goes to the one
/// whose last mask was cheapest, so a light constraint waits for two heavy commands at most, however many there are.
#[derive(Default)]
pub(super) struct Turns {
    /// Oldest first. A request is in it at most once.
    waiting: VecDeque<Turn>,
    /// The time that has gone to the oldest, and to the cheapest.
    spent: [Duration; 2],
}

struct Turn {
    id: RequestId,
    expected: Duration,
    spent: Duration,
}

impl Turns {
    /// The request needs a mask, which is `expected` to take this long.
    pub(super) fn push(&mut self, id: RequestId, expected: Duration) {
        self.waiting.push_back(Turn { id, expected, spent: Duration::ZERO });
    }

    pub(super) fn remove(&mut self, id: RequestId) {
        self.waiting.retain(|turn| turn.id != id);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Gives one request a turn. `work` says how long it took, and whether the mask is done. If so, returns the request
    /// and the time of all of its turns.
    pub(super) fn run(&mut self, work: impl FnOnce(RequestId) -> (Duration, bool)) -> Option<(RequestId, Duration)> {
        let is_by_cost = self.spent[1] <= self.spent[0];
        let cost = |&place: &usize| self.waiting[place].expected.max(self.waiting[place].spent);
        let place = if is_by_cost { (0..self.waiting.len()).min_by_key(cost)? } else { 0 };
        let turn = self.waiting.get_mut(place)?;
        let (took, is_done) = work(turn.id);
        turn.spent += took;
        self.spent[usize::from(is_by_cost)] += took;
        is_done.then(|| self.waiting.remove(place))?.map(|turn| (turn.id, turn.spent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order of `count` turns, among requests of these costs in microseconds that ask again at once.
    fn order(costs: &[u64], count: usize) -> Vec<u64> {
        let mut turns = Turns::default();
        let cost = |id: RequestId| Duration::from_micros(costs[id.0 as usize]);
        (0..costs.len() as u64).map(RequestId).for_each(|id| turns.push(id, cost(id)));
        let turn = |_| {
            let (id, took) = turns.run(|id| (cost(id), true)).unwrap();
            turns.push(id, took);
            id.0
        };
        (0..count).map(turn).collect()
    }

    #[test]
    fn a_light_constraint_passes_the_heavy_ones_and_they_still_get_their_turns() {
        let order = order(&[[1000; 100].as_slice(), &[100]].concat(), 1200);
        assert!(order.windows(3).all(|turns| turns.contains(&100)), "{order:?}");
        assert!((0..100).all(|heavy| order.contains(&heavy)));
    }

    #[test]
    fn a_long_rebuild_shares_the_time_though_its_last_mask_was_the_cheapest() {
        let (mut turns, slice) = (Turns::default(), Duration::from_millis(10));
        turns.push(RequestId(0), Duration::ZERO);
        turns.push(RequestId(1), slice / 10);
        let done: Vec<_> = (0..3).filter_map(|_| turns.run(|id| (slice, id.0 == 1))).collect();
        assert_eq!(done, [(RequestId(1), slice)]);
    }
}
