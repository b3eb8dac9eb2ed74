//! The parts of a softmax, written so that the compiler vectorises them. Rows are whole vectors, padded with -∞.

use std::f32::consts::LOG2_E;

use plimsoll_plan::LANES;

use crate::simd::Simd;

/// `2^(x * factor)` for a product up to 0, to three parts in ten million. Below -125.5 it is exactly 0.
#[inline(always)]
#[allow(clippy::approx_constant, reason = "the fit moves the first coefficient off ln 2")]
fn exp2(simd: impl Simd, x: f32, factor: f32) -> f32 {
    // Adding this leaves no bits for a fraction, so it rounds, and the low bits hold the biased exponent.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    let rounded = simd.scalar_mul_add(x, factor, ROUND);
    let negated = ROUND - rounded;
    let rest = simd.scalar_mul_add(x, factor, negated);
    // The polynomial whose largest relative error is least.
    let mut series = 0.001_326_472_7;
    for coefficient in [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0] {
        series = simd.scalar_mul_add(series, rest, coefficient);
    }
    if negated > 125.0 { 0.0 } else { series * f32::from_bits(rounded.to_bits() << 23) }
}

/// `e^x` for `x` up to 0.
#[inline(always)]
pub(super) fn exp(simd: impl Simd, x: f32) -> f32 {
    exp2(simd, x, LOG2_E)
}

/// Combines the lanes half by half, which takes four steps and not fifteen.
#[inline(always)]
pub(super) fn fold_lanes(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

/// The largest of `values`, passing over NaN.
#[inline(always)]
pub(super) fn max(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for vector in values.as_chunks::<LANES>().0 {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = if value > *lane { value } else { *lane };
        }
    }
    fold_lanes(lanes, |most, lane| if lane > most { lane } else { most })
}

/// Replaces each value by `e^((value - max) * scale)`, and returns their sum.
#[inline(always)]
pub(super) fn exponentiate(simd: impl Simd, values: &mut [f32], max: f32, scale: f32) -> f32 {
    for value in values.iter_mut() {
        *value = exp2(simd, *value - max, scale * LOG2_E);
    }
    sum(simd, values)
}

#[inline(always)]
pub(super) fn sum(simd: impl Simd, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for vector in values.as_chunks::<LANES>().0 {
        sum = simd.mul_add(simd.load(vector), simd.splat(1.0), sum);
    }
    fold_lanes(simd.store(sum), |sum, lane| sum + lane)
}

/// A query's softmax so far.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub max: f32,
    pub sum: f32,
}

impl Running {
    /// Finite, so that a span that lies outside a query's window makes no NaN.
    pub(super) const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };

    /// Turns a span's scores into weights, and rescales what has been summed to match.
    pub(super) fn absorb(&mut self, simd: impl Simd, scores: &mut [f32], scale: f32, sums: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let max = self::max(scores).max(self.max);
                let decay = exp(simd, (self.max - max) * scale);
                sums.iter_mut().for_each(|sum| *sum *= decay);
                *self = Self { max, sum: self.sum * decay + exponentiate(simd, scores, max, scale) };
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::with_each_simd;

    #[test]
    fn exp_is_accurate_and_ends_in_exact_values() {
        with_each_simd!(|simd| {
            for x in (0..86_000).map(|step| step as f32 * -0.001) {
                // The second term is about what the rounding of `x` itself would give.
                let most = f64::from(3e-7 - 8e-8 * x);
                assert!((f64::from(exp(simd, x)) / f64::from(x).exp() - 1.0).abs() < most, "{x}");
            }
            assert_eq!([0.0, -88.0, -1e30, f32::NEG_INFINITY].map(|x| exp(simd, x)), [1.0, 0.0, 0.0, 0.0]);
            assert!(exp(simd, f32::NAN).is_nan());
        });
    }
}
