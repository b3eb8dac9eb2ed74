//! The group of the layers that keep a state.

use crate::{Engine, cached, limits, prompt, request, windowed, with_state};

#[test]
fn the_next_turn_computes_few_tokens_of_the_last_prompt_again_and_gives_the_same_answer() {
    let plain = with_state(limits(512, 2, 50, 2048), 3);
    for (limits, runs_ahead) in [(plain, false), (plain, true), (windowed(plain, 32, 20), true)] {
        for length in 64..100 {
            let mut engine = Engine::new(limits);
            engine.backend.runs_ahead = runs_ahead;
            engine.run(request(prompt(0, length), 20));
            // The template drops what opened the answer.
            let next = request([prompt(0, length - 8), prompt(9, 70)].concat(), 9);
            let events = engine.run(next.clone());
            assert!(length as usize - cached(&events) <= 32, "{} of {length}", cached(&events));
            assert_eq!(events[1..], Engine::new(limits).run(next)[1..]);
        }
    }
}

#[test]
fn a_start_that_two_prompts_share_is_a_hit_for_the_third_and_for_all_that_come_at_once() {
    let mut engine = Engine::new(with_state(limits(512, 8, 512, 4096), 3));
    let with_shared_start = |own| request([prompt(7, 100), prompt(own, 40)].concat(), 9);
    assert_eq!([20, 30].map(|own| cached(&engine.run(with_shared_start(own)))), [0, 0]);
    let ids = [1, 2, 3, 4, 5, 6, 8, 9].map(|own| engine.submit(with_shared_start(own)));
    engine.step();
    assert_eq!(ids.map(|id| cached(&engine.told[&id])), [96; 8]);
}

#[test]
fn slots_that_no_sequence_has_hold_copies_and_the_least_recently_used_goes_first() {
    let mut engine = Engine::new(with_state(limits(512, 4, 512, 4096), 1));
    let mut run = |start| cached(&engine.run(request(prompt(start, 70), 1)));
    assert_eq!([0, 1, 2, 3, 0, 4, 0, 2, 3, 1].map(&mut run), [0, 0, 0, 0, 48, 0, 48, 48, 48, 0]);
}

#[test]
fn a_sequence_that_is_pre_empted_goes_on_from_the_copy_at_the_end_of_its_prompt() {
    let limits = with_state(limits(256, 2, 256, 320), 3);
    let (mut engine, generations) = (Engine::new(limits), [0, 5].map(|start| request(prompt(start, 130), 40)));
    let ids = generations.clone().map(|generation| engine.submit(generation));
    (0..100).for_each(|_| engine.step());
    assert_eq!(engine.scheduler.load().preemptions, 1);
    assert!(engine.backend.rows_run <= 2 * 170 + 50, "{}", engine.backend.rows_run);
    for (id, generation) in ids.iter().zip(generations) {
        assert_eq!(engine.told[id], Engine::new(limits).run(generation));
    }
}

#[test]
fn as_many_chats_as_may_run_keep_their_copies_turn_after_turn_and_so_does_a_shared_start() {
    let mut engine = Engine::new(with_state(limits(512, 12, 512, 16_384), 3));
    let with_shared_start = |own| request([prompt(70, 100), prompt(own, 40)].concat(), 2);
    [80, 81].into_iter().for_each(|own| drop(engine.run(with_shared_start(own))));
    for turn in 0..4 {
        for chat in 0..9 {
            let hit = cached(&engine.run(request(prompt(chat, 64 + 48 * turn), 2)));
            assert!(turn == 0 || hit + 48 + 32 >= 64 + 48 * turn as usize, "{hit} in turn {turn} of chat {chat}");
        }
        assert_eq!(cached(&engine.run(with_shared_start(82 + turn))), 96);
    }
}
