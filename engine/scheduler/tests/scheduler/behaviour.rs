//! One behaviour a test.

use std::sync::Arc;

use plimsoll_plan::Tokens;
use plimsoll_protocol::{CacheScope, Event, Failure, Finish, Generation, Refusal, RequestId};
use plimsoll_scheduler::{Backend, SampleOutput, Step};

use crate::{BUDGET, Engine, limits, request};

pub fn outputs(events: &[Event]) -> Vec<u32> {
    events
        .iter()
        .filter_map(|event| if let Event::Output(scored) = event { Some(scored.token) } else { None })
        .collect()
}

#[test]
fn a_cached_prefix_is_not_run_again_and_is_not_counted_as_used() {
    let mut engine = Engine::new(limits(128, 4, 128, 128));
    let first = engine.run(request(vec![7; 70], 1));
    assert_eq!(engine.scheduler.load().kv_used, Tokens(0));
    let second = engine.run(request(vec![7; 70], 1));
    assert_eq!(
        (&first[0], &second[0]),
        (&Event::Started { cached: Tokens(0) }, &Event::Started { cached: Tokens(64) })
    );
    assert_eq!(engine.backend.rows_run, 70 + 6);
}

fn in_scope(scope: u8, generation: Generation) -> Generation {
    let mut digest = [0; 32];
    digest[31] = scope;
    Generation { cache_scope: CacheScope(digest), ..generation }
}

#[test]
fn a_prefix_saves_neither_tokens_nor_rows_in_another_scope() {
    let mut engine = Engine::new(limits(128, 4, 128, 512));
    for (scope, cached) in [(1, 0), (2, 0), (0, 0), (1, 64), (2, 64), (0, 64), (3, 0)] {
        let rows_before = engine.backend.rows_run;
        let told = engine.run(in_scope(scope, request(vec![7; 70], 1)));
        assert_eq!(told[0], Event::Started { cached: Tokens(cached) });
        assert_eq!(engine.backend.rows_run - rows_before, 70 - cached);
    }
}

#[test]
fn a_pre_empted_request_stays_in_its_scope() {
    for (scope, cached) in [(0, 0), (2, 16)] {
        let mut engine = Engine::new(limits(64, 4, 64, 64));
        let ids = [1, 2].map(|token| engine.submit(in_scope(token, request(vec![token.into(); 30], 30))));
        while !engine.has_ended(ids[1]) {
            engine.step();
        }
        assert_eq!(engine.scheduler.load().preemptions, 1);
        assert_eq!(engine.run(in_scope(scope, request(vec![2; 30], 0)))[0], Event::Started { cached: Tokens(cached) });
    }
}

#[test]
fn the_least_recently_used_prefix_is_given_up_from_its_end() {
    let mut engine = Engine::new(limits(64, 4, 64, 96));
    for token in [1, 2, 3] {
        engine.run(request(vec![token; 33], 0));
    }
    assert_eq!(engine.run(request(vec![2; 33], 0))[0], Event::Started { cached: Tokens(32) });
    assert_eq!(engine.run(request(vec![1; 33], 0))[0], Event::Started { cached: Tokens(16) });
}

#[test]
fn each_branch_of_a_prefix_is_found_though_the_first_has_been_given_up() {
    let mut engine = Engine::new(limits(64, 4, 64, 64));
    let cached = [2, 3, 2, 3, 4, 3, 2, 2].map(|branch| {
        let prompt = [vec![1; 16], vec![branch; 17]].concat();
        engine.run(request(prompt, 0)).swap_remove(0)
    });
    assert_eq!(cached, [0, 16, 32, 32, 16, 32, 16, 32].map(|tokens| Event::Started { cached: Tokens(tokens) }));
}

#[test]
fn a_long_prompt_does_not_hold_up_a_stream() {
    for runs_ahead in [false, true] {
        let mut engine = Engine::new(limits(4096, 8, 256, 8192));
        engine.backend.runs_ahead = runs_ahead;
        let streams = [1, 2, 3, 4, 5, 6].map(|token| engine.submit(request(vec![token], 100)));
        engine.step();
        let long = engine.submit(request(vec![7; 4000], 1));
        // Each step has a row for every stream, and 250 of the prompt.
        for step in 1..=16 {
            assert!(!engine.has_ended(long));
            engine.step();
            let tokens = streams.map(|stream| outputs(&engine.told[&stream]).len());
            assert_eq!((tokens, engine.backend.rows_run), ([step + usize::from(!runs_ahead); 6], 6 + step * 256));
        }
        engine.step();
        assert!(engine.has_ended(long));
    }
}

