//! When drafts are made, and what they may take. That they change no output is among the properties.

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Generation};
use plimsoll_scheduler::StepCost;

use crate::behaviour::outputs;
use crate::fake::REPETITIVE_SEED;
use crate::{Engine, FREE_ROWS, limits, request};

const LIKE_A_CPU: StepCost = StepCost { fixed: 6.0, row: 1.0, key: 0.0, stall: 0.0 };

fn repetitive(max_tokens: usize) -> Generation {
    let mut generation = request([0, 1, 2].repeat(12), max_tokens);
    generation.sampling.seed = REPETITIVE_SEED;
    generation
}

fn engine(cost: StepCost) -> Engine {
    Engine::new(limits(512, 64, 256, 8192)).with_drafts(7, cost)
}

/// The rows of each step, until all have ended.
fn steps(engine: &mut Engine) -> Vec<usize> {
    let step = || {
        let before = (!engine.scheduler.is_idle()).then_some(engine.backend.rows_run)?;
        engine.step();
        Some(engine.backend.rows_run - before)
    };
    std::iter::from_fn(step).filter(|&rows| rows > 0).collect()
}

#[test]
fn each_accepted_token_saves_a_step_and_each_rejected_one_wastes_a_row() {
    for runs_ahead in [false, true] {
        let mut engine = engine(LIKE_A_CPU);
        engine.backend.runs_ahead = runs_ahead;
        engine.submit(repetitive(300));
        let (steps, load) = (steps(&mut engine), engine.scheduler.load());
        assert!(steps.len() < 150 && load.drafted > load.accepted, "{load:?}");
        assert_eq!(steps.len() + load.accepted as usize, 300);
        assert_eq!(engine.backend.rows_run, 36 + 299 + (load.drafted - load.accepted) as usize);
    }
}

#[test]
fn text_that_repeats_only_by_chance_soon_gets_no_drafts() {
    let mut engine = engine(LIKE_A_CPU);
    engine.run(request(vec![1], 500));
    assert!((1..10).contains(&engine.scheduler.load().drafted), "{:?}", engine.scheduler.load());
}

#[test]
fn there_are_no_drafts_where_they_would_not_pay() {
    let (long_context, slow_host) = (StepCost { key: 2.0, ..LIKE_A_CPU }, StepCost { stall: 99.0, ..LIKE_A_CPU });
    for (cost, sequences) in [(LIKE_A_CPU, 40), (long_context, 1), (slow_host, 1)] {
        let mut engine = Engine::new(limits(128, 64, 2048, 8192)).with_drafts(7, cost);
        (0..sequences).for_each(|_| _ = engine.submit(repetitive(30)));
        steps(&mut engine);
        assert_eq!(engine.scheduler.load().drafted, 0, "{sequences} at {cost:?}");
    }
}

#[test]
fn a_stream_with_nothing_to_copy_is_hardly_slowed_by_one_that_copies() {
    let mut engine = engine(LIKE_A_CPU);
    let bystander = engine.submit(request(vec![1], 30));
    engine.submit(repetitive(300));
    assert_eq!(steps(&mut engine)[1..30].iter().max(), Some(&3));
    assert_eq!((outputs(&engine.told[&bystander]).len(), engine.backend.longest_draft), (30, 7));
}

#[test]
fn a_draft_stops_at_the_last_free_block() {
    let mut engine = Engine::new(limits(96, 2, 128, 96)).with_drafts(30, FREE_ROWS);
    engine.submit(repetitive(40));
    engine.submit(Generation { prompt: (3..36).collect(), ..request(Vec::new(), 9) });
    (0..2).for_each(|_| engine.step());
    assert_eq!((engine.backend.longest_draft, engine.scheduler.load().preemptions), (48 - 37, 0));
}

#[test]
fn a_prompt_too_long_to_index_at_once_gets_its_drafts_a_step_later() {
    let mut engine = Engine::new(limits(8192, 1, 8192, 8192)).with_drafts(7, FREE_ROWS);
    engine.submit(Generation { prompt: [0, 1, 2].repeat(1400), ..repetitive(10) });
    assert_eq!(steps(&mut engine)[..3], [4200, 1, 8]);
}

#[test]
fn accepted_tokens_go_into_the_prefix_cache() {
    let mut engine = engine(FREE_ROWS);
    let prompt = [repetitive(0).prompt, outputs(&engine.run(repetitive(61)))].concat();
    assert!(engine.scheduler.load().accepted > 0);
    assert_eq!(engine.run(request(prompt, 1))[0], Event::Started { cached: Tokens(96) });
}
