//! The parts of a softmax, written so that the compiler vectorises them. Rows are whole vectors, padded with -∞.

use std::f32::consts::LOG2_E;

use plimsoll_plan::LANES;

use crate::matrix::array;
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
pub(super) fn fold_lanes(lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let half: [f32; 8] = array(0.0, |lane| combine(lanes[lane], lanes[lane + 8]));
    let quarter: [f32; 4] = array(0.0, |lane| combine(half[lane], half[lane + 4]));
    combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]))
}

#[inline(always)]
pub(super) fn largest_lane(lanes: [f32; LANES]) -> f32 {
    fold_lanes(lanes, |most, lane| if lane > most { lane } else { most })
}

/// The largest of `values` and `least`, passing over NaN.
#[inline(always)]
pub(super) fn max(simd: impl Simd, values: &[f32], least: f32) -> f32 {
    let mut most = simd.splat(least);
    for vector in values.as_chunks::<LANES>().0 {
        most = simd.max(simd.load(vector), most);
    }
    largest_lane(simd.store(most))
}

/// Replaces each value by `e^((value - max) * scale)`, and returns their sum in each lane.
#[inline(always)]
pub(super) fn exponentiate(simd: impl Simd, values: &mut [f32], max: f32, scale: f32) -> [f32; LANES] {
    for value in values.iter_mut() {
        *value = exp2(simd, *value - max, scale * LOG2_E);
    }
    let mut sum = simd.splat(0.0);
    for vector in values.as_chunks::<LANES>().0 {
        sum = simd.mul_add(simd.load(vector), simd.splat(1.0), sum);
    }
    simd.store(sum)
}

/// The softmax so far of up to `N` queries.
#[derive(Clone, Copy)]
pub(super) struct Running<const N: usize> {
    max: [f32; N],
    /// By lane, which spares each span a reduction.
    sums: [[f32; LANES]; N],
}

impl<const N: usize> Running<N> {
    /// Finite, so that a span that lies outside a query's window makes no NaN.
    pub(super) const EMPTY: Self = Self { max: [f32::MIN; N], sums: [[0.0; LANES]; N] };

    /// Starts a query off with a `score` that has no value.
    pub(super) fn set_sink(&mut self, query: usize, score: f32) {
        (self.max[query], self.sums[query][0]) = (score, 1.0);
    }

    /// What a query's weighted sum is multiplied by in the end.
    pub(super) fn factor(&self, query: usize) -> f32 {
        fold_lanes(self.sums[query], |sum, lane| sum + lane).recip()
    }

    /// Turns the first `width` of each row of `scores` into weights, and rescales that row of `sums` to match.
    /// All rows finish a stage before the next, so that none waits for its own reduction.
    pub(super) fn absorb(
        &mut self,
        simd: impl Simd,
        (scores, stride): (&mut [f32], usize),
        width: usize,
        scale: f32,
        (sums, sums_stride): (&mut [f32], usize),
    ) {
        simd.vectorize(
            #[inline(always)]
            || {
                let mut decays = self.max;
                for (most, row) in self.max.iter_mut().zip(scores.chunks_exact(stride)) {
                    *most = max(simd, &row[..width], *most);
                }
                for (decay, most) in decays.iter_mut().zip(self.max) {
                    *decay = exp(simd, (*decay - most) * scale);
                }
                for (query, (row, sums)) in
                    scores.chunks_exact_mut(stride).zip(sums.chunks_mut(sums_stride)).enumerate()
                {
                    let added = exponentiate(simd, &mut row[..width], self.max[query], scale);
                    let (decay, total) = (simd.splat(decays[query]), &mut self.sums[query]);
                    *total = simd.store(simd.mul_add(simd.load(total), decay, simd.load(&added)));
                    for sums in sums.as_chunks_mut().0 {
                        *sums = simd.store(simd.mul_add(simd.load(sums), decay, simd.splat(-0.0)));
                    }
                }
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
