//! Weights of 8 bits, in the form that `plimsoll_packed::int8` describes.

use bytemuck::cast;
use plimsoll_packed::Vector;
use plimsoll_packed::int8::{GROUP, GROUP_VECTORS, weight};
use plimsoll_plan::LANES;

use super::integers::Form;
use super::rounding::QuantLimits;
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(crate) struct Int8;

impl Form for Int8 {
    const GROUP: usize = GROUP;
    const HEADER: usize = 1;
    const RUN_VECTORS: usize = 1;
    const INPUTS: QuantLimits = QuantLimits::BESIDE_BYTES;

    #[inline(always)]
    fn quants<S: Simd>(simd: S, quad: &[Vector], _: usize, _: bool) -> S::Quants {
        simd.load_quants(&quad[0])
    }

    #[inline(always)]
    fn scales(_: &[Vector]) -> impl Fn(&[Vector]) -> [f32; LANES] + Copy {
        |group| cast(group[0])
    }

    fn weights(panel: &[Vector], output: usize) -> impl Iterator<Item = f32> {
        (0..panel.len() / GROUP_VECTORS * GROUP).map(move |input| weight(panel, output, input))
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_packed::int8::{set_output, vectors};
    use plimsoll_plan::padded;

    use super::*;
    use crate::kernels::integers::tests::{check, spikes};
    use crate::kernels::matmul::tests::{Case, cases};
    use crate::kernels::rounding::{Rounded, round_inputs};
    use crate::kernels::with_each_simd;

    fn rounded(outputs: usize, inputs: usize, mut weight: impl FnMut() -> f32) -> Vec<Vector> {
        let stride = vectors(inputs);
        let mut panels = vec![[0; LANES]; padded(outputs) / LANES * stride];
        for output in 0..outputs {
            let weights: Vec<f32> = (0..inputs).map(|_| weight()).collect();
            set_output(&mut panels[output / LANES * stride..][..stride], output % LANES, &weights, |weight| weight);
        }
        panels
    }

    #[test]
    fn ragged_sizes_agree_with_the_rounded_weights_in_f64() {
        let mut random = fastrand::Rng::with_seed(1);
        cases().for_each(|case| check::<Int8>(&case, &rounded(case.outputs, case.depth, || random.f32() - 0.5), 4e-4));
    }

    #[test]
    fn the_largest_quants_do_not_overflow() {
        let case = Case { input: vec![-1.0; GROUP], depth: GROUP, stride: GROUP, outputs: LANES };
        check::<Int8>(&case, &rounded(LANES, GROUP, || -1.0), 1e-4);
        spikes(GROUP).for_each(|case| check::<Int8>(&case, &rounded(case.outputs, GROUP, || -1.0), 1e-4));
    }

    #[test]
    fn an_input_that_is_not_finite_leaves_its_scale_so() {
        with_each_simd!(|simd| for damaged in [f32::NAN, f32::NEG_INFINITY] {
            let mut row = [1.0; LANES];
            row[3] = damaged;
            round_inputs::<Int8>(simd, &mut row, 5);
            assert!(!Rounded(&row).scale().is_finite());
        });
    }
}
