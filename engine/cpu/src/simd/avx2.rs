//! AVX2 with FMA and F16C: x86-64 processors since 2013.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};
use plimsoll_plan::LANES;

use super::Simd;
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let has_all =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        has_all.then_some(Self(()))
    }
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each needs only the features, which `self` proves")]
impl Simd for Avx2 {
    type Vector = [__m256; 2];
    /// Both halves for the even inputs, and then for the odd.
    type Quants = [[__m256i; 2]; 2];
    type Totals = [__m256i; 2];
    const SUMS: usize = 4;
    /// A multiplication and an addition do 16 products, and the addition has more ports to choose from.
    const PREFERS_INTEGERS: bool = true;

    fn name(self) -> &'static str {
        "AVX2+FMA"
    }

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [unsafe { _mm256_set1_ps(value) }; 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        let [low, high]: [__m128i; 2] = cast(*values);
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        let words: __m256i = cast(*values);
        cast(unsafe { [_mm256_slli_epi32::<16>(words), _mm256_and_si256(words, _mm256_set1_epi32(!0xffff))] })
    }

    /// Read one value early, the low halves of the words are high ones. That spares a shift, which would take a turn
    /// from the multiplications.
    #[inline(always)]
    fn load_second_bf16(self, pair: &[[bf16; LANES]; 2]) -> Self::Vector {
        let early = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&pair.as_flattened()[LANES - 1..][..LANES]));
        cast(unsafe {
            let high = _mm256_set1_epi32(!0xffff);
            [_mm256_and_si256(early, high), _mm256_and_si256(cast(pair[1]), high)]
        })
    }

    #[inline(always)]
    fn load_fp8(self, values: &[Fp8; LANES]) -> Self::Vector {
        unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*values)));
            let [low, high] = self.load_f16(&cast(_mm256_and_si256(shifted, _mm256_set1_epi16(Fp8::F16_BITS as i16))));
            let gain = _mm256_set1_ps(Fp8::F16_GAIN);
            [_mm256_mul_ps(low, gain), _mm256_mul_ps(high, gain)]
        }
    }

    #[inline(always)]
    fn load_nibbles(self, words: &[u32; LANES], nibble: u32) -> Self::Vector {
        let [low, high]: [__m256i; 2] = cast(*words);
        unsafe {
            let (shift, mask) = (_mm256_set1_epi32(4 * nibble as i32), _mm256_set1_epi32(15));
            [
                _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_srlv_epi32(low, shift), mask)),
                _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_srlv_epi32(high, shift), mask)),
            ]
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn load_quants(self, words: &[u32; LANES]) -> Self::Quants {
        let [low, high]: [__m256i; 2] = cast(*words);
        unsafe {
            let even = [
                _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(low)),
                _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(high)),
            ];
            [even, [_mm256_srai_epi16::<8>(low), _mm256_srai_epi16::<8>(high)]]
        }
    }

    #[inline(always)]
    fn load_wide_quants(self, words: &[[u32; LANES]; 2]) -> Self::Quants {
        cast(*words)
    }

    #[inline(always)]
    fn add_quants(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals {
        let mut totals = totals;
        for parity in 0..2 {
            for half in 0..2 {
                totals[half] = unsafe {
                    _mm256_add_epi32(
                        totals[half],
                        _mm256_madd_epi16(quants[parity][half], _mm256_set1_epi32(inputs[parity])),
                    )
                };
            }
        }
        totals
    }

    #[inline(always)]
    fn load_totals(self, totals: Self::Totals) -> Self::Vector {
        unsafe { [_mm256_cvtepi32_ps(totals[0]), _mm256_cvtepi32_ps(totals[1])] }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
