//! Weights of 16 bits as quants, for processors that multiply those faster than floats. They take the same bytes.
//!
//! ```text
//! panel = quad, quad, ...
//! quad  = 2 vectors, whose words each have 2 of an output's quants, in `INPUT_ORDER`
//! ```
//!
//! A quant has at most 15 bits, and a group's sum must fit 32. That leaves a typical one 12 to 13, about as in `f16`.
//! An output has one scale. It is a power of two, so all but the smallest `bf16` weights are kept exactly. Its
//! exponent takes the place of the lowest bits of the first 8 quants.

use bytemuck::cast;
use plimsoll_packed::{Vector, nearest_quant};
use plimsoll_plan::LANES;

use super::integers::Form;
use super::rounding::{QUAD, QuantLimits};
use crate::element::Element;
use crate::matrix::array;
use crate::simd::{INPUT_ORDER, Simd};

const GROUP: usize = 128;
/// The bits of a word that the exponent takes, and the vectors in which it does.
const EXPONENT_BITS: u32 = 0x0001_0001;
pub(super) const EXPONENT_VECTORS: usize = 4;
/// How far up those that are in the words' high halves lie from their place in the exponent.
const HIGH_HALF_SHIFT: u32 = i16::BITS - EXPONENT_VECTORS as u32;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

#[derive(Clone, Copy)]
pub(crate) struct Int16;

impl Int16 {
    /// Whether a matrix with so many `inputs` can take this form.
    pub(crate) fn holds(inputs: usize) -> bool {
        inputs.is_multiple_of(QUAD) && inputs >= Self::SCALE_RUNS * QUAD
    }

    /// Rounds `rows`, and writes them to `panel` as its outputs from `first` on.
    pub(crate) fn set_outputs<T: Element>(simd: impl Simd, panel: &mut [Vector], first: usize, rows: &[T]) {
        let inputs = panel.len() * 2;
        assert!(Self::holds(inputs) && first + rows.len() / inputs <= LANES);
        let outputs = || rows.chunks_exact(inputs).zip(first..LANES);
        let mut exponents = [0; LANES];
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, output) in outputs() {
                    exponents[output] = exponent(simd, row);
                }
                // A group of every output at a time, so that its vectors stay in L1.
                for (vectors, start) in panel.chunks_mut(GROUP / 2).zip((0..).step_by(GROUP)) {
                    for (row, output) in outputs() {
                        let (group, steps) = (widened(&row[start..]), steps(exponents[output]));
                        let words = words(array(0, |input| nearest_quant(group[input] * steps)));
                        vectors.iter_mut().zip(words).for_each(|(vector, word)| vector[output] = word);
                    }
                }
            },
        );
        for (row, output) in outputs() {
            let (group, exponent) = (widened(row), exponents[output]);
            let even = words(array(0, |input| nearest_quant(group[input] * steps(exponent) / 2.0) << 1));
            for (index, vector) in panel[..EXPONENT_VECTORS].iter_mut().enumerate() {
                vector[output] = even[index] | exponent_bits(exponent, index);
            }
        }
    }
}

/// The first group of `weights`, filled up with zeros.
#[inline(always)]
fn widened<T: Element>(weights: &[T]) -> [f32; GROUP] {
    let mut wide = [0.0; GROUP];
    match weights.first_chunk::<GROUP>() {
        Some(whole) => T::to_f32s(whole, &mut wide),
        None => T::to_f32s(weights, &mut wide[..weights.len()]),
    }
    wide
}

#[inline(always)]
fn words(quants: [i16; GROUP]) -> [u32; GROUP / 2] {
    cast::<[i16; GROUP], _>(array(0, |at| quants[at / QUAD * QUAD + INPUT_ORDER[at % QUAD]]))
}

/// The exponent field of the least power of two that is not below `scale`, or of infinity if that is not finite.
#[inline(always)]
pub(super) fn exponent_above(scale: f32) -> u32 {
    scale.abs().to_bits().div_ceil(1 << FRACTION_BITS).min(u8::MAX.into())
}

/// The quants to a unit, at the scale of `exponent`.
#[inline(always)]
pub(super) fn steps(exponent: u32) -> f32 {
    f32::from_bits(exponent << FRACTION_BITS).recip()
}

/// The bits of `exponent` that a word of the vector at `index` has.
#[inline(always)]
pub(super) fn exponent_bits(exponent: u32, index: usize) -> u32 {
    (exponent | (exponent << HIGH_HALF_SHIFT)) >> index & EXPONENT_BITS
}

/// The scales whose exponents are in the first of `vectors`.
#[inline(always)]
pub(super) fn scales_in(vectors: &[Vector]) -> [f32; LANES] {
    let vectors = &vectors[..EXPONENT_VECTORS];
    array(0.0, |lane| {
        let bits = (0..EXPONENT_VECTORS).fold(0, |bits, at| bits | (vectors[at][lane] & EXPONENT_BITS) << at);
        f32::from_bits(((bits | (bits >> HIGH_HALF_SHIFT)) & 0xff) << FRACTION_BITS)
    })
}

/// That of the least scale that suits all `weights`.
#[inline(always)]
fn exponent<T: Element>(simd: impl Simd, weights: &[T]) -> u32 {
    let mut most = 0;
    for group in weights.chunks(GROUP) {
        most = exponent_above(QuantLimits::WIDE.least_scale(simd, &widened(group))).max(most);
    }
    most
}

