//! Steps that check drafts, against the reference.

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Generation, Penalties, RequestId, Sampling, Scored};
use plimsoll_scheduler::{Scheduler, StepCost};

use super::checkpoint::Checkpoint;
use super::model::{check_scores, generation};
use super::{RAGGED, on_every_gpu, reference, settings};
use crate::Settings;

/// With this, nearly every candidate is drafted, however poor.
pub(super) const FREE_ROWS: StepCost = StepCost { fixed: 1.0, row: 1e-6, key: 0.0, stall: 0.0 };

/// With so few tokens to choose from, some draft tokens are right and some are wrong.
fn narrowed(prompt: usize, tokens: u32, penalties: Penalties) -> Generation {
    let logit_bias = (0..tokens).map(|token| (prompt as u32 + token, 100.0)).collect();
    Generation { logit_bias, ..generation(prompt, 24, Sampling { penalties, ..Sampling::GREEDY }) }
}

#[test]
fn drafted_tokens_are_sampled_and_scored_as_the_reference_does() {
    on_every_gpu(|gpu| {
        let (model, tolerance) = (Checkpoint::new(), if gpu.card().capability.has_bf16() { 0.1 } else { 0.015 });
        let requests =
            [narrowed(9, 2, Penalties::NONE), narrowed(14, 2, Penalties { frequency: 2.0, ..Penalties::NONE })];
        // The card of each kind takes one of the two ways to launch.
        let mut backend =
            model.load(gpu, &Settings { graphs: gpu.card().capability.has_bf16(), ..settings() }).unwrap();
        let plan = model.plan(Some(gpu)).plan;
        let mut scheduler = Scheduler::new(plan.limits, plan.requests, RAGGED.vocab).with_drafts(Tokens(3), FREE_ROWS);
        (0..).zip(&requests).for_each(|(id, request)| scheduler.submit(RequestId(id), request.clone()));
        while !scheduler.is_idle() {
            scheduler.step(backend.as_mut()).unwrap();
        }
        let (events, load) = (scheduler.take_events(), scheduler.load());
        assert!(load.accepted > 5 && load.drafted > load.accepted + 5, "{load:?}");

        for (id, request) in (0..).zip(&requests) {
            let own = events.iter().filter(|(whose, _)| *whose == RequestId(id));
            let output: Vec<&Scored> =
                own.filter_map(|(_, event)| if let Event::Output(it) = event { Some(it) } else { None }).collect();
            assert_eq!(output.len(), request.max_tokens.0);
            let tokens: Vec<_> = request.prompt.iter().copied().chain(output.iter().map(|it| it.token)).collect();
            let (logits, start) = (model.logits(&tokens), request.prompt.len());
            for (position, scored) in (start..).zip(output) {
                check_scores(scored, &logits[position - 1], request.logprobs.unwrap(), tolerance);
                let mut logits =
                    reference::penalise(&logits[position - 1], request.sampling.penalties, &tokens[..position], start);
                request.logit_bias.iter().for_each(|&(token, bias)| logits[token as usize] += f64::from(bias));
                assert!(logits.iter().all(|&logit| logit < logits[scored.token as usize] + tolerance));
            }
        }
    });
}
