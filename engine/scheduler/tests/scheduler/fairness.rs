//! No key and no request holds up another. All waits are in steps.

use plimsoll_plan::Limits;
use plimsoll_protocol::{Generation, KeyId, Owner, RequestId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::behaviour::outputs;
use crate::fake::VOCAB;
use crate::guide::{up_to, weighing};
use crate::{Engine, limits, request};

/// With one to queue a step behind another, and one for a sequence that has just started to make some use of that.
const A_FEW_STEPS: usize = 4;

fn owned(key: u64, request: u64, generation: Generation) -> Generation {
    Generation { owner: Owner { key: KeyId(key), request }, ..generation }
}

/// A prompt that shares no block with that of another `number`.
fn distinct(number: u64, length: usize, max_tokens: usize) -> Generation {
    let digits = (0..3).map(|place| (number / 50u64.pow(place) % 50) as u32);
    request(digits.cycle().take(length).collect(), max_tokens)
}

/// The same request, but with a stop token, which it never samples.
fn free_to_stop(generation: Generation) -> Generation {
    let last = VOCAB as u32 - 1;
    Generation { stop_tokens: vec![last], logit_bias: vec![(last, -1.0)], ..generation }
}

impl Engine {
    fn steps(&mut self, count: usize) {
        (0..count).for_each(|_| self.step());
    }

    fn output(&self, id: RequestId) -> usize {
        outputs(&self.told[&id]).len()
    }

    fn steps_to_first_token(&mut self, generation: Generation) -> usize {
        let id = self.submit(generation);
        let has_token = |_: &usize| {
            self.step();
            self.output(id) > 0
        };
        (1..1000).find(has_token).unwrap()
    }

    /// The tokens that each group of sequences generates in the next `steps`.
    fn rates<const N: usize>(&mut self, groups: [&[RequestId]; N], steps: usize) -> [usize; N] {
        let totals = |engine: &Self| groups.map(|ids| ids.iter().map(|&id| engine.output(id)).sum::<usize>());
        let before = totals(self);
        self.steps(steps);
        let after = totals(self);
        std::array::from_fn(|group| after[group] - before[group])
    }
}

#[test]
fn keys_share_the_slots_equally_however_many_requests_each_has() {
    let mut engine = Engine::roomy(limits(256, 8, 64, 4096));
    let many: Vec<_> = (0..40).map(|number| engine.submit(owned(1, number, distinct(number, 4, 200)))).collect();
    engine.steps(3);
    let one: Vec<_> = (0..40).map(|number| engine.submit(owned(2, 99, distinct(number, 4, 200)))).collect();
    engine.steps(3);
    assert_eq!(engine.rates([&many, &one], 10), [40, 40]);
    assert_eq!(engine.scheduler.load().preemptions, 4);
}

#[test]
fn keys_share_the_blocks_equally_though_slots_are_free() {
    let mut engine = Engine::roomy(limits(256, 64, 256, 1024));
    let [first, second] = [1, 2].map(|key| {
        let ids: Vec<_> = (0..20).map(|n| engine.submit(owned(key, n, distinct(key * 100 + n, 113, 15)))).collect();
        engine.steps(5);
        ids
    });
    assert_eq!(engine.rates([&first, &second], 4), [16, 16]);
}

#[test]
fn the_requests_of_one_key_share_its_slots() {
    let mut engine = Engine::roomy(limits(256, 12, 64, 4096));
    let [a, b, c] = [1, 2, 3].map(|batch| {
        let ids: Vec<_> = (0..30).map(|number| engine.submit(owned(0, batch, distinct(number, 4, 200)))).collect();
        engine.steps(3);
        ids
    });
    let rates = engine.rates([&a, &b, &c], 1);
    assert!(rates.iter().all(|rate| (3..=6).contains(rate)) && rates.iter().sum::<usize>() == 12, "{rates:?}");
}

#[test]
fn a_long_prefill_gives_half_of_each_step_to_another_keys() {
    let mut engine = Engine::roomy(limits(1024, 8, 64, 4096));
    engine.submit(owned(1, 1, distinct(1, 1000, 1)));
    engine.step();
    assert_eq!(engine.steps_to_first_token(owned(2, 2, distinct(2, 640, 1))), 20);
}

#[test]
fn where_streams_fill_the_step_they_take_turns_to_leave_a_prompt_its_quarter() {
    let mut engine = Engine::roomy(limits(256, 32, 32, 4096));
    let own = [engine.submit(owned(1, 0, request(vec![1], 200)))];
    let streams: Vec<_> = (1..31).map(|number| engine.submit(owned(2, number, request(vec![2], 200)))).collect();
    engine.steps(2);
    assert_eq!(engine.steps_to_first_token(owned(3, 99, distinct(7, 80, 1))), 10);
    assert_eq!(engine.output(own[0]), 12, "a key with one stream misses no step");
    assert!(streams.iter().all(|&id| (9..=10).contains(&engine.output(id))));
}

#[test]
fn requests_that_are_alike_run_in_order_and_nothing_is_redone() {
    for alike in [|generation| generation, free_to_stop] {
        let mut engine = Engine::roomy(limits(256, 4, 64, 4096));
        let ids: Vec<_> = (0..20).map(|n| engine.submit(owned(0, n, alike(distinct(n, 20, 100))))).collect();
        while !engine.scheduler.is_idle() {
            engine.step();
            assert!(ids.is_sorted_by_key(|id| engine.told[id].is_empty()));
        }
        assert_eq!((engine.scheduler.load().preemptions, engine.backend.rows_run), (0, 20 * 119));
    }
}

#[test]
fn one_that_is_resumed_keeps_its_place_ahead_of_those_that_came_later() {
    let mut engine = Engine::roomy(limits(512, 1, 64, 4096));
    let stream = owned(0, 0, distinct(0, 4, 400));
    let paused = engine.submit(stream.clone());
    (1..9).for_each(|number| _ = engine.submit(owned(0, number, distinct(number, 4, 100))));
    engine.steps(130);
    engine.scheduler.cancel(paused);
    engine.steps(90);
    let resumed = Generation { resumed: outputs(&engine.told[&paused]), first_id: Some(paused), ..stream };
    // The one that runs has 10 steps left, and the shortest may have its turn.
    assert!(engine.steps_to_first_token(resumed) <= 110 + A_FEW_STEPS);
}

#[test]
fn a_chat_with_no_limit_takes_the_slot_of_one_that_has_run_for_long() {
    let mut engine = Engine::roomy(limits(512, 2, 64, 4096));
    (0..2).for_each(|number| _ = engine.submit(owned(0, number, free_to_stop(distinct(number, 4, 500)))));
    engine.steps(140);
    assert_eq!(engine.steps_to_first_token(owned(0, 9, free_to_stop(distinct(9, 4, 500)))), 1);
}

#[test]
fn one_that_does_not_fit_blocks_none_that_does_and_finishes_under_an_endless_stream_of_them() {
    for (key, max_tokens) in [(0, 8), (1, 8), (0, 80), (1, 80)] {
        let mut engine = Engine::roomy(limits(1024, 32, 32, 1024));
        engine.submit(owned(key, 0, distinct(0, 8, max_tokens)));
        engine.step();
        let whole_cache = engine.submit(owned(0, 1, distinct(1, 1012, 12)));
        assert_eq!(engine.steps_to_first_token(owned(key, 2, distinct(2, 8, max_tokens))), 1);
        let has_ended = |number: &u64| {
            engine.submit(owned(key, *number, distinct(*number, 8, max_tokens)));
            engine.steps(4);
            engine.has_ended(whole_cache)
        };
        assert!((3..50).find(has_ended).is_some(), "{key} {max_tokens}");
    }
}

#[test]
fn constraints_that_fill_the_guide_hold_up_neither_a_plain_chat_nor_another_keys_constraint() {
    let mut engine = Engine::roomy(limits(256, 8, 64, 4096));
    engine.guide.0.lock().unwrap().most_open = Some(4);
    let constrained = |key, number| owned(key, number, Generation { constraint: up_to(99), ..distinct(number, 4, 99) });
    let batch: Vec<_> = (0..30).map(|number| engine.submit(constrained(1, number))).collect();
    engine.steps(5);
    assert_eq!(engine.steps_to_first_token(owned(1, 40, distinct(40, 30, 200))), 1);
    assert!(engine.steps_to_first_token(constrained(2, 41)) <= A_FEW_STEPS);
    while !engine.scheduler.is_idle() {
        engine.step();
    }
    let alone = Engine::new(limits(256, 1, 64, 256)).run(constrained(1, 3));
    assert_eq!(engine.told[&batch[3]], alone, "the one that left the guide goes on unchanged");
}

#[test]
fn a_heavy_constraint_starts_under_an_endless_stream_of_light_ones_and_pre_empts_only_as_many_as_it_needs() {
    // With its own key, or if it is short, it has a claim at once. Otherwise it has one when it is overdue.
    for (key, max_tokens, most_steps) in [(2, 99, A_FEW_STEPS), (1, 4, 20), (1, 99, 200)] {
        let mut engine = Engine::roomy(limits(256, 16, 64, 4096));
        engine.guide.0.lock().unwrap().most_open = Some(8);
        let mut numbers = 0..;
        let mut step = |engine: &mut Engine| {
            while engine.scheduler.load().waiting < 4 {
                let number = numbers.next().unwrap();
                let light = distinct(number, 4, 70 + number as usize % 8 * 4);
                engine.submit(owned(1, number, Generation { constraint: up_to(99), ..light }));
            }
            engine.step();
        };
        (0..10).for_each(|_| step(&mut engine));
        let heavy = Generation { constraint: weighing(4, up_to(99)), ..distinct(9999, 40, max_tokens) };
        let heavy = engine.submit(owned(key, 9999, heavy));
        let has_token = |_: &usize| {
            step(&mut engine);
            engine.output(heavy) > 0
        };
        assert!((0..most_steps).find(has_token).is_some(), "{key} {max_tokens}");
        assert!(engine.scheduler.load().preemptions <= 4, "{key} {max_tokens}");
    }
}

/// How 1,000 batch prompts are sent.
#[derive(Clone, Copy, Debug)]
struct Batch {
    prompts_a_request: u64,
    prompt: usize,
    max_tokens: usize,
    may_stop: bool,
    has_schemas: bool,
}

fn batches() -> impl Strategy<Value = Batch> {
    let sizes = prop_oneof![Just(1u64), Just(250), Just(1000)];
    (sizes, 20..150usize, prop_oneof![1..8usize, 40..100usize], any::<bool>(), prop::bool::weighted(0.25)).prop_map(
        |(prompts_a_request, prompt, max_tokens, may_stop, has_schemas)| Batch {
            prompts_a_request,
            prompt,
            max_tokens,
            may_stop,
            has_schemas,
        },
    )
}

fn small_limits() -> impl Strategy<Value = Limits> {
    (4..17usize, 32..65usize, 16..100usize).prop_map(|(slots, rows, blocks)| limits(256, slots, rows, 16 * blocks))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_short_chat_behind_a_thousand_batch_prompts_waits_for_a_few_steps(
        batch in batches(),
        limits in small_limits(),
        chat_key in 0..2u64,
        runs_ahead in any::<bool>(),
        gaps in prop::collection::vec(5..30usize, 4),
    ) {
        let mut engine = Engine::roomy(limits);
        engine.backend.runs_ahead = runs_ahead;
        engine.guide.0.lock().unwrap().delay = 20;
        for number in 0..1000 {
            let prompt = Generation { constraint: up_to(99).filter(|_| batch.has_schemas), ..distinct(number, batch.prompt, batch.max_tokens) };
            let prompt = if batch.may_stop { free_to_stop(prompt) } else { prompt };
            engine.submit(owned(0, number / batch.prompts_a_request, prompt));
        }
        for (number, gap) in (2000..).zip(gaps) {
            engine.steps(gap);
            let waited = engine.steps_to_first_token(owned(chat_key, number, free_to_stop(distinct(number, 8, 4))));
            // It does not pre-empt a sequence that ends within twice its own five steps.
            prop_assert!(waited <= 10 + A_FEW_STEPS, "{waited}");
            prop_assert!(waited <= A_FEW_STEPS || (chat_key == 0 && batch.prompts_a_request == 1) || limits.kv_tokens.0 < 512, "{waited}");
        }
        prop_assert!(engine.scheduler.load().waiting > 100, "the batch is not over");
    }
}
