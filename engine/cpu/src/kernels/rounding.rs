//! Rounds values to *quants* of 16 bits, of which each group shares a scale.

use bytemuck::{cast, cast_slice};
use plimsoll_packed::{largest_magnitude, nearest_quant};
use plimsoll_plan::{LANES, padded};

use super::integers::Form;
use super::softmax::fold_lanes;
use crate::matrix::array;
use crate::simd::{INPUT_ORDER, Simd};

/// The inputs that are multiplied at a time.
pub(super) const QUAD: usize = INPUT_ORDER.len();

/// What keeps a group's sum of products within 32 bits, and any weight plus any input within 16.
/// Every instruction set has the same, so that their results are.
#[derive(Clone, Copy)]
pub(crate) struct QuantLimits {
    /// Of a quant's magnitude. It is even, so that rounding to an even quant cannot pass it.
    pub highest: f32,
    /// Of the group's Euclidean length.
    pub longest: f32,
}

impl QuantLimits {
    /// For both sides, when both have 16 bits. No sum of products exceeds the product of two lengths, and this length
    /// is the root of `i32::MAX` less room for rounding.
    pub(super) const WIDE: Self = Self { highest: 16_382.0, longest: 46_300.0 };
    /// For the inputs of weights of at most 8 bits. 128 such products cannot overflow.
    pub(super) const BESIDE_BYTES: Self = Self { highest: 32_638.0, longest: f32::INFINITY };

    /// The scale at which some whole vectors of `values` just fit.
    /// A value that is not finite leaves the scale so, and the damage shows in the logits as it would unrounded.
    #[inline(always)]
    pub(super) fn least_scale(self, simd: impl Simd, values: &[f32]) -> f32 {
        let largest = largest_magnitude(values).clamp(2.0 * self.highest * f32::MIN_POSITIVE, f32::INFINITY);
        if self.longest == f32::INFINITY {
            return largest * self.highest.recip();
        }
        // As shares of the largest, the squares can neither overflow nor all vanish.
        let (zero, unit) = (simd.splat(0.0), simd.splat(largest.recip()));
        let mut squares = zero;
        for vector in values.as_chunks().0 {
            let shares = simd.mul_add(simd.load(vector), unit, zero);
            squares = simd.mul_add(shares, shares, squares);
        }
        let length = fold_lanes(simd.store(squares), |sum, lane| sum + lane).sqrt();
        largest * (length * self.longest.recip()).max(self.highest.recip())
    }
}

/// A group of inputs, rounded where it lay. Its first half has the quants, and three words follow them.
#[derive(Clone, Copy)]
pub(super) struct Rounded<'a>(pub &'a [f32]);

impl<'a> Rounded<'a> {
    const SCALE: usize = 0;
    const INPUT_TERM: usize = 1;
    const SUM: usize = 2;

    #[inline(always)]
    pub(super) fn quads(self, count: usize) -> &'a [[i32; 2]] {
        cast_slice(&self.0[..2 * count])
    }

    #[inline(always)]
    pub(super) fn scale(self) -> f32 {
        self.0[self.0.len() / 2 + Self::SCALE]
    }

    /// For a processor that uses Winograd's inner product.
    #[inline(always)]
    pub(super) fn input_term(self) -> i32 {
        cast(self.0[self.0.len() / 2 + Self::INPUT_TERM])
    }

    /// Of the quants, for a form with zero points.
    #[inline(always)]
    pub(super) fn negated_sum(self) -> f32 {
        self.0[self.0.len() / 2 + Self::SUM]
    }
}

/// Turns some whole vectors into a [`Rounded`] group, with each quad in this `order`.
#[inline(always)]
pub(super) fn round_group<S: Simd>(simd: S, group: &mut [f32], scale: f32, order: [usize; QUAD]) {
    let (steps, halves, mut terms) = (scale.recip(), group.as_chunks_mut::<{ LANES / 2 }>().0, [0; 4]);
    for index in 0..halves.len() / 2 {
        let values: [f32; LANES] = cast([halves[2 * index], halves[2 * index + 1]]);
        let quants: [i16; LANES] =
            array(0, |lane| nearest_quant(values[lane / QUAD * QUAD + order[lane % QUAD]] * steps));
        halves[index] = cast(quants);
        if S::WINOGRAD {
            terms = simd.add_input_terms(&quants, terms);
        }
    }
    group[group.len() / 2 + Rounded::SCALE] = scale;
    group[group.len() / 2 + Rounded::INPUT_TERM] = cast(terms.iter().sum::<i64>() as i32);
}

/// Rounds each group of the first `width` values of `row`. The row goes on to whole vectors, with zeros.
pub(crate) fn round_inputs<F: Form>(simd: impl Simd, row: &mut [f32], width: usize) {
    /// Each scale is a long chain of instructions, and several of them overlap.
    const AT_ONCE: usize = 16;
    let row = &mut row[..padded(width)];
    row[width..].fill(0.0);
    simd.vectorize(
        #[inline(always)]
        || {
            for groups in row.chunks_mut(AT_ONCE * F::GROUP) {
                let mut scales = [0.0; AT_ONCE];
                for (scale, group) in scales.iter_mut().zip(groups.chunks(F::GROUP)) {
                    *scale = F::INPUTS.least_scale(simd, group);
                }
                for (scale, group) in scales.into_iter().zip(groups.chunks_mut(F::GROUP)) {
                    round_group(simd, group, scale, F::ORDER);
                    if F::HAS_ZEROS {
                        let quants: &[i16] = cast_slice(&group[..group.len() / 2]);
                        let sum: i32 = quants.iter().map(|&quant| i32::from(quant)).sum();
                        group[group.len() / 2 + Rounded::SUM] = -sum as f32;
                    }
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::int16::Int16;
    use crate::kernels::with_each_simd;

    #[test]
    fn an_input_of_any_size_moves_by_at_most_half_a_quant_of_its_own_group() {
        let sizes = [1e-30, 3e38, 0.0, 1.0];
        let values = Vec::from_iter((0..416).map(|input| (input as f32).sin() * sizes[input / Int16::GROUP]));
        with_each_simd!(|simd| {
            let mut row = values.clone();
            round_inputs::<Int16>(simd, &mut row, values.len());
            for (input, value) in values.iter().enumerate() {
                let (group, at) = (row.chunks(Int16::GROUP).nth(input / Int16::GROUP).unwrap(), input % Int16::GROUP);
                let quant = cast_slice::<_, i16>(group)[at / QUAD * QUAD + INPUT_ORDER[at % QUAD]];
                let got = f32::from(quant) * Rounded(group).scale();
                let most = (0.51 * Rounded(group).scale()).min(9e-5 * sizes[input / Int16::GROUP]);
                assert!((got - value).abs() <= most, "{input}: {got}, not {value}");
            }
        });
    }
}
