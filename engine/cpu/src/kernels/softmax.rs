//! The parts of a softmax, written so that the compiler vectorises them. Rows are whole vectors, padded with -∞.

use plimsoll_plan::LANES;

use crate::simd::Simd;

/// `e^x` for `x` up to 0, to two parts in ten million. Below -87 it is exactly 0.
#[inline(always)]
pub(super) fn exp(simd: impl Simd, x: f32) -> f32 {
    // Adding this leaves no bits for a fraction, so it rounds, and the low bits hold the integer.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let rounded = simd.scalar_mul_add(x, std::f32::consts::LOG2_E, ROUND);
    let exponent = rounded - ROUND;
    let rest = simd.scalar_mul_add(exponent, -LN_2_LOW, simd.scalar_mul_add(exponent, -LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.scalar_mul_add(series, rest, coefficient);
    }
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power_of_two }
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
        *value = exp(simd, (*value - max) * scale);
    }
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
            for x in (0..87_000).map(|step| step as f32 * -0.001) {
                assert!((f64::from(exp(simd, x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "{x}");
            }
            assert_eq!([0.0, -88.0, -1e30, f32::NEG_INFINITY].map(|x| exp(simd, x)), [1.0, 0.0, 0.0, 0.0]);
            assert!(exp(simd, f32::NAN).is_nan());
        });
    }
}
