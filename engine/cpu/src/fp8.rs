//! The 8-bit format of a KV cache.

use bytemuck::{Pod, Zeroable};
use half::f16;

/// E4M3, with no infinity and no NaN: what is beyond 448 becomes 448.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Fp8(pub u8);

// SAFETY: it is a `u8`.
unsafe impl Zeroable for Fp8 {}
// SAFETY: likewise.
unsafe impl Pod for Fp8 {}

impl Fp8 {
    pub(crate) const LARGEST: f32 = 448.0;
    /// Where its sign, exponent and fraction go in an `f16`.
    pub(crate) const F16_BITS: u16 = 0xbf80;
    /// With its bits moved there, a value is this many times too small, subnormal or not.
    pub(crate) const F16_GAIN: f32 = 256.0;

    /// The nearest value, or of two the even one.
    pub(crate) fn from_f32(value: f32) -> Self {
        // Sums with this are multiples of the smallest subnormal, so the addition does the rounding.
        const SUBNORMAL_STEPS: f32 = 16_384.0;
        let magnitude = value.abs().min(Self::LARGEST);
        let code = match magnitude.to_bits() {
            _ if magnitude < 1.0 / 64.0 => (magnitude + SUBNORMAL_STEPS).to_bits(),
            bits => ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3),
        };
        Self(code as u8 | (value.to_bits() >> 24) as u8 & 0x80)
    }

    pub(crate) fn to_f32(self) -> f32 {
        f16::from_bits((i16::from(self.0 as i8) << 7) as u16 & Self::F16_BITS).to_f32() * Self::F16_GAIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::with_each_simd;
    use crate::simd::Simd;

    #[test]
    fn a_vector_widens_as_its_values_do() {
        for codes in (0..=255).map(Fp8).collect::<Vec<_>>().as_chunks().0 {
            with_each_simd!(|simd| assert_eq!(simd.store(simd.load_fp8(codes)), codes.map(Fp8::to_f32)));
        }
    }

    #[test]
    fn every_code_has_its_value_and_all_between_round_to_the_nearest_or_the_even() {
        let value = |code: u8| match (i32::from(code >> 3), f32::from(code & 7)) {
            (0, fraction) => fraction / 512.0,
            (exponent, fraction) => (1.0 + fraction / 8.0) * 2f32.powi(exponent - 7),
        };
        for code in 0..126 {
            assert_eq!([Fp8(code).to_f32(), -Fp8(code | 0x80).to_f32()], [value(code); 2]);
            let middle = (value(code) + value(code + 1)) / 2.0;
            let rounded = [value(code), middle.next_down(), middle, middle.next_up(), -value(code)].map(Fp8::from_f32);
            assert_eq!(rounded, [code, code, code + code % 2, code + 1, code | 0x80].map(Fp8));
        }
        assert_eq!([448.0, 1e9, f32::NEG_INFINITY].map(|value| Fp8::from_f32(value).to_f32()), [448.0, 448.0, -448.0]);
    }
}
