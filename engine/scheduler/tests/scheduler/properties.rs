//! Random requests, arrivals and cancellations, under random limits.

use plimsoll_plan::{Blocks, Tokens};
use plimsoll_protocol::{Event, Finish, Generation, KeyId, Owner, RequestId};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::fake::REPETITIVE_SEED;
use crate::guide::{failing_at, up_to, weighing};
use crate::{Engine, FREE_ROWS, limits, request, windowed, with_state};

const CONTEXT: usize = 96;

#[derive(Clone, Debug)]
enum Action {
    Submit(Box<Generation>),
    Cancel(Index),
    Steps(usize),
}

/// Prompts are long runs of two tokens, so that many share a prefix.
fn generations() -> impl Strategy<Value = Generation> {
    (vec((0..2u32, 1..22usize), 1..4), 0..CONTEXT, any::<bool>(), vec(0..50u32, 0..2), 0..REPETITIVE_SEED + 2).prop_map(
        |(runs, max_tokens, score_prompt, stop_tokens, seed)| {
            let prompt: Vec<u32> = runs.into_iter().flat_map(|(token, length)| vec![token; length]).collect();
            let max_tokens = max_tokens.saturating_sub(10).min(CONTEXT - prompt.len());
            let mut generation = Generation { score_prompt, stop_tokens, ..request(prompt, max_tokens) };
            generation.sampling.seed = seed;
            generation
        },
    )
}

fn generations_with_logits_processors() -> impl Strategy<Value = Generation> {
    let constraints =
        prop_oneof![3 => (0..70usize).prop_map(up_to), 1 => (0..30usize).prop_map(failing_at), 2 => Just(None)];
    let constraints = (1..4usize, constraints).prop_map(|(weight, constraint)| weighing(weight, constraint));
    (generations(), constraints, 0..30usize, btree_map(0..50u32, -1f32..0.1, 0..3)).prop_map(
        |(plain, constraint, min_tokens, biases)| Generation {
            min_tokens: plain.max_tokens.min(Tokens(min_tokens)),
            logit_bias: biases.into_iter().collect(),
            constraint,
            ..plain
        },
    )
}

fn actions(generations: impl Strategy<Value = Generation> + 'static) -> impl Strategy<Value = Vec<Action>> {
    let action = prop_oneof![
        5 => (generations, 0..3u64, 0..4u64).prop_map(|(generation, key, request)| {
            Action::Submit(Box::new(Generation { owner: Owner { key: KeyId(key), request }, ..generation }))
        }),
        1 => any::<Index>().prop_map(Action::Cancel),
        3 => (1..20usize).prop_map(Action::Steps),
    ];
    vec(action, 1..30)
}

