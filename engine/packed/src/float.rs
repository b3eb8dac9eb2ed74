//! Weights in floats of 8 bits (E4M3) and of 4 (E2M1). They keep every bit that a checkpoint has, and take little more.
//!
//! ```text
//! panel  = quants, scales, channel
//! quants = in 8 bits, 4 inputs from the lowest byte up; in 4 bits, 8 inputs in the order of NIBBLE
//! scales = for Fp8Block, an f32 for each 128 inputs, which all the panel's outputs share, 16 to a vector
//!          for Mxfp4 and Nvfp4, a byte for each group of an output, 4 to a word
//! channel = for Fp8 and Nvfp4, one vector with an f32 for each output
//! ```

use crate::scheme::reorder;
use crate::{NIBBLE, PANEL, Vector};

/// The side of a block of [`Float::Fp8Block`].
pub const BLOCK: usize = 128;
/// A matrix has a multiple of this many inputs.
pub const INPUT_UNIT: usize = 32;

/// A float, and how it is scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Float {
    /// E4M3, with a scale for each output or for the tensor.
    Fp8,
    /// E4M3, with a scale for each square block.
    Fp8Block,
    /// E2M1, with a power of two for each 32 inputs.
    Mxfp4,
    /// E2M1, with an E4M3 for each 16 inputs, and a scale for the tensor.
    Nvfp4,
}

/// A float that has a sign and then so many bits, from the low bits of `code`. It has no infinity and no NaN.
#[inline(always)]
fn small<const EXPONENT: u32, const FRACTION: u32>(code: u32) -> f32 {
    let (bits, bias) = (EXPONENT + FRACTION, (1 << (EXPONENT - 1)) - 1);
    let normal = f32::from_bits(((code & ((1 << bits) - 1)) << (23 - FRACTION)) + ((127 - bias) << 23));
    // A subnormal has no leading 1. This is the lesser only for those, and needs no branch and no subnormal `f32`.
    let subnormal = 2.0 * normal - f32::from_bits((128 - bias) << 23);
    f32::from_bits((if subnormal < normal { subnormal } else { normal }).to_bits() | code >> bits << 31)
}

/// The low byte of `code`.
#[inline(always)]
pub fn e4m3(code: u32) -> f32 {
    small::<4, 3>(code)
}

/// The low nibble of `code`.
#[inline(always)]
pub fn e2m1(code: u32) -> f32 {
    small::<2, 1>(code)
}

/// The low byte of `code`, which is all exponent.
#[inline(always)]
pub fn e8m0(code: u32) -> f32 {
    f32::from_bits((code & 0xff) << 23)
}

impl Float {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Fp8, Self::Fp8Block, Self::Mxfp4, Self::Nvfp4];

    /// Of a quant.
    #[inline(always)]
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Fp8 | Self::Fp8Block) { 8 } else { 4 }
    }

    /// The inputs that share one of the scales, if it has any beside the channel's.
    #[inline(always)]
    pub const fn group(self) -> Option<usize> {
        match self {
            Self::Fp8 => None,
            Self::Fp8Block => Some(BLOCK),
            Self::Mxfp4 => Some(32),
            Self::Nvfp4 => Some(16),
        }
    }

    /// Whether a panel ends in a scale for each output.
    #[inline(always)]
    pub const fn has_channel(self) -> bool {
        matches!(self, Self::Fp8 | Self::Nvfp4)
    }

    /// The vectors of quants in a panel of `inputs`.
    #[inline(always)]
    pub const fn quant_vectors(self, inputs: usize) -> usize {
        inputs * self.bits() / 32
    }

    /// All of its vectors.
    pub fn vectors(self, inputs: usize) -> usize {
        let groups = self.group().map_or(0, |group| inputs.div_ceil(group));
        let scales = groups.div_ceil(if self == Self::Fp8Block { PANEL } else { 4 });
        self.quant_vectors(inputs) + scales + usize::from(self.has_channel())
    }

    /// Input `index` of a word of quants.
    #[inline(always)]
    pub fn quant(self, word: u32, index: usize) -> f32 {
        if self.bits() == 8 { e4m3(word >> (8 * index)) } else { e2m1(word >> (4 * NIBBLE[index])) }
    }

    /// What multiplies the quants of `input`, for each output of a panel that has `inputs`.
    #[inline(always)]
    pub fn scales(self, panel: &[Vector], inputs: usize, input: usize) -> [f32; PANEL] {
        let (scales, group) = (&panel[self.quant_vectors(inputs)..], self.group().map_or(0, |group| input / group));
        let (channel, byte) = (|| panel[panel.len() - 1].map(f32::from_bits), |word: u32| word >> (group % 4 * 8));
        match self {
            Self::Fp8 => channel(),
            Self::Fp8Block => [f32::from_bits(scales[group / PANEL][group % PANEL]); PANEL],
            Self::Mxfp4 => scales[group / 4].map(|word| e8m0(byte(word))),
            Self::Nvfp4 => {
                let mut own = channel();
                own.iter_mut().zip(scales[group / 4]).for_each(|(scale, word)| *scale *= e4m3(byte(word)));
                own
            }
        }
    }

    pub(crate) fn weight(self, panel: &[Vector], inputs: usize, output: usize, input: usize) -> f32 {
        let (panel, in_word) = (&panel[..self.vectors(inputs)], 32 / self.bits());
        self.quant(panel[input / in_word][output], input % in_word) * self.scales(panel, inputs, input)[output]
    }
}

