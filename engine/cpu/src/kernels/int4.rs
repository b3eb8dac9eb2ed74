//! Weights of 4 bits, in the form that `plimsoll_packed` describes, for processors that multiply integers faster than floats.

use plimsoll_packed::{QUANTS, Vector, scale, weight};
use plimsoll_plan::LANES;

use super::integers::Form;
use super::rounding::{QUAD, QuantLimits};
use crate::matrix::array;
use crate::simd::Simd;

/// A nibble in each half of a word, which are two neighbouring inputs.
const PAIR: u32 = 0x000f_000f;

/// In groups of `GROUP` inputs.
#[derive(Clone, Copy)]
pub(crate) struct Nibbles<const GROUP: usize>;

impl<const GROUP: usize> Form for Nibbles<GROUP> {
    const GROUP: usize = GROUP;
    const HEADER: usize = 1;
    const RUN_QUADS: usize = QUANTS / QUAD;
    const RUN_VECTORS: usize = 1;
    const ORDER: [usize; QUAD] = [0, 1, 2, 3];
    const HAS_ZEROS: bool = true;
    const INPUTS: QuantLimits = QuantLimits::BESIDE_BYTES;

    #[inline(always)]
    fn quants<S: Simd>(simd: S, run: &[Vector], quad: usize, _: bool) -> S::Quants {
        simd.load_wide_quants(&array([0; LANES], |half| array(0, |lane| run[0][lane] >> (8 * quad + 4 * half) & PAIR)))
    }

    #[inline(always)]
    fn scales(_: &[Vector]) -> impl Fn(&[Vector]) -> [f32; LANES] + Copy {
        #[inline(always)]
        |group| array(0.0, |lane| scale(group[0][lane]))
    }

    fn weights(panel: &[Vector], output: usize) -> impl Iterator<Item = f32> {
        (0..panel.len() / Self::GROUP_VECTORS * GROUP).map(move |input| weight(panel, GROUP, output, input))
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use plimsoll_packed::{header, vectors};

    use super::*;
    use crate::kernels::integers::tests::{check, spikes};
    use crate::kernels::matmul::tests::Case;

    fn agrees<const GROUP: usize>() {
        let mut random = fastrand::Rng::with_seed(1);
        for (rows, groups, panels) in [(1, 3, 9), (2, 1, 1), (3, 5, 7), (5, 9, 2), (80, 2304 / GROUP, 3)] {
            let (depth, outputs) = (groups * GROUP, panels * LANES);
            // Inputs of one sign make the zero points' share the largest.
            let input = (0..rows * depth).map(|_| random.f32() - if rows == 3 { 0.0 } else { 0.5 }).collect();
            let mut word = |vector: usize| match vector % vectors(GROUP, GROUP) {
                0 => header(random.i32(-2047..2048) as f32 / 65_536.0, random.u32(..16)),
                _ => random.u32(..),
            };
            let packed = Vec::from_iter((0..panels * vectors(depth, GROUP)).map(|vector| from_fn(|_| word(vector))));
            check::<Nibbles<GROUP>>(&Case { input, depth, stride: depth, outputs }, &packed, 4e-4);
        }
    }

    #[test]
    fn the_largest_weight_plus_the_largest_input_does_not_overflow() {
        let panel = [header(0.0625, 0), !0, !0, !0, !0].map(|word| [word; LANES]);
        spikes(32).for_each(|case| check::<Nibbles<32>>(&case, &panel.repeat(case.outputs / LANES), 1e-4));
    }

    #[test]
    fn each_size_of_group_agrees_with_the_weights_in_f64() {
        agrees::<32>();
        agrees::<64>();
        agrees::<128>();
    }
}
