//! One test of a whole model, through the scheduler, for every back end.

use std::sync::Arc;

use plimsoll_plan::{Plan, Tokens};
use plimsoll_protocol::{Event, Failure, Finish, Generation, Penalties, RequestId, Sampling, Scored, TokenId};
use plimsoll_scheduler::{Backend, SampleOutput, Scheduler, Step, TokenSource};

use super::checkpoint::Checkpoint;
use super::{RAGGED, on_every_gpu, reference, settings};
use crate::{KernelMode, Settings};

/// Prompts that start alike, so that later ones find a prefix in the cache.
pub(super) fn generation(prompt: usize, max_tokens: usize, sampling: Sampling) -> Generation {
    let token = |position: usize| ((position * 7 + position / 40 * prompt) % RAGGED.vocab) as TokenId;
    Generation {
        sampling,
        logprobs: Some(prompt % 4),
        score_prompt: prompt > 256,
        ..Generation::greedy((0..prompt).map(token).collect(), Tokens(max_tokens))
    }
}

/// Notes the random number of each sample, by its seed and position.
struct Watched {
    backend: Box<dyn Backend>,
    samples: Vec<((u64, usize), f64)>,
}

impl Backend for Watched {
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        for sample_request in &step.sample_requests {
            if let TokenSource::Sample { sampling, uniform, .. } = sample_request.choice {
                self.samples.push(((sampling.seed, step.locate(sample_request.row).1 + 1), uniform));
            }
        }
        self.backend.run(step, outputs)?;
        assert_eq!(Arc::strong_count(step), 1, "the scheduler would have to copy the step to reuse it");
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead()
    }
}

/// Serves a mixed load, and asserts that no logit is further than `tolerance` from the reference's.
pub(super) fn serves_as_the_reference_does(model: &Checkpoint, plan: &Plan, backend: Box<dyn Backend>, tolerance: f64) {
    let penalties = Penalties { repetition: 1.3, frequency: 0.5, presence: 0.5 };
    let requests = [
        generation(281, 9, Sampling::GREEDY),
        generation(1, 40, Sampling { penalties, ..Sampling::GREEDY }),
        generation(47, 35, Sampling { temperature: 0.9, seed: 1, ..Sampling::GREEDY }),
        generation(70, 21, Sampling { penalties, temperature: 1.2, seed: 2, ..Sampling::GREEDY }),
        generation(34, 30, Sampling { temperature: 1.0, top_k: 3, seed: 3, ..Sampling::GREEDY }),
        generation(131, 12, Sampling::GREEDY),
    ];
    let mut scheduler = Scheduler::new(plan.limits, plan.requests, RAGGED.vocab);
    let mut watched = Watched { backend, samples: Vec::new() };
    for (id, request) in requests.iter().enumerate() {
        scheduler.submit(RequestId(id as u64), request.clone());
        scheduler.step(&mut watched).unwrap();
    }
    while !scheduler.is_idle() {
        scheduler.step(&mut watched).unwrap();
    }
    let events = scheduler.take_events();
    assert!(events.iter().any(|(_, event)| matches!(event, Event::Started { cached } if cached.0 > 0)));

    let mut errors = Vec::new();
    for (id, request) in requests.iter().enumerate() {
        let own = || events.iter().filter(|(whose, _)| whose.0 == id as u64).map(|(_, event)| event);
        assert_eq!(own().next_back(), Some(&Event::Finished(Finish::Length)));
        let scored: Vec<&Scored> = own()
            .filter_map(|event| if let Event::Prompt(it) | Event::Output(it) = event { Some(it) } else { None })
            .collect();
        let first = if request.score_prompt { 1 } else { request.prompt.len() };
        let tokens: Vec<_> = request.prompt[..first].iter().copied().chain(scored.iter().map(|it| it.token)).collect();
        assert!(tokens.len() == request.longest().0 && tokens.starts_with(&request.prompt));

        let logits = model.logits(&tokens);
        for (position, scored) in (first..).zip(scored) {
            let logits = &logits[position - 1];
            errors.push(check_scores(scored, logits, request.logprobs.unwrap(), tolerance));
            if position >= request.prompt.len() {
                let Sampling { penalties, seed, .. } = request.sampling;
                let logits = reference::penalise(logits, penalties, &tokens[..position], request.prompt.len());
                let uniform =
                    watched.samples.iter().find(|(sample_token, _)| *sample_token == (seed, position)).unwrap().1;
                check_sample(scored.token as usize, &logits, &request.sampling, uniform, tolerance);
            }
        }
    }
    let (mean, worst) = (errors.iter().sum::<f64>() / errors.len() as f64, errors.iter().copied().fold(0.0, f64::max));
    eprintln!("{} log probabilities: mean error {mean:.5}, worst {worst:.5}", errors.len());
    assert!(mean < tolerance / 5.0);
}

