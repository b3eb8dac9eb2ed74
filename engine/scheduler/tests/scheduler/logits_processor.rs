//! Biases, least lengths and constraints.

use plimsoll_plan::{MAX_LOGIT_BIASES, Tokens};
use plimsoll_protocol::{Constraint, Event, Finish, Generation, Refusal, TokenId};

use crate::behaviour::outputs;
use crate::fake::VOCAB;
use crate::guide::{failing_at, up_to};
use crate::{Engine, limits, request};

fn engine(runs_ahead: bool) -> Engine {
    let mut engine = Engine::new(limits(64, 4, 16, 256));
    engine.backend.runs_ahead = runs_ahead;
    engine
}

/// With no logits processor, this stops at its first token.
fn eager_to_stop() -> Generation {
    Generation { stop_tokens: vec![9, 4, 9], logit_bias: vec![(4, 5.0)], ..request(vec![1, 2], 20) }
}

/// How many tokens it generates, and how it ends.
fn outcome(engine: &mut Engine, generation: Generation) -> (usize, Finish) {
    let events = engine.run(generation);
    let Some(Event::Finished(finish)) = events.last() else { unreachable!() };
    (outputs(&events).len(), finish.clone())
}

#[test]
fn a_stop_token_comes_no_sooner_than_min_tokens_and_the_constraint_allow() {
    for runs_ahead in [false, true] {
        let stops_after = |min_tokens, constraint| {
            let generation = Generation { min_tokens: Tokens(min_tokens), constraint, ..eager_to_stop() };
            let (length, finish) = outcome(&mut engine(runs_ahead), generation);
            assert_eq!(finish, Finish::StopToken);
            length - 1
        };
        assert_eq!([0, 1, 7].map(|least| stops_after(least, None)), [0, 1, 7]);
        assert_eq!([0, 3, 4, 15].map(|least| stops_after(least, up_to(7))), [0, 4, 4, 7]);
    }
}

#[test]
fn a_constraint_that_is_complete_ends_a_request_with_no_stop_token() {
    for length in [0, 5] {
        let generation = Generation { constraint: up_to(length), score_prompt: true, ..request(vec![1; 40], 20) };
        let events = engine(false).run(generation);
        assert_eq!((outputs(&events).len(), events.last()), (length, Some(&Event::Finished(Finish::Matched))));
        assert_eq!(events.iter().filter(|event| matches!(event, Event::Prompt(_))).count(), 39);
    }
}

#[test]
fn a_constraint_that_fails_ends_its_request_alone() {
    let mut engine = engine(true);
    let neighbour = engine.submit(Generation { constraint: up_to(30), ..request(vec![2], 20) });
    let failing = Generation { constraint: failing_at(3), ..request(vec![1], 20) };
    assert_eq!(outcome(&mut engine, failing), (3, Finish::ConstraintFailed("too costly".into())));
    assert_eq!(outcome(&mut engine, request(vec![3], 30)), (30, Finish::Length));
    assert_eq!(engine.told[&neighbour].last(), Some(&Event::Finished(Finish::Length)));

    let cornered =
        Generation { stop_tokens: (0..VOCAB as TokenId).collect(), min_tokens: Tokens(2), ..request(vec![1], 9) };
    let (_, finish) = outcome(&mut engine, Generation { resumed: vec![0], constraint: up_to(5), ..cornered });
    assert!(matches!(finish, Finish::ConstraintFailed(why) if why.contains("only with a stop token")));
}

#[test]
fn a_mask_that_never_comes_holds_up_no_other_request() {
    for runs_ahead in [false, true] {
        let mut engine = engine(runs_ahead);
        engine.guide.0.lock().unwrap().delay = usize::MAX;
        let stuck = engine.submit(Generation { constraint: up_to(5), ..request(vec![1; 20], 9) });
        let plain = engine.submit(request(vec![2], 10));
        (0..12).for_each(|_| engine.step());
        assert!(engine.has_ended(plain) && outputs(&engine.told[&stuck]).is_empty());
    }
}

#[test]
fn a_constrained_request_keeps_up_with_the_others_and_the_batch_still_runs_ahead() {
    let plain = limits(64, 4, 16, 256);
    for limits in [plain, crate::with_state(crate::windowed(plain, 20, 20), 1)] {
        let mut engine = Engine::new(limits);
        engine.backend.runs_ahead = true;
        let constrained = engine.submit(Generation { constraint: up_to(50), ..request(vec![1], 40) });
        engine.run(request(vec![2], 20));
        // It sits the first step out, while its constraint is compiled.
        assert_eq!((outputs(&engine.told[&constrained]).len(), engine.backend.stalls), (19, 0));
    }
}

#[test]
fn too_many_constrained_states_to_run_ahead_stay_in_one_batch_and_leave_the_prefix_cache_alone() {
    let mut engine = Engine::new(crate::with_state(limits(128, 8, 64, 2048), 4));
    engine.backend.runs_ahead = true;
    let chat = |index: u32| request(crate::prompt(100 * index, 40), 1);
    (0..4).for_each(|index| drop(engine.run(chat(index))));
    (0..8).for_each(|first| _ = engine.submit(Generation { constraint: up_to(50), ..request(vec![first], 20) }));
    let mut batches = Vec::new();
    while !engine.scheduler.is_idle() {
        engine.step();
        batches.extend(Some(engine.backend.samples).filter(|&samples| samples > 0));
    }
    assert_eq!(batches, [8; 20]);
    assert!((0..4).all(|index| crate::cached(&engine.run(chat(index))) > 0));
}

#[test]
fn a_logits_processor_that_is_out_of_range_is_refused_by_name() {
    let plain = || request(vec![1], 4);
    let biased = |logit_bias| Generation { logit_bias, ..plain() };
    let constrained = |constraint| Generation { constraint: Some(constraint), ..plain() };
    for (generation, words) in [
        (biased(vec![(1, 100.5)]), "is 100.5 for the token 1, but must be from -100 to 100"),
        (biased(vec![(1, f32::NAN)]), "is NaN"),
        (biased(vec![(1, 1.0), (2, 1.0), (1, 2.0)]), "the token 1 twice"),
        (biased(vec![(50, 1.0)]), "logit_bias has the token id 50"),
        (biased(vec![(1, 1.0); MAX_LOGIT_BIASES + 1]), "the limit is 1024"),
        (Generation { min_tokens: Tokens(usize::MAX), ..plain() }, "max_tokens is only 4"),
        (constrained(Constraint::Choice(Vec::new())), "the list of choices is empty"),
        (constrained(Constraint::Regex("a".repeat(Constraint::MAX_BYTES + 1))), "the limit is 131072"),
    ] {
        let (_, finish) = outcome(&mut engine(false), generation);
        assert!(matches!(&finish, Finish::Refused(refusal) if refusal.to_string().contains(words)), "{finish:?}");
    }
}

#[test]
fn constraints_count_towards_what_the_queue_may_hold() {
    let large = Constraint::Regex("0".repeat(Constraint::MAX_BYTES - 1) + "5");
    let large = Generation { constraint: Some(large), ..request(vec![1], 9) };
    let mut engine = engine(false);
    let first = engine.submit(large.clone());
    assert_eq!(outcome(&mut engine, large.clone()).1, Finish::Refused(Refusal::QueueFull));
    engine.scheduler.cancel(first);
    assert_eq!(outcome(&mut engine, large), (5, Finish::Matched));
}
