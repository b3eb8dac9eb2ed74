use plimsoll_plan::padded;
use plimsoll_scheduler::Mask;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::kernels::with_each_simd;
use crate::simd::Portable;

/// A prompt of two tokens, and three of output.
const HISTORY: [TokenId; 5] = [0, 1, 1, 2, 2];

fn sample(simd: impl Simd, logits: &[f32], sampling: Sampling, uniform: f64) -> SampleOutput {
    processed(simd, logits, sampling, uniform, None)
}

fn processed(
    simd: impl Simd,
    logits: &[f32],
    sampling: Sampling,
    uniform: f64,
    logits_processor: Option<&LogitsProcessor>,
) -> SampleOutput {
    let sample_request = SampleRequest {
        row: 0,
        choice: TokenSource::Sample { sampling, uniform, prompt_length: 2 },
        logprobs: Some(3),
    };
    let mut row = logits.to_vec();
    row.resize(padded(logits.len()), 99.0);
    read(
        simd,
        &sample_request,
        logits_processor,
        HISTORY.into_iter(),
        logits.len(),
        &mut row,
        &mut vec![f32::NAN; 2 * padded(logits.len())],
    )
}

/// Each token's probability, the usual way: by sorting.
fn by_sorting(logits: &[f32], sampling: Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = logits[order[0]];
    let weight = |token: &usize| (f64::from(logits[*token] - best) / f64::from(sampling.temperature)).exp();
    order.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k as usize });
    let wanted = f64::from(sampling.top_p) * order.iter().map(weight).sum::<f64>();
    let enough = (1..order.len()).find(|&count| order[..count].iter().map(weight).sum::<f64>() >= wanted);
    order.truncate(enough.unwrap_or(usize::MAX));
    order.retain(|token| weight(token) >= f64::from(sampling.min_p));
    let total: f64 = order.iter().map(weight).sum();
    (0..logits.len()).map(|token| if order.contains(&token) { weight(&token) / total } else { 0.0 }).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_distribution_is_the_one_that_sorting_gives(
        logits in proptest::collection::vec(-6f32..6.0, 3..70),
        temperature in 0.2f32..3.0,
        top_k in prop_oneof![Just(0), 1..80u32],
        top_p in prop_oneof![Just(1.0), 0f32..1.0],
        min_p in prop_oneof![Just(0.0), 0f32..0.5],
    ) {
        const SAMPLES: usize = 500;
        let sampling = Sampling { temperature, top_k, top_p, min_p, ..Sampling::GREEDY };
        with_each_simd!(|simd| {
            let mut counts = vec![0.0; logits.len()];
            for uniform in (0..SAMPLES).map(|sample_token| (sample_token as f64 + 0.5) / SAMPLES as f64) {
                counts[sample(simd, &logits, sampling, uniform).token.unwrap() as usize] += 1.0;
            }
            for (count, probability) in counts.into_iter().zip(by_sorting(&logits, sampling)) {
                let slack = if probability > 0.0 { 1.01 } else { 0.0 };
                prop_assert!((count - probability * SAMPLES as f64).abs() <= slack);
            }
        });
    }
}

#[test]
fn top_p_reaches_into_a_long_tail_of_unlikely_tokens() {
    let logits: Vec<f32> = [0.0].into_iter().chain((0..2000).map(|token| -7.0 - token as f32 / 2000.0)).collect();
    let sampling = Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY };
    let last = by_sorting(&logits, sampling).iter().rposition(|&probability| probability > 0.0).unwrap();
    assert!((1000..2000).contains(&last));
    with_each_simd!(|simd| assert_eq!(sample(simd, &logits, sampling, 1f64.next_down()).token, Some(last as TokenId)));
}

#[test]
fn log_probabilities_come_before_the_temperature_and_the_best_equals_the_greedy_choice() {
    let logits = [0.1f32, 0.4, 0.1, 0.4].map(f32::ln);
    let greedy = sample(Portable, &logits, Sampling::GREEDY, 0.9);
    assert_eq!((greedy.token, greedy.top.map(|(token, _)| token)[..3].to_vec()), (Some(1), vec![1, 3, 0]));
    assert_eq!(greedy.logprob, greedy.top[0].1);
    let hot = sample(Portable, &logits, Sampling { temperature: 50.0, ..Sampling::GREEDY }, 0.0);
    assert!(hot.token == Some(0) && (hot.logprob - 0.1f32.ln()).abs() < 1e-6);
}

#[test]
fn penalties_tell_the_prompt_from_the_output_and_leave_log_probabilities_alone() {
    let (logits, penalties) = ([4.0, -1.0, 6.0, 2.5], Penalties { repetition: 2.0, frequency: 0.25, presence: 0.5 });
    let mut penalised = [0.0; 4];
    penalise(penalties, HISTORY.into_iter(), 2, &logits, &mut penalised, &mut [9.0; 4]);
    assert_eq!(penalised, [2.0, -2.75, 2.0, 2.5]);

    let output = sample(Portable, &logits, Sampling { penalties, ..Sampling::GREEDY }, 0.0);
    assert_eq!((output.token, output.top), (Some(3), sample(Portable, &logits, Sampling::GREEDY, 0.0).top));
}

#[test]
fn extreme_settings_still_choose_a_token_that_they_allow() {
    let warm = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    for sampling in [
        Sampling { temperature: f32::MIN_POSITIVE, ..warm },
        Sampling { temperature: f32::MAX, top_k: 2, top_p: 0.4, ..warm },
        Sampling { top_p: 0.0, top_k: u32::MAX, ..warm },
        Sampling { min_p: 1.0, ..warm },
    ] {
        for uniform in [0.0, 1.0 - f64::EPSILON] {
            assert_eq!(sample(Portable, &[-1e30, -0.0, 2.0, 1.0], sampling, uniform).token, Some(2), "{sampling:?}");
        }
    }
}

#[test]
fn the_logits_processor_decides_the_token_at_any_setting_and_leaves_log_probabilities_alone() {
    let logits: Vec<f32> = (0..70).map(|token| -0.5 * token as f32).collect();
    let logits_processor = LogitsProcessor {
        sample_request: 0,
        biases: [(1, 100.0), (33, 100.0), (68, 30.0)].into(),
        banned: [33].into(),
        mask: Some(Mask::of(70, [31, 33, 68])),
    };
    let plain = sample(Portable, &logits, Sampling::GREEDY, 0.0);
    let greedy = processed(Portable, &logits, Sampling::GREEDY, 0.0, Some(&logits_processor));
    assert!(greedy.token == Some(68) && greedy.top == plain.top);
    assert!((greedy.logprob - (plain.logprob - 34.0)).abs() < 1e-4);

    for (temperature, top_k) in [(1.0, 0), (1.0, 40), (f32::MAX, 0)] {
        let sampling = Sampling { temperature, top_k, ..Sampling::GREEDY };
        with_each_simd!(|simd| {
            let sample_token = |uniform| processed(simd, &logits, sampling, uniform, Some(&logits_processor)).token;
            assert_eq!([0.0, 1.0 - f64::EPSILON].map(sample_token), [Some(31), Some(68)], "{sampling:?}");
        });
    }
}

#[test]
fn logits_that_are_not_finite_give_no_token() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert_eq!(sample(Portable, &[0.0, bad, 1.0], Sampling::GREEDY, 0.0).token, None);
    }
}