#[test]
fn a_stream_of_short_requests_does_not_starve_one_that_needs_the_whole_cache() {
    let mut engine = Engine::new(limits(128, 8, 32, 128));
    engine.submit(request(vec![1; 8], 8));
    let long = engine.submit(request(vec![2; 120], 8));
    for _ in 0..25 {
        engine.submit(request(vec![3; 8], 8));
        engine.step();
    }
    assert!(engine.has_ended(long));
}

#[test]
fn a_full_cache_pre_empts_the_youngest_and_says_so() {
    let mut engine = Engine::new(limits(64, 4, 64, 64));
    let [elder, younger] = [1, 2].map(|token| engine.submit(request(vec![token; 30], 30)));
    (0..10).for_each(|_| engine.step());
    let load = engine.scheduler.load();
    assert_eq!((load.running, load.waiting, load.preemptions, load.kv_full), (1, 1, 1, true));
    assert_eq!([elder, younger].map(|id| outputs(&engine.told[&id]).len()), [10, 3]);
}

#[test]
fn a_stop_token_ends_the_output_as_its_last_token() {
    let mut engine = Engine::new(limits(64, 1, 64, 64));
    let whole = outputs(&engine.run(request(vec![1], 10)));
    let stopped = engine.run(Generation { stop_tokens: vec![whole[0]], ..request(vec![1], 10) });
    assert_eq!((outputs(&stopped), stopped.last()), (vec![whole[0]], Some(&Event::Finished(Finish::StopToken))));
}

#[test]
fn it_checks_every_limit_itself() {
    let mut engine = Engine::new(limits(64, 1, 64, 64));
    let mut refusal = |generation| match engine.run(generation).as_slice() {
        [Event::Finished(Finish::Refused(refusal))] => refusal.to_string(),
        other => panic!("{other:?}"),
    };
    assert!(refusal(request(vec![1; 60], 5)).contains("65 in all, but the maximum context length is 64"));
    assert!(refusal(request(vec![1], usize::MAX)).contains("maximum context length"));
    assert!(refusal(request(vec![], 1)).contains("empty"));
    assert!(refusal(request(vec![50], 1)).contains("token id 50"));
    assert!(refusal(Generation { logprobs: Some(21), ..request(vec![1], 1) }).contains("the limit is 20"));
    let mut not_a_number = request(vec![1], 1);
    not_a_number.sampling.temperature = f32::NAN;
    assert!(refusal(not_a_number).contains("temperature is NaN"));
}

#[test]
fn the_queue_is_bounded_in_count_and_in_tokens() {
    let full = [Event::Finished(Finish::Refused(Refusal::QueueFull))];
    for (length, taken) in [(2, BUDGET.max_open), (1024, BUDGET.max_open_tokens().0 / 1024)] {
        let mut engine = Engine::new(limits(1024, 1, 64, 1024));
        (0..taken).for_each(|_| _ = engine.submit(request(vec![1; length], 0)));
        assert_eq!(engine.scheduler.load().waiting, taken);
        assert_eq!(engine.run(request(vec![1; length], 0)), full);
    }
}

#[test]
fn logits_that_are_not_finite_end_the_request_and_keep_its_chunk_out_of_the_prefix_cache() {
    struct Overflowing;
    impl Backend for Overflowing {
        fn run(&mut self, _: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
            outputs[0].token = None;
            Ok(())
        }
    }
    let mut engine = Engine::new(limits(64, 1, 64, 64));
    engine.submit(request(vec![1; 40], 5));
    engine.scheduler.step(&mut Overflowing).unwrap();
    assert_eq!(engine.scheduler.take_events().pop(), Some((RequestId(0), Event::Finished(Finish::NotFinite))));
    assert!(engine.scheduler.is_idle());
    assert_eq!(engine.run(request(vec![1; 40], 0))[0], Event::Started { cached: Tokens(0) });
}

#[test]
fn a_back_end_that_runs_ahead_always_has_the_next_step_queued() {
    let mut engine = Engine::new(limits(64, 1, 64, 64));
    engine.backend.runs_ahead = true;
    let id = engine.submit(request(vec![1], 5));
    let progress = [(); 6].map(|()| {
        engine.step();
        (engine.backend.rows_run, outputs(&engine.told[&id]).len())
    });
    assert_eq!(progress, [(1, 0), (2, 1), (3, 2), (4, 3), (5, 4), (5, 5)]);
    assert!(engine.has_ended(id) && engine.scheduler.is_idle());
}
