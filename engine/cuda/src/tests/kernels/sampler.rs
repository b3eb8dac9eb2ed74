use fastrand::Rng;
use plimsoll_plan::BufferKind::{Alternatives, CachedTokens, Drawn, Logits};
use plimsoll_plan::{BLOCK_TOKENS, Dtype, MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, ModelShape, padded};
use plimsoll_protocol::{Penalties, Sampling, TokenId};
use plimsoll_scheduler::{Choice, Mask, Readout, Steering};

use super::{Rig, step_of};
use crate::Gpu;
use crate::batch::Work;
use crate::records::{NONE, Scored};
use crate::tests::{RAGGED, on_every_gpu, reference};

const PROMPT: usize = 20;
const HISTORY: usize = 37;
const WARM: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
const PENALTIES: Penalties = Penalties { repetition: 1.5, frequency: 0.25, presence: -0.5 };

struct Case {
    logits: Vec<f64>,
    choice: Choice,
    steering: Option<Steering>,
}

fn drawing(logits: &[f64], sampling: Sampling, uniform: f64) -> Case {
    Case {
        logits: logits.to_vec(),
        choice: Choice::Sample { sampling, uniform, prompt_length: PROMPT },
        steering: None,
    }
}

/// Some of each kind of steering, or none of it. A mask has from one token to all.
fn steered(rng: &mut Rng, case: Case) -> Case {
    let mut tokens: Vec<TokenId> = (0..case.logits.len() as TokenId).collect();
    rng.shuffle(&mut tokens);
    let (vocab, biased) = (tokens.len(), [0, 3, MAX_LOGIT_BIASES][rng.usize(..3)]);
    let biases = tokens.iter().take(biased).map(|&token| (token, rng.i32(-40..40) as f32 / 4.0)).collect();
    let banned = tokens[1..=[0, MAX_STOP_TOKENS][rng.usize(..2)]].into();
    let mask =
        [None, Some(1), Some(100), Some(vocab)][rng.usize(..4)].map(|count| Mask::of(vocab, tokens[..count].to_vec()));
    Case { steering: Some(Steering { readout: 0, biases, banned, mask }), ..case }
}

fn steer(Steering { biases, banned, mask, .. }: &Steering, logits: &mut [f64]) {
    biases.iter().for_each(|&(token, bias)| logits[token as usize] += f64::from(bias));
    for (logit, token) in logits.iter_mut().zip(0..) {
        if banned.contains(&token) || mask.as_ref().is_some_and(|mask| !mask.contains(token)) {
            *logit = f64::NEG_INFINITY;
        }
    }
}

/// Logits in steps of `grain`, so that a coarse one makes ties. A few tokens stand well above the rest.
fn logits(rng: &mut Rng, vocab: usize, grain: f64) -> Vec<f64> {
    (0..vocab).map(|_| ((-6.0 - 1.5 * (1.0 - rng.f64()).ln()) / grain).round() * grain).collect()
}

