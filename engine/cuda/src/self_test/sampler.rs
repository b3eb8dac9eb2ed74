//! The sampler, against sorting.

use fastrand::Rng;
use plimsoll_model::CacheGroup;
use plimsoll_model::Value::Logits;
use plimsoll_plan::BufferKind::{Alternatives, CachedTokens, Sampled};
use plimsoll_plan::MAX_TOP_LOGPROBS;
use plimsoll_protocol::{Penalties, Sampling, TokenId};
use plimsoll_scheduler::{LogitsProcessor, Mask, SampleRequest, TokenSource};

use super::values::Tolerance;
use super::{SelfTest, reference};
use crate::error::Result;
use crate::step::records::{NONE, Scored};
use crate::tuning::rig::step_within;

/// The tokens that a sequence has had, if its context is long enough, and those of them that were its prompt.
pub(crate) const HISTORY: usize = 37;
const PROMPT: usize = 20;
/// A history is made of this many of the likeliest tokens.
const LIKELY: usize = 24;
pub(crate) const WARM: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
pub(crate) const PENALTIES: Penalties = Penalties { repetition: 1.5, frequency: 0.25, presence: -0.5 };

/// A row of logits, and what is asked of it.
pub(crate) struct Case {
    pub logits: Vec<f64>,
    pub choice: TokenSource,
    pub logits_processor: Option<LogitsProcessor>,
}

impl Case {
    pub(crate) fn sampling_from(logits: &[f64], sampling: Sampling, uniform: f64) -> Self {
        Self {
            logits: logits.to_vec(),
            choice: TokenSource::Sample { sampling, uniform, prompt_length: PROMPT },
            logits_processor: None,
        }
    }

    fn is_finite(&self) -> bool {
        self.logits.iter().all(|logit| logit.is_finite())
    }
}

