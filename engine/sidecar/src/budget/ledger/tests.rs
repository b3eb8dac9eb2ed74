use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SIZE: u64 = 3200;

fn ledger() -> Ledger<&'static str> {
    Ledger { size: SIZE, ..Ledger::default() }
}

fn ask(key: u64, size: u64) -> Ask {
    Ask::bytes(KeyId(key), Bytes(size))
}

/// The order in which the waiters are served, if each is done before the next is.
fn order(ledger: &mut Ledger<&'static str>) -> Vec<&'static str> {
    std::iter::from_fn(|| ledger.serve().map(|(name, grant)| (name, ledger.release(grant)).0)).collect()
}

#[test]
fn a_key_that_takes_all_that_it_can_leaves_room_for_others_and_comes_down_to_an_equal_share() {
    let mut ledger = ledger();
    let fill = |ledger: &mut Ledger<_>, key| Vec::from_iter(std::iter::from_fn(|| ledger.take(ask(key, 10))));
    let mut first = fill(&mut ledger, 1);
    assert_eq!((first.len(), fill(&mut ledger, 2).len()), (280, 35));
    for _ in 0..200 {
        ledger.release(first.pop().unwrap());
        first.extend(fill(&mut ledger, 1));
        fill(&mut ledger, 2);
    }
    assert!(ledger.held_by(KeyId(1)).abs_diff(ledger.held_by(KeyId(2))) <= 80);
    assert!(ledger.take(ask(3, 10)).is_some());
}

#[test]
fn with_no_keys_all_of_the_pool_is_used() {
    let mut ledger = ledger();
    assert_eq!(std::iter::from_fn(|| ledger.take(ask(0, 10))).count(), 320);
}

#[test]
fn the_key_that_holds_least_is_first_and_within_a_key_the_oldest_and_the_smallest_take_turns() {
    let mut ledger = ledger();
    ledger.take(ask(1, 1));
    for (key, size, name) in [(1, 900, "a"), (1, 800, "b"), (1, 700, "c"), (1, 5, "chat"), (2, 999, "other key")] {
        ledger.wait(ask(key, size), name);
    }
    assert_eq!(order(&mut ledger), ["other key", "a", "chat", "b", "c"]);
}

#[test]
fn one_that_does_not_fit_blocks_none_that_does() {
    let mut ledger = ledger();
    let slow_reader = ledger.take(ask(0, 1000)).unwrap();
    for (size, name) in [(2500, "large"), (1000, "medium"), (5, "chat")] {
        ledger.wait(ask(0, size), name);
    }
    assert_eq!(order(&mut ledger), ["chat", "medium"]);
    ledger.release(slow_reader);
    assert_eq!(order(&mut ledger), ["large"]);
}

#[test]
fn a_small_one_passes_even_while_the_pool_is_being_cleared_for_a_large_one() {
    let mut ledger = ledger();
    let elder = ledger.take(ask(0, 1000)).unwrap();
    ledger.wait(ask(0, 2500), "large");
    assert!(ledger.serve().is_none() && ledger.take(ask(0, 1000)).is_some());
    ledger.release(elder);
    assert!(ledger.serve().is_none() && ledger.take(ask(0, 1000)).is_none());
    assert!(ledger.take(ask(0, 5).leaving(Bytes(40))).is_some());
}

#[test]
fn a_small_one_is_not_held_up_by_its_keys_large_ones() {
    let mut ledger = ledger();
    for key in [1, 2] {
        while ledger.take(ask(key, 20).leaving(Bytes(160))).is_some() {}
    }
    assert!(ledger.free() < ledger.held_by(KeyId(1)) / KEY_TO_FREE);
    assert!(ledger.take(ask(1, 5).leaving(Bytes(40))).is_some());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// Each client of the stream asks again as soon as it is done, so the pool is never left empty by chance.
    #[test]
    fn nobody_starves_under_an_endless_stream_and_no_more_is_held_than_there_is(
        stream in vec((0..3u64, prop_oneof![1..50u64, 50..1500u64], 0..400u64), 1..20),
        (key, size, spare) in (0..3u64, 1..SIZE + 100, 0..400u64),
    ) {
        let mut ledger = Ledger { size: SIZE, ..Ledger::default() };
        let mut held = VecDeque::new();
        stream.iter().for_each(|&(key, size, spare)| {
            let own = ask(key, size).leaving(Bytes(spare));
            ledger.wait(own, Some(own));
        });
        let is_served = (0..400).any(|round| {
            if round == 20 {
                ledger.wait(ask(key, size).leaving(Bytes(spare)), None);
            }
            held.extend(std::iter::from_fn(|| ledger.serve()));
            assert!(held.iter().map(|(_, grant)| grant.size).sum::<u64>() <= SIZE);
            let (again, grant) = held.pop_front().unwrap();
            ledger.release(grant);
            again.map(|own| ledger.wait(own, again)).is_none()
        });
        prop_assert!(is_served);
    }
}