/// Reads each case out as a row of one tile. Each history is made of its row's likeliest tokens.
fn check(gpu: &Gpu, cases: &[Case]) {
    let (rng, vocab) = (&mut Rng::with_seed(7), cases[0].logits.len());
    let mut step = step_of(&vec![(HISTORY - 1, 1); cases.len()]);
    let alternatives = |row| [MAX_TOP_LOGPROBS, 0, 3][row % 3];
    let readout = |(row, case): (usize, &Case)| Readout { row, choice: case.choice, logprobs: Some(alternatives(row)) };
    step.readouts = cases.iter().enumerate().map(readout).collect();
    let steering = |(readout, case): (usize, &Case)| Some(Steering { readout, ..case.steering.clone()? });
    step.steering = cases.iter().enumerate().filter_map(steering).collect();
    let rig = Rig::new(gpu, ModelShape { vocab, ..RAGGED }, Dtype::Bf16, &step, cases.len() + 1);

    let is_finite = |case: &Case| case.logits.iter().all(|logit| logit.is_finite());
    let ranking = |case| if is_finite(case) { reference::ranking(&case.logits) } else { (0..vocab).collect() };
    let rankings: Vec<_> = cases.iter().map(ranking).collect();
    let mut history_of = |ranking: &Vec<usize>| [(); HISTORY].map(|()| ranking[rng.usize(..24)] as TokenId);
    let histories: Vec<_> = rankings.iter().map(&mut history_of).collect();
    let mut cached = vec![TokenId::MAX; step.blocks.len() * BLOCK_TOKENS];
    for (chunk, history) in step.chunks.iter().zip(&histories) {
        history.iter().enumerate().for_each(|(position, &token)| cached[step.slot(chunk, position)] = token);
    }
    rig.stream.write(rig.cache.address(CachedTokens), &cached).unwrap();
    let with_padding = |case: &Case| [case.logits.clone(), vec![f64::NAN; padded(vocab) - vocab]].concat();
    rig.write(Logits, 0, Dtype::F32, &cases.iter().map(with_padding).collect::<Vec<_>>());

    rig.send(&step, Work::decoding(cases.len() + 1)).read_out(&(0..cases.len() + 1)).unwrap();
    let (drawn, tops) = (rig.read_as::<Scored>(Drawn, 0), rig.read_as::<[Scored; MAX_TOP_LOGPROBS]>(Alternatives, 0));
    for (row, case @ Case { logits, choice, steering }) in cases.iter().enumerate() {
        let (token, top) = (drawn[row].token, &tops[row][..alternatives(row)]);
        assert_eq!(token != NONE, is_finite(case), "row {row}");
        match *choice {
            _ if token == NONE => continue,
            Choice::Given(given) => assert_eq!(token, given as i32),
            Choice::Sample { sampling, uniform, .. } => {
                let mut penalised = reference::penalise(logits, sampling.penalties, &histories[row], PROMPT);
                steering.iter().for_each(|steering| steer(steering, &mut penalised));
                assert!(penalised[token as usize].is_finite(), "{token} is ruled out");
                let chances = reference::distribution(&penalised, &sampling);
                assert!(reference::is_drawn(&chances, uniform, token as usize, 2e-5), "{token} for {choice:?}");
            }
        }
        assert_eq!(top.iter().map(|scored| scored.token as usize).collect::<Vec<_>>(), rankings[row][..top.len()]);
        let logprobs = reference::log_softmax(logits);
        for Scored { token, logprob } in top.iter().chain([&drawn[row]]) {
            let expected = logprobs[*token as usize];
            assert!(
                (f64::from(*logprob) - expected).abs() < 1e-5 * expected.abs().max(1.0),
                "{logprob}, not {expected}"
            );
        }
    }
}

#[test]
fn draws_are_those_that_sorting_gives() {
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
            let case = drawing(&logits(rng, RAGGED.vocab, [0.5, 1.0 / 4096.0][index / 4 % 2]), sampling, rng.f64());
            if index % 3 == 1 { steered(rng, case) } else { case }
        };
        check(gpu, &(0..160).map(&mut case).collect::<Vec<_>>());
    });
}

#[test]
fn a_large_vocabulary_is_drawn_from_end_to_end() {
    on_every_gpu(|gpu| {
        let logits = logits(&mut Rng::with_seed(9), 151_937, 1.0 / 4096.0);
        let nucleus = Sampling { top_p: 0.95, ..WARM };
        let cases = [
            drawing(&logits, Sampling { penalties: PENALTIES, top_k: 5000, ..nucleus }, 0.6),
            drawing(&logits, Sampling { temperature: 4.0, ..nucleus }, 0.031),
            drawing(&logits, Sampling { temperature: 4.0, ..WARM }, 1.0 - f64::EPSILON),
            drawing(&logits, Sampling::GREEDY, 0.0),
            Case {
                steering: Some(Steering { mask: Some(Mask::of(151_937, [7, 151_936])), ..Steering::default() }),
                ..drawing(&logits, Sampling { temperature: 50.0, ..WARM }, 0.99)
            },
            Case { logits, choice: Choice::Given(151_936), steering: None },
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
        let at_both_ends = |sampling| [0.0, 1.0 - f64::EPSILON].map(|uniform| drawing(&logits, sampling, uniform));
        let broken = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY]
            .map(|bad| drawing(&[&logits[1..], &[bad]].concat(), WARM, 0.5));
        let level =
            [Sampling::GREEDY, Sampling { top_k: 2, ..WARM }].map(|how| drawing(&[0.0; RAGGED.vocab], how, 0.9));
        check(gpu, &settings.into_iter().flat_map(at_both_ends).chain(broken).chain(level).collect::<Vec<_>>());
    });
}
