//! Turns a row of logits into a token and its log probabilities, with no sort and no memory but a row of scratch.

use plimsoll_plan::LANES;
use plimsoll_protocol::{Penalties, Sampling, TokenId};
use plimsoll_scheduler::{LogitsProcessor, SampleOutput, SampleRequest, TokenSource};

use super::softmax;
use crate::simd::Simd;

/// Answers `sample_request`, for the sequence whose tokens are `history`.
/// `logits` goes on past `vocab` to whole vectors, and `scratch` is twice as long.
pub(crate) fn read(
    simd: impl Simd,
    sample_request: &SampleRequest,
    logits_processor: Option<&LogitsProcessor>,
    history: impl Iterator<Item = TokenId>,
    vocab: usize,
    logits: &mut [f32],
    scratch: &mut [f32],
) -> SampleOutput {
    let mut output = SampleOutput::default();
    if !logits[..vocab].iter().fold(true, |all, logit| all & logit.is_finite()) {
        return output;
    }
    logits[vocab..].fill(f32::NEG_INFINITY);
    let (penalised, weights) = scratch.split_at_mut(logits.len());
    let token = match sample_request.choice {
        TokenSource::Given(token) => token as usize,
        TokenSource::Sample { sampling, uniform, .. }
            if sampling.penalties == Penalties::NONE && logits_processor.is_none() =>
        {
            sample(simd, &sampling, uniform, logits, weights)
        }
        TokenSource::Sample { sampling, uniform, prompt_length } => {
            penalise(sampling.penalties, history, prompt_length, logits, penalised, weights);
            logits_processor.into_iter().for_each(|logits_processor| processor_for(logits_processor, penalised));
            sample(simd, &sampling, uniform, penalised, weights)
        }
    };
    output.token = Some(token as TokenId);
    if let Some(alternatives) = sample_request.logprobs {
        let max = max(simd, logits);
        let log_sum = weigh(simd, logits, max, 1.0, weights).ln();
        output.logprob = logits[token] - max - log_sum;
        let top = &mut output.top[..alternatives];
        likeliest(logits, top);
        top.iter_mut().for_each(|(_, logit)| *logit = *logit - max - log_sum);
    }
    output
}

fn max(simd: impl Simd, logits: &[f32]) -> f32 {
    simd.vectorize(
        #[inline(always)]
        || softmax::max(simd, logits, f32::NEG_INFINITY),
    )
}

/// Fills `weights` with each token's probability as a share of the likeliest's, and returns their sum.
fn weigh(simd: impl Simd, logits: &[f32], max: f32, temperature: f32, weights: &mut [f32]) -> f32 {
    weights.copy_from_slice(logits);
    simd.vectorize(
        #[inline(always)]
        || softmax::fold_lanes(softmax::exponentiate(simd, weights, max, temperature.recip()), |sum, lane| sum + lane),
    )
}

fn penalise(
    Penalties { repetition, frequency, presence }: Penalties,
    history: impl Iterator<Item = TokenId>,
    prompt_length: usize,
    logits: &[f32],
    penalised: &mut [f32],
    counts: &mut [f32],
) {
    penalised.copy_from_slice(logits);
    counts.fill(0.0);
    for (position, token) in history.enumerate() {
        let (logit, count) = (logits[token as usize], &mut counts[token as usize]);
        *count += f32::from(position >= prompt_length);
        let repeated = if logit > 0.0 { logit / repetition } else { logit * repetition };
        penalised[token as usize] = repeated - frequency * *count - presence * count.min(1.0);
    }
}

