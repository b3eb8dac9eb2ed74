//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use bytemuck::cast;
use half::{bf16, f16};
use plimsoll_plan::LANES;

use super::{INPUT_ORDER, Simd};
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }
}

/// The four registers of a vector, each made from its number.
#[inline(always)]
fn quarters(quarter: impl Fn(usize) -> float32x4_t) -> [float32x4_t; 4] {
    [quarter(0), quarter(1), quarter(2), quarter(3)]
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each needs only the feature, which `self` proves")]
impl Simd for Neon {
    type Vector = [float32x4_t; 4];
    /// For each input in turn, the first eight outputs and the last.
    type Quants = [[int16x8_t; 2]; 4];
    type Totals = [int32x4_t; 4];
    /// Six would fit the 32 registers, but a tile of three rows and two panels then spills.
    const SUMS: usize = 4;
    const PREFERS_INTEGERS: bool = false;

    fn name(self) -> &'static str {
        "NEON"
    }

    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        let halves: [uint16x4_t; 4] = cast(*values);
        quarters(|quarter| unsafe { vcvt_f32_f16(vreinterpret_f16_u16(halves[quarter])) })
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        let [first, second]: [uint32x4_t; 2] = cast(*values);
        unsafe {
            let high = vdupq_n_u32(!0xffff);
            cast([vshlq_n_u32::<16>(first), vshlq_n_u32::<16>(second), vandq_u32(first, high), vandq_u32(second, high)])
        }
    }

    #[inline(always)]
    fn load_fp8(self, values: &[Fp8; LANES]) -> Self::Vector {
        let [first, second]: [int8x8_t; 2] = cast(*values);
        let moved = |codes| unsafe { vandq_s16(vshll_n_s8::<7>(codes), vdupq_n_s16(Fp8::F16_BITS as i16)) };
        let small = self.load_f16(&cast([moved(first), moved(second)]));
        quarters(|quarter| unsafe { vmulq_n_f32(small[quarter], Fp8::F16_GAIN) })
    }

    #[inline(always)]
    fn load_nibbles(self, words: &[u32; LANES], nibble: u32) -> Self::Vector {
        let words: [uint32x4_t; 4] = cast(*words);
        quarters(|quarter| unsafe {
            let shifted = vshlq_u32(words[quarter], vdupq_n_s32(-4 * nibble as i32));
            vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32(15)))
        })
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        quarters(|quarter| unsafe { vfmaq_f32(c[quarter], a[quarter], b[quarter]) })
    }

    #[inline(always)]
    fn load_quants(self, words: &[u32; LANES]) -> Self::Quants {
        // SAFETY: it reads the 64 bytes of `words`.
        let int8x16x4_t(first, second, third, fourth) = unsafe { vld4q_s8(words.as_ptr().cast()) };
        let widen = |quants| unsafe { [vmovl_s8(vget_low_s8(quants)), vmovl_high_s8(quants)] };
        [widen(first), widen(second), widen(third), widen(fourth)]
    }

    #[inline(always)]
    fn load_wide_quants(self, words: &[[u32; LANES]; 2]) -> Self::Quants {
        let [even, odd]: [[int16x8_t; 4]; 2] = cast(*words);
        let firsts = |pairs: [_; 4]| unsafe { [vuzp1q_s16(pairs[0], pairs[1]), vuzp1q_s16(pairs[2], pairs[3])] };
        let seconds = |pairs: [_; 4]| unsafe { [vuzp2q_s16(pairs[0], pairs[1]), vuzp2q_s16(pairs[2], pairs[3])] };
        [firsts(even), firsts(odd), seconds(even), seconds(odd)]
    }

    #[inline(always)]
    fn add_quants(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals {
        let mut totals = totals;
        for (value, input) in cast::<_, [i16; 4]>(*inputs).into_iter().zip(INPUT_ORDER) {
            for (totals, quants) in totals.as_chunks_mut().0.iter_mut().zip(quants[input]) {
                *totals = unsafe {
                    [vmlal_n_s16(totals[0], vget_low_s16(quants), value), vmlal_high_n_s16(totals[1], quants, value)]
                };
            }
        }
        totals
    }

    #[inline(always)]
    fn load_totals(self, totals: Self::Totals) -> Self::Vector {
        quarters(|quarter| unsafe { vcvtq_f32_s32(totals[quarter]) })
    }
}
