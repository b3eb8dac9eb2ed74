//! Weights that are rounded to 8 bits as they load. A weight is `quant * scale`, in panels like those of 4 bits:
//!
//! ```text
//! group  = header, quants, quants, ...    64 inputs, so 16 vectors of quants
//! header = the scale as an f32
//! quants = 4 inputs, each an i8, from the lowest byte up
//! ```
//!
//! The last group of a row is filled up with zeros.

use crate::{PANEL, Vector, largest_magnitude, nearest_quant};

/// The inputs that share a scale. With it, a weight takes 8.5 bits.
pub const GROUP: usize = 64;
/// The quants in a word.
pub const QUANTS: usize = 4;
/// The vectors of one group.
pub const GROUP_VECTORS: usize = 1 + GROUP / QUANTS;

/// The vectors that `inputs` take in a panel.
#[inline]
pub const fn vectors(inputs: usize) -> usize {
    inputs.div_ceil(GROUP) * GROUP_VECTORS
}

/// The scale that makes the largest of `values` the highest quant, and the nearest quant to each.
/// A value that is not finite leaves the scale so, and the damage shows in the logits as it would unrounded.
#[inline(always)]
fn round(values: &[f32; GROUP]) -> (f32, [i16; GROUP]) {
    let scale = (largest_magnitude(values) / f32::from(i8::MAX)).clamp(f32::MIN_POSITIVE, f32::INFINITY);
    let (mut quants, steps) = ([0; GROUP], scale.recip());
    quants.iter_mut().zip(values).for_each(|(quant, value)| *quant = nearest_quant(value * steps));
    (scale, quants)
}

/// Rounds the weights of one output, and writes them to its place in `panel`.
pub fn set_output<T: Copy>(panel: &mut [Vector], output: usize, weights: &[T], widen: impl Fn(T) -> f32) {
    assert!(output < PANEL && panel.len() == vectors(weights.len()));
    for (group, weights) in panel.as_chunks_mut::<GROUP_VECTORS>().0.iter_mut().zip(weights.chunks(GROUP)) {
        let mut wide = [0.0; GROUP];
        wide.iter_mut().zip(weights).for_each(|(wide, &weight)| *wide = widen(weight));
        let (scale, quants) = round(&wide);
        group[0][output] = scale.to_bits();
        for (vector, quants) in group[1..].iter_mut().zip(quants.map(|quant| quant as u8).as_chunks().0) {
            vector[output] = u32::from_le_bytes(*quants);
        }
    }
}

/// One weight of a panel, the slow way.
#[inline]
pub fn weight(panel: &[Vector], output: usize, input: usize) -> f32 {
    let group = &panel[input / GROUP * GROUP_VECTORS..];
    let quant = group[1 + input % GROUP / QUANTS][output].to_le_bytes()[input % QUANTS];
    f32::from(quant as i8) * f32::from_bits(group[0][output])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(weights: &[f32]) -> Vec<f32> {
        let mut panel = vec![[u32::MAX; PANEL]; vectors(weights.len())];
        set_output(&mut panel, 5, weights, |weight| weight);
        (0..weights.len().next_multiple_of(GROUP)).map(|input| weight(&panel, 5, input)).collect()
    }

    #[test]
    fn a_weight_moves_by_at_most_half_a_quant_of_its_own_group() {
        let sizes = [1e-3, 40.0, 1.0];
        let weights: Vec<f32> = (0..150).map(|input| (input as f32).sin() * sizes[input / GROUP]).collect();
        let got = rounded(&weights);
        for (input, (weight, got)) in weights.iter().zip(&got).enumerate() {
            assert!((weight - got).abs() <= sizes[input / GROUP] / 253.9, "{input}: {got}, not {weight}");
        }
        assert_eq!(got[150..], [0.0; 42]);
    }

    #[test]
    fn zeros_stay_zeros_and_damage_stays_visible() {
        assert_eq!(rounded(&[0.0; GROUP]), [0.0; GROUP]);
        for damaged in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!rounded(&[1.0, damaged])[1].is_finite());
        }
    }
}