impl SelfTest<'_> {
    /// The likely tokens have the same logits in any vocabulary, so that no model has a sample that rounding could tip.
    pub(super) fn check_sampler(&self) -> Result {
        let (rng, vocab) = (&mut Rng::with_seed(9), self.decoder.program().vocab);
        let mut logits: Vec<f64> = (0..vocab).map(|_| f64::from(-20.0 - rng.f32())).collect();
        let likely: Vec<TokenId> =
            (0..vocab).rev().step_by((vocab / LIKELY).max(1)).take(LIKELY).map(|it| it as TokenId).collect();
        likely.iter().zip(0..).for_each(|(&token, place)| logits[token as usize] = 3.0 - f64::from(place) * 0.1875);

        let mask = Some(Mask::of(vocab, likely.iter().copied().step_by(2)));
        let logits_processor =
            Some(LogitsProcessor { biases: [(likely[0], -1.5)].into(), mask, ..LogitsProcessor::default() });
        let filtered = Sampling { penalties: PENALTIES, top_k: 12, top_p: 0.8, min_p: 0.05, ..WARM };
        let cases = [
            Case::sampling_from(&logits, filtered, 0.61),
            Case { logits_processor, ..Case::sampling_from(&logits, Sampling { top_k: 5, ..WARM }, 0.37) },
            Case::sampling_from(&logits, Sampling::GREEDY, 0.0),
        ];
        let mut rest = &cases[..];
        while !rest.is_empty() {
            rest = &rest[self.check_samples(rest)?..];
        }
        Ok(())
    }

    /// Reads out as many of `cases` as one step holds, and returns how many that is.
    pub(crate) fn check_samples(&self, cases: &[Case]) -> Result<usize> {
        let (rng, arena, limits) = (&mut Rng::with_seed(7), &self.decoder.arena, &self.rig.limits);
        let mut step = step_within(limits, &vec![(HISTORY - 1, 1); cases.len()]);
        let (cases, vocab) = (&cases[..step.chunks.len()], self.decoder.program().vocab);
        let alternatives = |row: usize| [MAX_TOP_LOGPROBS, 0, 3][row % 3].min(vocab);
        let sample_request =
            |(row, case): (usize, &Case)| SampleRequest { row, choice: case.choice, logprobs: Some(alternatives(row)) };
        step.sample_requests = cases.iter().enumerate().map(sample_request).collect();
        let logits_processor = |(sample_request, case): (usize, &Case)| {
            Some(LogitsProcessor { sample_request, ..case.logits_processor.clone()? })
        };
        step.logits_processors = cases.iter().enumerate().filter_map(logits_processor).collect();

        let ranking =
            |case: &Case| if case.is_finite() { reference::ranking(&case.logits) } else { (0..vocab).collect() };
        let rankings: Vec<Vec<usize>> = cases.iter().map(ranking).collect();
        let (mut histories, mut cached) = (Vec::new(), vec![TokenId::MAX; limits.kv_tokens.blocks().tokens().0]);
        for (row, (chunk, ranking)) in step.chunks.iter().zip(&rankings).enumerate() {
            let history: Vec<_> =
                (0..=chunk.position).map(|_| ranking[rng.usize(..LIKELY.min(vocab))] as TokenId).collect();
            history
                .iter()
                .enumerate()
                .for_each(|(position, &token)| cached[step.slot(chunk, CacheGroup::Paged, position)] = token);
            histories.push(history);
            let padding = vec![f64::NAN; arena.buffer(Logits).width - vocab];
            self.write_rows(Logits, 0, row, &[[&cases[row].logits[..], &padding].concat()])?;
        }
        self.stream.write(self.rig.cache.address(CachedTokens), &cached)?;

        let counts = self.decoder.batcher.decoding(arena.buffer(Logits).rows.min(cases.len() + 1));
        self.rig.send(&step, counts)?;
        self.decoder.launcher(counts).sample(&(0..counts.sample_requests))?;
        let sampled: Vec<Scored> = self.stream.read(arena.address(Sampled), cases.len())?;
        let tops: Vec<[Scored; MAX_TOP_LOGPROBS]> = self.stream.read(arena.address(Alternatives), cases.len())?;
        for (row, case) in cases.iter().enumerate() {
            let (token, top) = (sampled[row].token, &tops[row][..alternatives(row)]);
            let is_right = if case.is_finite() { self.is_sampled(case, &histories[row], token) } else { token == NONE };
            self.ensure(is_right, || format!("token {token} was sampled for {:?}", case.choice))?;
            if !case.is_finite() {
                continue;
            }
            let are_likeliest = top.iter().zip(&rankings[row]).all(|(scored, &token)| scored.token == token as i32);
            self.ensure(are_likeliest, || "the alternatives are not the likeliest tokens".into())?;
            let (logprobs, scored) = (reference::log_softmax(&case.logits), top.iter().chain([&sampled[row]]));
            let (got, expected): (Vec<f64>, Vec<f64>) =
                scored.map(|scored| (f64::from(scored.logprob), logprobs[scored.token as usize])).unzip();
            self.compare("the log probabilities", &got, &expected, Tolerance { relative: 5e-6, absolute: 5e-6 })?;
        }
        Ok(cases.len())
    }

    fn is_sampled(&self, Case { logits, choice, logits_processor }: &Case, history: &[TokenId], token: i32) -> bool {
        let &TokenSource::Sample { sampling, uniform, prompt_length } = choice else {
            return *choice == TokenSource::Given(token as TokenId);
        };
        let mut logits = reference::penalise(logits, sampling.penalties, history, prompt_length.min(history.len()));
        logits_processor.iter().for_each(|logits_processor| processor_for(logits_processor, &mut logits));
        logits.get(token as usize).is_some_and(|logit| logit.is_finite())
            && reference::is_sampled(
                &reference::distribution(&logits, &sampling),
                uniform,
                token as usize,
                2e-5 * self.leniency(),
            )
    }
}

fn processor_for(LogitsProcessor { biases, banned, mask, .. }: &LogitsProcessor, logits: &mut [f64]) {
    biases.iter().for_each(|&(token, bias)| logits[token as usize] += f64::from(bias));
    for (logit, token) in logits.iter_mut().zip(0..) {
        if banned.contains(&token) || mask.as_ref().is_some_and(|mask| !mask.contains(token)) {
            *logit = f64::NEG_INFINITY;
        }
    }
}
