//! The kernels that work on one row at a time.

use plimsoll_plan::LANES;

use super::softmax::exp;
use crate::simd::Simd;

/// RMSNorm over `width` values. The rows go on to whole vectors, with zeros.
pub(crate) fn rms_norm(simd: impl Simd, input: &[f32], scales: &[f32], width: usize, epsilon: f32, output: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut squares = simd.splat(0.0);
            for vector in input.as_chunks::<LANES>().0 {
                squares = simd.mul_add(simd.load(vector), simd.load(vector), squares);
            }
            let factor = (simd.store(squares).iter().sum::<f32>() / width as f32 + epsilon).sqrt().recip();
            for ((output, value), scale) in output.iter_mut().zip(input).zip(scales) {
                *output = value * factor * scale;
            }
        },
    );
}

/// Replaces the first half of `row`, the gate, by `silu(gate) * up`.
pub(crate) fn swiglu(simd: impl Simd, row: &mut [f32]) {
    let (gates, ups) = row.split_at_mut(row.len() / 2);
    simd.vectorize(
        #[inline(always)]
        || {
            for (gate, up) in gates.iter_mut().zip(&*ups) {
                let decay = exp(simd, -gate.abs());
                let sigmoid = (if *gate < 0.0 { decay } else { 1.0 }) / (1.0 + decay);
                *gate *= sigmoid * up;
            }
        },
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

/// Fills `rotation` with the cosines for `position`, and then the sines, times `gain`.
pub(crate) fn rotation(frequencies: &[f32], gain: f32, position: usize, rotation: &mut [f32]) {
    let (cosines, sines) = rotation.split_at_mut(frequencies.len());
    for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
        let turned = (position as f32 * frequency).sin_cos();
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