fn processor_for(logits_processor: &LogitsProcessor, logits: &mut [f32]) {
    logits_processor.additions().for_each(|(token, addition)| logits[token as usize] += addition);
    for (logits, word) in logits.chunks_mut(32).zip(logits_processor.mask.iter().flat_map(|mask| &mask.0)) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

fn sample(simd: impl Simd, sampling: &Sampling, uniform: f64, logits: &[f32], weights: &mut [f32]) -> usize {
    let max = max(simd, logits);
    if sampling.is_greedy() {
        return logits.iter().position(|&logit| logit == max).unwrap_or(0);
    }
    weigh(simd, logits, max, sampling.temperature, weights);
    simd.vectorize(
        #[inline(always)]
        || filter(sampling, logits, max, weights),
    );
    sample_token(weights, uniform)
}

/// Zeroes the weights of the tokens that are ruled out. Tokens that tie with the last one kept are kept too.
#[inline(always)]
fn filter(sampling: &Sampling, logits: &[f32], max: f32, weights: &mut [f32]) {
    if (1..logits.len()).contains(&(sampling.top_k as usize)) {
        keep_from(floor(logits, 0, |_| 1.0, sampling.top_k.into()), logits, weights);
    }
    if sampling.top_p < 1.0 {
        let wanted = f64::from(sampling.top_p) * total(weights);
        // The likeliest token's weight is 1. So all the tokens below this logit have less mass than is cut off.
        let least =
            (max + sampling.temperature * ((1.0 - sampling.top_p) / (2 * logits.len()) as f32).ln()).next_down();
        keep_from(floor(logits, rank(least), |token| weights[token], wanted), logits, weights);
    }
    weights.iter_mut().for_each(|weight| *weight = if *weight < sampling.min_p { 0.0 } else { *weight });
}

#[inline(always)]
fn keep_from(floor: u32, logits: &[f32], weights: &mut [f32]) {
    for (weight, &logit) in weights.iter_mut().zip(logits) {
        *weight = if rank(logit) < floor { 0.0 } else { *weight };
    }
}

/// An integer that orders as `logit` does.
#[inline(always)]
fn rank(logit: f32) -> u32 {
    if logit < 0.0 { !logit.to_bits() } else { logit.to_bits() | 1 << 31 }
}

/// The highest rank such that the tokens at or above it have `wanted` mass. A radix select: each pass settles a byte.
/// The answer must be at least `least`.
#[inline(always)]
fn floor(logits: &[f32], least: u32, mass: impl Fn(usize) -> f32, mut wanted: f64) -> u32 {
    let mut floor = 0;
    for shift in [24, 16, 8, 0] {
        let (mut histogram, least) = ([0.0; 256], least.max(floor));
        for (vector, first) in logits.as_chunks::<LANES>().0.iter().zip((0..).step_by(LANES)) {
            // Most vectors have no token in the running, which takes a few instructions to see.
            if vector.iter().fold(true, |all, &logit| all & (rank(logit) < least)) {
                continue;
            }
            for (&logit, token) in vector.iter().zip(first..) {
                if let Some(bucket) = histogram.get_mut(((rank(logit) ^ floor) >> shift) as usize) {
                    *bucket += f64::from(mass(token));
                }
            }
        }
        // If rounding leaves the target just out of reach, the last bucket with any mass is the answer.
        let (mut byte, mut above, mut reached) = (0, 0.0, 0.0);
        for (bucket, &mass) in histogram.iter().enumerate().rev().filter(|(_, mass)| **mass > 0.0) {
            (byte, above, reached) = (bucket as u32, reached, reached + mass);
            if reached >= wanted {
                break;
            }
        }
        wanted -= above;
        floor |= byte << shift;
    }
    floor
}

#[inline(always)]
fn total(weights: &[f32]) -> f64 {
    let mut lanes = [0.0; LANES];
    for vector in weights.as_chunks::<LANES>().0 {
        lanes.iter_mut().zip(vector).for_each(|(lane, &weight)| *lane += f64::from(weight));
    }
    lanes.iter().sum()
}

/// The token at `uniform` of the way through the weights.
fn sample_token(weights: &[f32], uniform: f64) -> usize {
    let (point, mut reached) = (uniform * total(weights), 0.0);
    let sampled = weights.iter().position(|&weight| {
        reached += f64::from(weight);
        reached > point
    });
    sampled.or_else(|| weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
}

/// Fills `top` with the best logits, best first, and the lower id first among equals.
fn likeliest(logits: &[f32], top: &mut [(TokenId, f32)]) {
    top.fill((0, f32::NEG_INFINITY));
    for (token, &logit) in logits.iter().enumerate() {
        if top.last().is_some_and(|last| logit > last.1) {
            let place = top.partition_point(|better| better.1 >= logit);
            top[place..].rotate_right(1);
            top[place] = (token as TokenId, logit);
        }
    }
}

#[cfg(test)]
mod tests;
