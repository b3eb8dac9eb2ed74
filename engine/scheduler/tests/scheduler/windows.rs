//! The group of the layers that have a sliding window.

use crate::{Engine, cached, limits, prompt, request, windowed};

#[test]
fn long_requests_run_together_in_a_pool_that_holds_only_their_windows() {
    // Each holds 4 blocks of the window's group at most, and 38 of the paged one.
    let mut engine = Engine::new(windowed(limits(608, 3, 16, 3 * 608), 32, 8));
    let ids = [0, 1, 2].map(|start| engine.submit(request(prompt(start, 8), 600)));
    (0..605).for_each(|_| engine.step());
    assert!(ids.iter().all(|&id| engine.has_ended(id)) && engine.scheduler.load().preemptions == 0);
}

#[test]
fn the_next_turn_and_a_shared_start_are_hits_even_past_the_window() {
    for runs_ahead in [false, true] {
        let mut engine = Engine::new(windowed(limits(512, 2, 128, 1024), 32, 20));
        engine.backend.runs_ahead = runs_ahead;
        engine.run(request(prompt(0, 200), 1));
        assert_eq!(cached(&engine.run(request(prompt(0, 230), 1))), 192);
        // These blocks left the window in the step that computed them.
        assert_eq!(cached(&engine.run(request([prompt(0, 70), prompt(9, 30)].concat(), 1))), 64);
    }
}

#[test]
fn a_prefix_whose_window_has_been_reused_is_computed_again_and_is_then_a_hit() {
    let mut engine = Engine::new(windowed(limits(512, 2, 16, 1024), 32, 2));
    let first = engine.run(request(prompt(0, 100), 5));
    (3..6).for_each(|start| _ = engine.run(request(prompt(start, 100), 1)));
    let [again, third] = [(); 2].map(|()| engine.run(request(prompt(0, 100), 5)));
    assert_eq!([cached(&again), cached(&third)], [0, 96]);
    assert!(again[1..] == first[1..] && third[1..] == first[1..]);
}

#[test]
fn a_long_prompt_pushes_out_neither_the_end_of_a_chat_nor_a_start_that_prompts_share() {
    let mut engine = Engine::new(windowed(limits(1024, 2, 16, 4096), 32, 12));
    let with_shared_start = |own| request([prompt(7, 70), prompt(own, 90)].concat(), 1);
    for earlier in
        [request(prompt(0, 100), 1), with_shared_start(20), with_shared_start(30), request(prompt(3, 1000), 1)]
    {
        engine.run(earlier);
    }
    let later = [request(prompt(0, 120), 1), with_shared_start(40)];
    assert_eq!(later.map(|generation| cached(&engine.run(generation))), [96, 64]);
}
