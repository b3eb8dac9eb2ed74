//! The kernels that work on one row at a time.

use std::f32::consts::FRAC_1_SQRT_2;

use plimsoll_model::{Activation, Gate, LANES, Rope};

use super::softmax::{exp, fold_lanes};
use crate::simd::Simd;

/// What an RMSNorm over `width` values multiplies by. The row goes on to whole vectors, with zeros.
#[inline(always)]
fn inverse_rms(simd: impl Simd, input: &[f32], width: usize, epsilon: f32) -> f32 {
    let mut squares = simd.splat(0.0);
    for vector in input.as_chunks::<LANES>().0 {
        squares = simd.mul_add(simd.load(vector), simd.load(vector), squares);
    }
    (simd.store(squares).iter().sum::<f32>() / width as f32 + epsilon).sqrt().recip()
}

pub(crate) fn rms_norm(simd: impl Simd, input: &[f32], scales: &[f32], width: usize, epsilon: f32, output: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            let factor = inverse_rms(simd, input, width, epsilon);
            for ((output, value), scale) in output.iter_mut().zip(input).zip(scales) {
                *output = value * factor * scale;
            }
        },
    );
}

/// Adds any `bias` to the first `width` values of `row`, and replaces them by their LayerNorm. Zeros follow them.
pub(crate) fn layer_norm(
    simd: impl Simd,
    [bias, scales, shifts]: [&[f32]; 3],
    width: usize,
    epsilon: f32,
    row: &mut [f32],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            add(bias, row);
            let mut sums = simd.splat(0.0);
            for vector in row.as_chunks::<LANES>().0 {
                sums = simd.mul_add(simd.load(vector), simd.splat(1.0), sums);
            }
            let mean = fold_lanes(simd.store(sums), |sum, lane| sum + lane) / width as f32;
            row[..width].iter_mut().for_each(|value| *value -= mean);
            let factor = inverse_rms(simd, row, width, epsilon);
            for ((value, scale), shift) in row.iter_mut().zip(scales).zip(shifts) {
                *value = *value * factor * scale + shift;
            }
        },
    );
}

/// Adds `update` times `scale` to `sums`, after an RMSNorm with these scales, this width and this epsilon if there is one.
pub(crate) fn add_update(
    simd: impl Simd,
    update: &[f32],
    norm: Option<(&[f32], usize, f32)>,
    scale: f32,
    sums: &mut [f32],
) {
    simd.vectorize(
        #[inline(always)]
        || match norm {
            None => sums.iter_mut().zip(update).for_each(|(sum, value)| *sum += value * scale),
            Some((scales, width, epsilon)) => {
                let factor = inverse_rms(simd, update, width, epsilon) * scale;
                sums.iter_mut()
                    .zip(update)
                    .zip(scales)
                    .for_each(|((sum, value), scale)| *sum += value * factor * scale);
            }
        },
    );
}

/// Replaces each of `gates` by its activation with the one of `ups`. With no gate, there are only the former.
pub(crate) fn gate(simd: impl Simd, kind: Gate, gates: &mut [f32], ups: &[f32]) {
    const LIMIT: f32 = 7.0;
    // Each activation is its input times a sigmoid, since (1 + tanh(x)) / 2 is the sigmoid of 2x.
    match kind {
        Gate::Silu => gate_by(simd, gates, ups, |x, up| (x, x, up)),
        Gate::GeluTanh => gate_by(simd, gates, ups, |x, up| (x, gelu_logit(x), up)),
        Gate::ClampedSwiglu => gate_by(simd, gates, ups, |x, up| {
            let x = x.clamp(f32::NEG_INFINITY, LIMIT);
            (x, 1.702 * x, up.clamp(-LIMIT, LIMIT) + 1.0)
        }),
        Gate::Relu2 => gates.iter_mut().for_each(|x| *x *= x.max(0.0)),
    }
}

#[inline(always)]
fn gelu_logit(x: f32) -> f32 {
    1.595_769 * (x + 0.044_715 * x * x * x)
}

/// Adds any `bias` to `values`, and replaces each by its activation.
pub(crate) fn activate(simd: impl Simd, activation: Activation, bias: &[f32], values: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            add(bias, values);
            let values = values.iter_mut();
            match activation {
                Activation::Identity => {}
                Activation::Relu => values.for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
                Activation::Tanh => values.for_each(|x| *x = x.tanh()),
                Activation::Gelu => {
                    for x in values {
                        *x *= normal_cdf(simd, *x);
                    }
                }
                Activation::GeluTanh => {
                    for x in values {
                        *x *= sigmoid(simd, gelu_logit(*x));
                    }
                }
            }
        },
    );
}