/// Returns the error of the token's log probability.
pub(super) fn check_scores(scored: &Scored, logits: &[f64], alternatives: usize, tolerance: f64) -> f64 {
    let logprobs = reference::log_softmax(logits);
    let error = |token: usize, logprob: f32| (logprobs[token] - f64::from(logprob)).abs();
    assert_eq!(scored.top.len(), alternatives);
    for (&(token, logprob), expected) in scored.top.iter().zip(reference::ranking(logits)) {
        assert!(error(token as usize, logprob).max(error(expected, logprob)) < tolerance, "{scored:?}");
    }
    let error = error(scored.token as usize, scored.logprob.unwrap());
    assert!(error < tolerance, "{scored:?} is off by {error}");
    error
}

/// Rounding may swap two tokens that nearly tie, and shifts the odds a little.
fn check_sample(token: usize, logits: &[f64], sampling: &Sampling, uniform: f64, tolerance: f64) {
    if sampling.temperature == 0.0 || sampling.top_k > 0 {
        let last_kept = reference::ranking(logits)[sampling.top_k.max(1) as usize - 1];
        assert!(logits[token] > logits[last_kept] - tolerance, "{token} was ruled out by {sampling:?}");
    } else {
        let chances = reference::distribution(logits, sampling);
        assert!(reference::is_sampled(&chances, uniform, token, tolerance / 10.0), "{token} at {uniform}");
    }
}

#[test]
fn the_cpu_serves_as_the_reference_does() {
    let model = Checkpoint::new();
    let (Checkpoint { model: description, weights, .. }, planned) = (&model, model.plan(None));
    let (layout, kernels) = (&planned.layout, plimsoll_cpu::Kernels::best());
    let backend = plimsoll_cpu::Loader {
        model: description,
        weights,
        layout,
        kernels,
        threads: 1,
        kept: None,
        on_progress: &mut |_| {},
    }
    .load();
    serves_as_the_reference_does(&model, &planned.plan, backend.unwrap(), 0.01);
}

#[test]
fn the_gpu_serves_as_the_reference_does_with_graphs_and_without_and_with_plain_kernels() {
    on_every_gpu(|gpu| {
        let (model, tolerance) = (Checkpoint::new(), if gpu.card().capability.has_bf16() { 0.1 } else { 0.015 });
        let (fast, plain) = (KernelMode::Untuned, KernelMode::Plain);
        for (graphs, guard_buffers, kernels) in [(true, true, fast), (false, true, fast), (true, false, plain)] {
            let backend = model.load(gpu, &Settings { graphs, guard_buffers, kernels, ..settings() }).unwrap();
            serves_as_the_reference_does(&model, &model.plan(Some(gpu)).plan, backend, tolerance);
        }
    });
}

#[test]
fn in_int8_the_gpu_serves_as_the_reference_does_on_the_rounded_weights() {
    on_every_gpu(|gpu| {
        let (model, tolerance) = (Checkpoint::in_int8(), if gpu.card().capability.has_bf16() { 0.1 } else { 0.015 });
        let backend = model.load(gpu, &settings()).unwrap();
        serves_as_the_reference_does(&model, &model.plan(Some(gpu)).plan, backend, tolerance);
    });
}

#[test]
fn a_sequence_that_is_not_finite_harms_neither_its_batch_nor_the_next_owner_of_its_blocks() {
    on_every_gpu(|gpu| {
        let model = Checkpoint::edited(|table| table[300 * RAGGED.hidden] = f64::NAN);
        let (mut backend, plan) = (model.load(gpu, &settings()).unwrap(), model.plan(Some(gpu)).plan);
        let mut scheduler = Scheduler::new(plan.limits, plan.requests, RAGGED.vocab);
        let healthy = || generation(3, 1, Sampling::GREEDY);
        let broken = Generation { prompt: vec![300; 420], max_tokens: Tokens(4), ..healthy() };
        for (id, request) in [healthy(), broken, healthy(), generation(35, 3, Sampling::GREEDY)].into_iter().enumerate()
        {
            scheduler.submit(RequestId(id as u64), request);
        }
        while !scheduler.is_idle() {
            scheduler.step(backend.as_mut()).unwrap();
        }
        let endings = scheduler.take_events().into_iter().filter(|(_, event)| matches!(event, Event::Finished(_)));
        let not_finite: Vec<_> = endings.filter(|(_, event)| *event != Event::Finished(Finish::Length)).collect();
        assert_eq!(not_finite, [(RequestId(1), Event::Finished(Finish::NotFinite))]);
    });
}