impl Form for Int16 {
    const GROUP: usize = GROUP;
    const HEADER: usize = 0;
    const RUN_VECTORS: usize = 2;
    const SCALE_RUNS: usize = EXPONENT_VECTORS / 2;
    const INPUTS: QuantLimits = QuantLimits::WIDE;

    #[inline(always)]
    fn quants<S: Simd>(simd: S, quad: &[Vector], _: usize, has_scale: bool) -> S::Quants {
        simd.load_wide_quants(&array([0; LANES], |half| array(0, |lane| quants_of(quad[half][lane], has_scale))))
    }

    #[inline(always)]
    fn scales(panel: &[Vector]) -> impl Fn(&[Vector]) -> [f32; LANES] + Copy {
        let scales = scales_in(panel);
        move |_| scales
    }

    fn weights(panel: &[Vector], output: usize) -> impl Iterator<Item = f32> {
        let scale = Self::scales(panel)(panel)[output];
        panel.as_chunks::<2>().0.iter().enumerate().flat_map(move |(quad, vectors)| {
            let quants: [i16; QUAD] =
                cast([0, 1].map(|half| quants_of(vectors[half][output], quad < Self::SCALE_RUNS)));
            // The order is its own inverse.
            INPUT_ORDER.map(|place| f32::from(quants[place]) * scale)
        })
    }
}

#[inline(always)]
fn quants_of(word: u32, has_scale: bool) -> u32 {
    if has_scale { word & !EXPONENT_BITS } else { word }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::kernels::integers::tests::{check, results, spikes};
    use crate::kernels::matmul::tests::{Case, cases};
    use crate::kernels::with_each_simd;
    use crate::simd::Portable;

    fn panels(outputs: usize, inputs: usize, mut weight: impl FnMut(usize) -> f32) -> Vec<Vector> {
        let mut panels = vec![[0; LANES]; outputs.div_ceil(LANES) * inputs / 2];
        for output in 0..outputs {
            let panel = &mut panels[output / LANES * inputs / 2..][..inputs / 2];
            Int16::set_outputs(Portable, panel, output % LANES, &Vec::from_iter((0..inputs).map(&mut weight)));
        }
        panels
    }

    fn rounded(weights: &[f32]) -> Vec<f32> {
        Int16::weights(&panels(6, weights.len(), |input| weights[input]), 5).collect()
    }

    #[test]
    fn weights_of_any_size_move_little_and_most_in_bf16_not_at_all() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in (-100..120).map(|exponent| 2f32.powi(exponent)) {
            let weights = Vec::from_iter((0..300).map(|_| bf16::from_f32((random.f32() * 2.0 - 1.0) * size).to_f32()));
            let errors =
                Vec::from_iter(weights.iter().zip(rounded(&weights)).map(|(weight, got)| (weight - got).abs()));
            assert!(errors.iter().all(|&error| error <= size / 4096.0), "{size}: {errors:?}");
            assert!(errors.iter().filter(|&&error| error == 0.0).count() > 280, "{size}: {errors:?}");
        }
    }

    #[test]
    fn zeros_give_zeros_and_damage_on_either_side_stays_visible() {
        let row = |value| Vec::from_iter((0..208).map(|input| if input == 150 { value } else { 0.0 }));
        with_each_simd!(|simd| {
            let matmul = |input, weight| {
                let (case, weights) = (Case { input: row(input), depth: 208, stride: 208, outputs: 1 }, row(weight));
                results::<Int16>(simd, &case, &panels(1, 208, |input| weights[input]))[0]
            };
            assert_eq!([matmul(0.0, 0.0), matmul(5.0, 0.0), matmul(0.0, 5.0)], [0.0; 3]);
            for damaged in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(!matmul(damaged, 1.0).is_finite() && !matmul(1.0, damaged).is_finite());
            }
        });
    }

    #[test]
    fn ragged_sizes_agree_with_the_rounded_weights_in_f64() {
        let mut random = fastrand::Rng::with_seed(1);
        for case in cases().filter(|case| Int16::holds(case.depth)) {
            check::<Int16>(&case, &panels(case.outputs, case.depth, |_| random.f32() - 0.5), 1.5e-3);
        }
    }

    #[test]
    fn the_largest_weight_plus_the_largest_input_does_not_overflow() {
        for (case, size) in spikes(GROUP).flat_map(|case| [0.9998, 1.0, -0.9998].map(|size| (case.clone(), size))) {
            let weight = |input| if input == GROUP - 1 { size } else { size / 2.0 * f32::from(input >= GROUP - QUAD) };
            check::<Int16>(&case, &panels(case.outputs, GROUP, weight), 1e-3);
        }
    }

    /// A sum is largest when the inputs are a multiple of the weights, and the weights only just fit their scale.
    #[test]
    fn the_largest_sums_do_not_overflow() {
        for used in [1, 2, 3, 7, 8, 50, GROUP - 1, GROUP] {
            let limit = (QuantLimits::WIDE.longest / (used as f32).sqrt()).min(QuantLimits::WIDE.highest) / 32_768.0;
            for size in (-12..12).flat_map(|step| [1.0, -1.0].map(|sign| sign * limit * (1.0 + step as f32 / 1e4))) {
                let value = |input: usize| if input < used { size } else { 0.0 };
                let input = (0..GROUP).map(|input| value(input).abs()).collect();
                let case = Case { input, depth: GROUP, stride: GROUP, outputs: 1 };
                check::<Int16>(&case, &panels(1, GROUP, value), 1e-3);
            }
        }
    }
}
