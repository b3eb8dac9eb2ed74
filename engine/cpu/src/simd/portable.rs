//! Plain arrays, which the compiler vectorises as far as the target's baseline allows.

use std::array::from_fn;

use half::{bf16, f16};
use plimsoll_plan::LANES;

use super::{INPUT_ORDER, Simd};
use crate::element::Element;
use crate::fp8::Fp8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];
    type Quants = [[i16; LANES]; 4];
    type Totals = [i32; LANES];
    const SUMS: usize = 2;
    const PREFERS_INTEGERS: bool = false;

    fn name(self) -> &'static str {
        "portable"
    }

    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        let mut wide = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(values.as_slice(), &mut wide);
        wide
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        from_fn(|lane| Element::to_f32(values[bf16::slot(lane)]))
    }

    #[inline(always)]
    fn load_fp8(self, values: &[Fp8; LANES]) -> Self::Vector {
        values.map(Fp8::to_f32)
    }

    #[inline(always)]
    fn load_nibbles(self, words: &[u32; LANES], nibble: u32) -> Self::Vector {
        from_fn(|lane| (words[lane] >> (4 * nibble) & 15) as i32 as f32)
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        vector
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        from_fn(|lane| self.scalar_mul_add(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn load_quants(self, words: &[u32; LANES]) -> Self::Quants {
        INPUT_ORDER.map(|input| from_fn(|lane| i16::from((words[lane] >> (8 * input)) as i8)))
    }

    #[inline(always)]
    fn load_wide_quants(self, words: &[[u32; LANES]; 2]) -> Self::Quants {
        from_fn(|input| from_fn(|lane| (words[input / 2][lane] >> (16 * (input % 2))) as i16))
    }

    #[inline(always)]
    fn add_quants(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals {
        let inputs: [i16; 4] = bytemuck::cast(*inputs);
        from_fn(|lane| {
            (0..4).fold(totals[lane], |total, input| {
                total.wrapping_add(i32::from(quants[input][lane]) * i32::from(inputs[input]))
            })
        })
    }

    #[inline(always)]
    fn load_totals(self, totals: Self::Totals) -> Self::Vector {
        totals.map(|total| total as f32)
    }

    /// Not fused: without the instruction, that would be a call into libm.
    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }
}