fn checked_step(engine: &mut Engine) {
    let (was_idle, rows_before) = (engine.scheduler.is_idle(), engine.backend.rows_run);
    let ended = |engine: &Engine| engine.told.keys().filter(|&&id| engine.has_ended(id)).count();
    let (ended_before, drafted_before) = (ended(engine), engine.scheduler.load().drafted);
    let is_guided = |engine: &Engine| !engine.guide.0.lock().unwrap().open.is_empty();
    let was_guided = is_guided(engine);
    engine.step();
    if engine.backend.runs_ahead || was_guided || is_guided(engine) {
        return;
    }
    assert_eq!(was_idle, engine.backend.rows_run == rows_before, "open requests must make progress");
    if !was_idle
        && engine.backend.limits.window.is_none()
        && ended(engine) == ended_before
        && engine.scheduler.load().drafted == drafted_before
    {
        // A sequence that sampled a token has all of its blocks in the step's tables. Only the others can hold more.
        let (held, seen) = (engine.scheduler.load().kv_used.blocks().0, engine.backend.blocks_seen);
        let most = seen + (engine.scheduler.load().running - engine.backend.samples) * Tokens(CONTEXT).blocks().0;
        assert!((seen..=most).contains(&held), "{held} blocks held, {seen} in use");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_resumed_request_goes_on_as_if_nothing_had_happened(generation in generations().boxed().prop_union(generations_with_logits_processors().boxed()), cut in any::<Index>()) {
        let run = |generation| Engine::new(limits(CONTEXT, 1, 7, CONTEXT)).with_drafts(4, FREE_ROWS).run(generation);
        let generation = Generation { score_prompt: false, ..generation };
        let whole = run(generation.clone());
        let output: Vec<u32> =
            whole.iter().filter_map(|event| if let Event::Output(scored) = event { Some(scored.token) } else { None }).collect();
        let cut = cut.index(output.len().max(1));
        let rest = run(Generation { resumed: output[..cut].to_vec(), ..generation });
        prop_assert_eq!(&rest[1..], &whole[1 + cut..]);
    }

    /// The fake back end itself checks that no step passes the plan. Alone, a request has no drafts.
    #[test]
    fn every_request_ends_as_it_would_alone_and_every_block_comes_back(
        actions in prop_oneof![actions(generations()), actions(generations_with_logits_processors())],
        sequences in 1..8usize,
        step_tokens in 1..50usize,
        spare_blocks in 0..10usize,
        runs_ahead in any::<bool>(),
        draft_tokens in prop_oneof![Just(0), 1..20usize],
        (window, copies) in (proptest::option::of((1..70usize, 0..6usize)), proptest::option::of(1..5usize)),
        (guide_delay, guide_room) in (0..3usize, 1..6usize),
    ) {
        let kv_tokens = CONTEXT + Blocks(spare_blocks).tokens().0;
        let grouped = |limits| {
            let limits = window.map_or(limits, |(length, spare)| windowed(limits, length, spare));
            copies.map_or(limits, |copies| with_state(limits, copies))
        };
        let mut engine = Engine::new(grouped(limits(CONTEXT, sequences, step_tokens, kv_tokens))).with_drafts(draft_tokens, FREE_ROWS);
        engine.backend.runs_ahead = runs_ahead;
        engine.guide.0.lock().unwrap().delay = guide_delay;
        engine.guide.0.lock().unwrap().most_open = Some(guide_room);
        let mut open: Vec<(RequestId, Generation)> = Vec::new();
        for action in actions {
            match action {
                Action::Submit(generation) => open.push((engine.submit((*generation).clone()), *generation)),
                Action::Cancel(index) if !open.is_empty() => engine.scheduler.cancel(open.remove(index.index(open.len())).0),
                Action::Cancel(_) => engine.scheduler.cancel(RequestId(999)),
                Action::Steps(count) => (0..count).for_each(|_| checked_step(&mut engine)),
            }
        }
        // Every step computes a token, and so little is redone that they take no longer than at full length in turn.
        // With a constraint, a token can take a step, one to drain it, and the guide's delay. A draft is drained too.
        let is_guided = open.iter().any(|(_, generation)| generation.constraint.is_some());
        for _ in 0..=open.len() * CONTEXT * if is_guided { 3 + guide_delay } else { 1 + usize::from(runs_ahead && draft_tokens > 0) } {
            if !engine.scheduler.is_idle() {
                checked_step(&mut engine);
            }
        }
        prop_assert!(engine.scheduler.is_idle());
        prop_assert_eq!(engine.scheduler.load().kv_used, Tokens(0));
        prop_assert!(engine.backend.longest_draft <= copies.map_or(draft_tokens, |_| 0));
        prop_assert!(engine.guide.0.lock().unwrap().open.is_empty());

        // No slot is lost either: all the sequences run at once again.
        let fresh: Vec<_> = (0..sequences.min(step_tokens).min(6)).map(|_| engine.submit(request(vec![7], 1))).collect();
        if window.is_none() && !runs_ahead {
            engine.step();
            prop_assert!(fresh.iter().all(|&id| engine.has_ended(id)));
        }

        for (id, generation) in open {
            let told = &engine.told[&id];
            let scored = told.iter().filter(|event| matches!(event, Event::Prompt(_))).count();
            prop_assert_eq!(scored, if generation.score_prompt { generation.prompt.len() - 1 } else { 0 });
            if told.last() == Some(&Event::Finished(Finish::Length)) {
                prop_assert_eq!(told.len() - scored - 2, generation.max_tokens.0);
            }
            let alone = Engine::new(grouped(limits(CONTEXT, 1, CONTEXT, CONTEXT))).run(generation);
            prop_assert_eq!(&told[1..], &alone[1..]);
        }
    }
}
