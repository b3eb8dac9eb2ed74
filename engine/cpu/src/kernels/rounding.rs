//! Rounds values to *quants* of 16 bits, of which each group shares a scale.

use bytemuck::{cast_slice, cast_slice_mut};
use plimsoll_packed::{largest_magnitude, nearest_quant};
use plimsoll_plan::{LANES, padded};

use super::integers::Form;
use super::softmax::fold_lanes;
use crate::matrix::array;
use crate::simd::{INPUT_ORDER, Simd};

/// The inputs that are multiplied at a time.
pub(super) const QUAD: usize = INPUT_ORDER.len();
/// The highest quant is even, so that rounding to an even quant cannot pass it.
pub(super) const HIGHEST: f32 = 32_766.0;

/// The scale at which some whole vectors of `values` just fit quants, and their Euclidean length is at most `longest`.
/// A value that is not finite leaves the scale so, and the damage shows in the logits as it would unrounded.
#[inline(always)]
pub(super) fn least_scale(simd: impl Simd, values: &[f32], longest: f32) -> f32 {
    let largest = largest_magnitude(values).clamp(2.0 * HIGHEST * f32::MIN_POSITIVE, f32::INFINITY);
    // As shares of the largest, the squares can neither overflow nor all vanish.
    let (zero, unit) = (simd.splat(0.0), simd.splat(largest.recip()));
    let mut squares = zero;
    for vector in values.as_chunks().0 {
        let shares = simd.mul_add(simd.load(vector), unit, zero);
        squares = simd.mul_add(shares, shares, squares);
    }
    let length = fold_lanes(simd.store(squares), |sum, lane| sum + lane).sqrt();
    largest * (length / longest).max(HIGHEST.recip())
}

/// Where a group of inputs has the negated sum of its quants, for a form with zero points: just after them.
pub(super) const fn sum_place<F: Form>() -> usize {
    1 + F::GROUP / 2
}

/// Turns some whole vectors into their `scale`, and then their quants, with each quad in this `order`.
#[inline(always)]
pub(super) fn round_group(group: &mut [f32], scale: f32, order: [usize; QUAD]) {
    let steps = scale.recip();
    // A vector's quants end before the next vector starts.
    for index in 0..group.len() / LANES {
        let values = group.as_chunks::<LANES>().0[index];
        let quants: [i16; LANES] =
            array(0, |lane| nearest_quant(values[lane / QUAD * QUAD + order[lane % QUAD]] * steps));
        cast_slice_mut(&mut group[1 + index * LANES / 2..][..LANES / 2]).copy_from_slice(&quants);
    }
    group[0] = scale;
}

/// Rounds the first `width` values of `row` where they lie. Each group becomes its scale, and then its quants in
/// the form's order. The row goes on to whole vectors, and so do the quants, with zeros.
pub(crate) fn round_inputs<F: Form>(simd: impl Simd, row: &mut [f32], width: usize) {
    let row = &mut row[..padded(width)];
    row[width..].fill(0.0);
    simd.vectorize(
        #[inline(always)]
        || {
            for group in row.chunks_mut(F::GROUP) {
                round_group(group, least_scale(simd, group, F::LONGEST_INPUTS), F::ORDER);
                if F::HAS_ZEROS {
                    let quants: &[i16] = cast_slice(&group[1..sum_place::<F>()]);
                    group[sum_place::<F>()] = -quants.iter().map(|&quant| i32::from(quant)).sum::<i32>() as f32;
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
                let (group, at) = (&row[input / Int16::GROUP * Int16::GROUP..], input % Int16::GROUP);
                let quant = bytemuck::cast_slice::<_, i16>(&group[1..])[at / QUAD * QUAD + INPUT_ORDER[at % QUAD]];
                let got = f32::from(quant) * group[0];
                let most = (0.51 * group[0]).min(9e-5 * sizes[input / Int16::GROUP]);
                assert!((got - value).abs() <= most, "{input}: {got}, not {value}");
            }
        });
    }
}
