//! AVX-512 with its byte instructions and VNNI: Intel's servers since Cascade Lake, and AMD's since Zen 4.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};
use plimsoll_plan::LANES;

use super::Simd;
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const WINOGRAD: bool = false>(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        super::Avx2::detect().and(has_all.then_some(Self(())))
    }

    pub(crate) fn with_winograd(self) -> Avx512<true> {
        Avx512(())
    }

    /// AMD's cores have four vector pipes that add, of which two also multiply. Intel's have two in all.
    pub(crate) fn has_spare_adders(self) -> bool {
        __cpuid(0).ebx == u32::from_le_bytes(*b"Auth")
    }
}

/// `vpdpwssd`. LLVM would split the intrinsic into two instructions, to shorten a chain that the tiles already hide.
/// It is not `pure`, or LLVM would reorder a tile until it spills.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn add_products(mut totals: __m512i, left: __m512i, right: __m512i) -> __m512i {
    // SAFETY: it changes only that register.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) totals, in(zmm_reg) left, in(zmm_reg) right,
            options(nomem, nostack, preserves_flags),
        );
    }
    totals
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each needs only the features, which `self` proves")]
impl<const WINOGRAD: bool> Simd for Avx512<WINOGRAD> {
    type Vector = __m512;
    /// For the even inputs, and the odd.
    type Quants = [__m512i; 2];
    type Totals = __m512i;
    const SUMS: usize = 24;
    /// One instruction does twice the products that it would in floats.
    const PREFERS_INTEGERS: bool = true;
    const WINOGRAD: bool = WINOGRAD;

    fn name(self) -> &'static str {
        if WINOGRAD { "AVX-512+Winograd" } else { "AVX-512" }
    }

    #[inline(always)]
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx2,fma,f16c")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        unsafe { _mm512_cvtph_ps(cast(*values)) }
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        unsafe {
            let twice = _mm512_broadcast_i64x4(cast(*values));
            let raised = _mm512_mask_slli_epi32::<16>(twice, 0x00ff, twice);
            cast(_mm512_and_si512(raised, _mm512_set1_epi32(!0xffff)))
        }
    }

    #[inline(always)]
    fn load_fp8(self, values: &[Fp8; LANES]) -> Self::Vector {
        unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(*values)));
            let halves = _mm256_and_si256(shifted, _mm256_set1_epi16(Fp8::F16_BITS as i16));
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(Fp8::F16_GAIN))
        }
    }

    #[inline(always)]
    fn load_nibbles(self, words: &[u32; LANES], nibble: u32) -> Self::Vector {
        unsafe {
            let shifted = _mm512_srlv_epi32(cast(*words), _mm512_set1_epi32(4 * nibble as i32));
            _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(15)))
        }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn load_quants(self, words: &[u32; LANES]) -> Self::Quants {
        unsafe { [_mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(cast(*words))), _mm512_srai_epi16::<8>(cast(*words))] }
    }

    #[inline(always)]
    fn load_wide_quants(self, words: &[[u32; LANES]; 2]) -> Self::Quants {
        cast(*words)
    }

    #[inline(always)]
    fn add_quants(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals {
        unsafe {
            let totals = add_products(totals, quants[0], _mm512_set1_epi32(inputs[0]));
            add_products(totals, quants[1], _mm512_set1_epi32(inputs[1]))
        }
    }

    #[inline(always)]
    fn add_crossed(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals {
        unsafe {
            let left = _mm512_add_epi16(quants[0], _mm512_set1_epi32(inputs[1]));
            add_products(totals, left, _mm512_add_epi16(quants[1], _mm512_set1_epi32(inputs[0])))
        }
    }

    #[inline(always)]
    fn add_input_terms(self, inputs: &[i16; LANES], sums: [i64; 4]) -> [i64; 4] {
        let quads = cast(*inputs);
        cast(unsafe { _mm256_add_epi64(cast(sums), _mm256_madd_epi16(quads, _mm256_srli_epi64::<32>(quads))) })
    }

    #[inline(always)]
    fn load_totals(self, totals: Self::Totals) -> Self::Vector {
        unsafe { _mm512_cvtepi32_ps(totals) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
