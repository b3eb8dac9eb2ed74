use fastrand::Rng;
use plimsoll_model::ModelShape;
use plimsoll_plan::{Dtype, MAX_LOGIT_BIASES, MAX_STOP_TOKENS};
use plimsoll_protocol::{Penalties, Sampling, TokenId};
use plimsoll_scheduler::{LogitsProcessor, Mask, TokenSource};

use super::Bench;
use crate::Gpu;
use crate::self_test::sampler::{Case, HISTORY, PENALTIES, WARM};
use crate::tests::{RAGGED, on_every_gpu};

/// Some of each kind of logits processor, or none of it. A mask has from one token to all.
fn processed(rng: &mut Rng, case: Case) -> Case {
    let mut tokens: Vec<TokenId> = (0..case.logits.len() as TokenId).collect();
    rng.shuffle(&mut tokens);
    let (vocab, biased) = (tokens.len(), [0, 3, MAX_LOGIT_BIASES][rng.usize(..3)]);
    let biases = tokens.iter().take(biased).map(|&token| (token, rng.i32(-40..40) as f32 / 4.0)).collect();
    let banned = tokens[1..=[0, MAX_STOP_TOKENS][rng.usize(..2)]].into();
    let mask =
        [None, Some(1), Some(100), Some(vocab)][rng.usize(..4)].map(|count| Mask::of(vocab, tokens[..count].to_vec()));
    Case { logits_processor: Some(LogitsProcessor { sample_request: 0, biases, banned, mask }), ..case }
}

/// Logits in steps of `grain`, so that a coarse one makes ties. A few tokens stand well above the rest.
fn logits(rng: &mut Rng, vocab: usize, grain: f64) -> Vec<f64> {
    (0..vocab).map(|_| ((-6.0 - 1.5 * (1.0 - rng.f64()).ln()) / grain).round() * grain).collect()
}

/// Reads each case out as a row of one tile.
fn check(gpu: &Gpu, cases: &[Case]) {
    let shape = ModelShape { vocab: cases[0].logits.len(), ..RAGGED };
    let bench = Bench::new(gpu, &shape.model(), Dtype::Bf16, &vec![(HISTORY - 1, 1); cases.len()], cases.len() + 1);
    assert_eq!(bench.test(|test| test.check_samples(cases)), cases.len());
}

#[test]
fn samples_are_those_that_sorting_gives() {
    on_every_gpu(|gpu| {
        let rng = &mut Rng::with_seed(8);
        let mut case = |index: usize| {
            let sampling = Sampling {
                penalties: [Penalties::NONE, PENALTIES][rng.usize(..2)],
                temperature: [0.0, 0.4, 1.0, 2.5][index % 4],
                top_k: [0, 0, 2, 40, 500][rng.usize(..5)],
                top_p: [1.0, 0.3, 0.9][rng.usize(..3)],
                min_p: [0.0, 0.0, 0.07][rng.usize(..3)],
                seed: 0,
            };
            let case = Case::sampling_from(
                &logits(rng, RAGGED.vocab, [0.5, 1.0 / 4096.0][index / 4 % 2]),
                sampling,
                rng.f64(),
            );
            if index % 3 == 1 { processed(rng, case) } else { case }
        };
        check(gpu, &(0..160).map(&mut case).collect::<Vec<_>>());
    });
}

#[test]
fn a_large_vocabulary_is_sampled_from_end_to_end() {
    on_every_gpu(|gpu| {
        let logits = logits(&mut Rng::with_seed(9), 151_937, 1.0 / 4096.0);
        let nucleus = Sampling { top_p: 0.95, ..WARM };
        let cases = [
            Case::sampling_from(&logits, Sampling { penalties: PENALTIES, top_k: 5000, ..nucleus }, 0.6),
            Case::sampling_from(&logits, Sampling { temperature: 4.0, ..nucleus }, 0.031),
            Case::sampling_from(&logits, Sampling { temperature: 4.0, ..WARM }, 1.0 - f64::EPSILON),
            Case::sampling_from(&logits, Sampling::GREEDY, 0.0),
            Case {
                logits_processor: Some(LogitsProcessor {
                    mask: Some(Mask::of(151_937, [7, 151_936])),
                    ..LogitsProcessor::default()
                }),
                ..Case::sampling_from(&logits, Sampling { temperature: 50.0, ..WARM }, 0.99)
            },
            Case { logits, choice: TokenSource::Given(151_936), logits_processor: None },
        ];
        check(gpu, &cases);
    });
}

#[test]
fn extreme_settings_choose_a_token_that_they_allow_and_broken_logits_choose_none() {
    on_every_gpu(|gpu| {
        let mut logits = logits(&mut Rng::with_seed(10), RAGGED.vocab, 1.0 / 4096.0);
        logits[..3].copy_from_slice(&[f64::from(-1e30f32), -0.0, 0.0]);
        let settings = [
            Sampling { temperature: f32::MIN_POSITIVE, ..WARM },
            Sampling { temperature: 1e-5, top_p: 0.99, ..WARM },
            Sampling { temperature: f32::MAX, top_k: 2, top_p: 0.4, ..WARM },
            Sampling { top_p: 0.0, top_k: u32::MAX, ..WARM },
            Sampling { min_p: 1.0, ..WARM },
            WARM,
        ];
        let at_both_ends =
            |sampling| [0.0, 1.0 - f64::EPSILON].map(|uniform| Case::sampling_from(&logits, sampling, uniform));
        let broken = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY]
            .map(|bad| Case::sampling_from(&[&logits[1..], &[bad]].concat(), WARM, 0.5));
        let level = [Sampling::GREEDY, Sampling { top_k: 2, ..WARM }]
            .map(|how| Case::sampling_from(&[0.0; RAGGED.vocab], how, 0.9));
        check(gpu, &settings.into_iter().flat_map(at_both_ends).chain(broken).chain(level).collect::<Vec<_>>());
    });
}