/// One output of a matrix, as checkpoints have it.
#[derive(Clone, Copy)]
pub struct StoredRow<'a> {
    /// Its format.
    pub float: Float,
    /// In 4 bits, the low nibble comes first.
    pub quants: &'a [u8],
    /// For each group, a byte, or for a block an `f32` in little-endian bytes.
    pub scales: &'a [u8],
    /// If the format has one.
    pub channel: f32,
}

impl StoredRow<'_> {
    /// Writes it as `output` of a `panel` of zeros, which has room for `inputs`.
    pub fn pack(&self, panel: &mut [Vector], inputs: usize, output: usize) {
        let (quants, scales) = panel[..self.float.vectors(inputs)].split_at_mut(self.float.quant_vectors(inputs));
        for (vector, word) in quants.iter_mut().zip(self.quants.as_chunks().0) {
            let word = u32::from_le_bytes(*word);
            vector[output] = if self.float.bits() == 8 { word } else { reorder(word) };
        }
        for (index, bytes) in self.scales.chunks(4).enumerate() {
            let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
            match self.float {
                Float::Fp8Block => scales[index / PANEL][index % PANEL] = word,
                _ => scales[index][output] = word,
            }
        }
        if self.float.has_channel() {
            scales[scales.len() - 1][output] = self.channel.to_bits();
        }
    }

    /// Its weights.
    pub fn weights(&self) -> impl Iterator<Item = f32> + use<> {
        let (float, inputs) = (self.float, self.quants.len() * 8 / self.float.bits());
        let mut panel = vec![[0; PANEL]; float.vectors(inputs)];
        self.pack(&mut panel, inputs, 0);
        (0..inputs).map(move |input| float.weight(&panel, inputs, 0, input))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_small_floats_have_the_values_of_their_definitions() {
        let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        assert!(
            (0..16).all(|code| e2m1(0xf0 | code) == magnitudes[code as usize % 8] * [1.0, -1.0][code as usize / 8])
        );
        assert_eq!(
            [0, 1, 7, 8, 0x38, 0x7e, 0xfe, 0x181].map(|code| e4m3(code) * 512.0),
            [0.0, 1.0, 7.0, 8.0, 512.0, 229_376.0, -229_376.0, -1.0]
        );
        assert_eq!([126, 127, 0x180].map(e8m0), [0.5, 1.0, 2.0]);
    }

    #[test]
    fn a_row_keeps_each_weight_in_a_panel_that_is_wider() {
        let mut random = fastrand::Rng::with_seed(1);
        for (float, inputs) in Float::ALL.into_iter().flat_map(|float| [(float, 32), (float, 2208)]) {
            let quants: Vec<u8> = (0..inputs * float.bits() / 8).map(|_| random.u8(..)).collect();
            let codes: Vec<u8> =
                (0..float.group().map_or(0, |it| inputs.div_ceil(it))).map(|_| random.u8(100..127)).collect();
            let in_words: Vec<u8> = codes.iter().flat_map(|&code| f32::from(code).to_le_bytes()).collect();
            let scales = if float == Float::Fp8Block { &in_words } else { &codes };
            let mut panel = vec![[0; PANEL]; float.vectors(inputs + 96)];
            StoredRow { float, quants: &quants, scales, channel: 0.25 }.pack(&mut panel, inputs + 96, 5);
            for input in 0..inputs {
                let (byte, nibble) =
                    (|| e4m3(quants[input].into()), e2m1(u32::from(quants[input / 2]) >> (input % 2 * 4)));
                let expected = match float {
                    Float::Fp8 => byte() * 0.25,
                    Float::Fp8Block => byte() * f32::from(codes[input / 128]),
                    Float::Mxfp4 => nibble * 2f32.powi(i32::from(codes[input / 32]) - 127),
                    Float::Nvfp4 => nibble * e4m3(codes[input / 16].into()) * 0.25,
                };
                assert_eq!(float.weight(&panel, inputs + 96, 5, input), expected, "{float:?} at {input}");
            }
            assert_eq!(float.weight(&panel, inputs + 96, 5, inputs + 95), 0.0);
        }
    }
}
