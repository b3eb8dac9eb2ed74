use plimsoll_plan::Tokens;
use plimsoll_protocol::{Generation, RequestId, Sampling};
use plimsoll_scheduler::Scheduler;

use super::statistics;
use crate::Gpu;
use crate::tests::checkpoint::Checkpoint;
use crate::tests::drafts::FREE_ROWS;
use crate::tests::model::generation;
use crate::tests::{RAGGED, settings, simulate};

#[test]
fn a_decode_step_is_two_graph_launches_and_one_wait_and_no_step_allocates() {
    simulate("--skip-arithmetic", || {
        let (model, gpu) = (Checkpoint::new(), Gpu::open().unwrap());
        let (mut backend, plan) = (model.load(&gpu, &settings()).unwrap(), model.plan(Some(&gpu)).plan);
        let (mut scheduler, ready) = (Scheduler::new(plan.limits, plan.requests, RAGGED.vocab), statistics());
        for id in 1..=3 {
            let request = generation(20 * id, 50, Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY });
            let logit_bias = (1..id as u32).map(|token| (token, 1.0)).collect();
            scheduler.submit(RequestId(id as u64), Generation { logprobs: None, logit_bias, ..request });
        }
        let [before, after] = [3, 10].map(|steps| {
            (0..steps).for_each(|_| scheduler.step(backend.as_mut()).unwrap());
            statistics()
        });
        let each_step = |name| (after[name].as_f64().unwrap() - before[name].as_f64().unwrap()) / 10.0;
        assert_eq!(
            ["graphLaunches", "synchronisations", "copiesToDevice", "copiesToHost"].map(each_step),
            [2.0, 1.0, 1.0, 1.0]
        );
        assert_eq!(["kernelLaunches", "matmuls", "bytesToHost"].map(each_step), [0.0, 0.0, 3.0 * 8.0]);
        assert_eq!([&after["allocations"], &after["pinnedBytes"]], [&ready["allocations"], &ready["pinnedBytes"]]);
    });
}

/// With no arithmetic every token is 0, so every draft is right.
#[test]
fn so_is_a_step_that_checks_drafts_even_if_every_row_has_biases() {
    simulate("--skip-arithmetic", || {
        let (model, gpu) = (Checkpoint::new(), Gpu::open().unwrap());
        let (mut backend, plan) = (model.load(&gpu, &settings()).unwrap(), model.plan(Some(&gpu)).plan);
        let mut scheduler = Scheduler::new(plan.limits, plan.requests, RAGGED.vocab).with_drafts(Tokens(7), FREE_ROWS);
        let ready = statistics();
        for id in 0..8 {
            let logit_bias = (0..RAGGED.vocab as u32).map(|token| (token, 1.0)).collect();
            scheduler.submit(RequestId(id), Generation { logit_bias, ..Generation::greedy(vec![0; 8], Tokens(48)) });
        }
        // After the prompts, one turn queues a step with drafts, and the next waits for it.
        let [(before, accepted_before), (after, accepted)] = [3, 2 * 4].map(|turns| {
            (0..turns).for_each(|_| scheduler.step(backend.as_mut()).unwrap());
            (statistics(), scheduler.load().accepted)
        });
        assert_eq!(accepted - accepted_before, 4 * 8 * 7);
        let each_step = |name| (after[name].as_f64().unwrap() - before[name].as_f64().unwrap()) / 4.0;
        assert_eq!(
            ["graphLaunches", "synchronisations", "copiesToDevice", "copiesToHost"].map(each_step),
            [2.0, 1.0, 1.0, 1.0]
        );
        assert_eq!(["kernelLaunches", "matmuls", "bytesToHost"].map(each_step), [0.0, 0.0, 64.0 * 8.0]);
        assert_eq!([&after["allocations"], &after["pinnedBytes"]], [&ready["allocations"], &ready["pinnedBytes"]]);
    });
}