/// To one part in ten million, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn normal_cdf(simd: impl Simd, x: f32) -> f32 {
    let (t, mut series) = (1.0 / simd.scalar_mul_add(0.327_591_1 * FRAC_1_SQRT_2, x.abs(), 1.0), 1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = simd.scalar_mul_add(series, t, coefficient);
    }
    let tail = 0.5 * series * t * exp(simd, -0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// `parts` gives the input, the logit and the factor.
fn gate_by(simd: impl Simd, gates: &mut [f32], ups: &[f32], parts: impl Fn(f32, f32) -> (f32, f32, f32)) {
    simd.vectorize(
        #[inline(always)]
        || {
            for (gate, &up) in gates.iter_mut().zip(ups) {
                let (input, logit, factor) = parts(*gate, up);
                *gate = input * (sigmoid(simd, logit) * factor);
            }
        },
    );
}

#[inline(always)]
pub(crate) fn sigmoid(simd: impl Simd, logit: f32) -> f32 {
    let decay = exp(simd, -logit.abs());
    (if logit < 0.0 { decay } else { 1.0 }) / (1.0 + decay)
}

/// Multiplies each of `values` by the sigmoid of its logit.
pub(crate) fn gate_output(simd: impl Simd, logits: &[f32], values: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || values.iter_mut().zip(logits).for_each(|(value, &logit)| *value *= sigmoid(simd, logit)),
    );
}

/// RMSNorm of each of `heads` by itself.
pub(crate) fn normalize_heads(scales: &[f32], epsilon: f32, heads: &mut [f32]) {
    for head in heads.chunks_exact_mut(scales.len()) {
        let mean_square = head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32;
        let factor = (mean_square + epsilon).sqrt().recip();
        head.iter_mut().zip(scales).for_each(|(value, scale)| *value *= factor * scale);
    }
}

/// Fills `rotation` with the cosines for `position`, and then the sines.
pub(crate) fn rotation(Rope { frequencies, gain, .. }: &Rope, position: usize, rotation: &mut [f32]) {
    let (cosines, sines) = rotation.split_at_mut(frequencies.len());
    for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
        let (turned, gain) = ((position as f32 * frequency).sin_cos(), if *frequency == 0.0 { 1.0 } else { *gain });
        (*sine, *cosine) = (gain * turned.0, gain * turned.1);
    }
}

/// Turns each head in `heads`. A value in a head's first half is paired with the one in the same place in its second.
pub(crate) fn rotate(rotation: &[f32], heads: &mut [f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    for head in heads.chunks_exact_mut(rotation.len()) {
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        for ((x, y), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
            (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
        }
    }
}

/// Fills `turned` with `values` turned, where a value is paired with its neighbour.
pub(crate) fn rotate_neighbours(rotation: &[f32], values: &[f32], turned: &mut [f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let pairs = turned.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0);
    for ((turned, [x, y]), (cosine, sine)) in pairs.zip(cosines.iter().zip(sines)) {
        *turned = [x * cosine - y * sine, y * cosine + x * sine];
    }
}

/// Adds `others` to `values`, as far as both go.
#[inline(always)]
pub(crate) fn add(others: &[f32], values: &mut [f32]) {
    values.iter_mut().zip(others).for_each(|(value, other)| *value += other);
}

/// Replaces each of `logits` by `cap * tanh(logit / cap)`.
pub(crate) fn cap(simd: impl Simd, cap: f32, logits: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || logits.iter_mut().for_each(|logit| *logit = cap * (2.0 * sigmoid(simd, 2.0 / cap * *logit) - 1.0)),
    );
}

/// The dot product of two rows of one length.
pub(crate) fn dot(simd: impl Simd, left: &[f32], right: &[f32]) -> f32 {
    simd.vectorize(
        #[inline(always)]
        || {
            let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
            let mut sums = simd.splat(0.0);
            for (left, right) in left.iter().zip(right) {
                sums = simd.mul_add(simd.load(left), simd.load(right), sums);
            }
            let rest: f32 = left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum();
            fold_lanes(simd.store(sums), |sum, lane| sum + lane) + rest
        },
    )
}
