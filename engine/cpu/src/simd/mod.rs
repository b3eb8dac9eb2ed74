//! The few vector operations that the kernels are written in. Another instruction set is another file here.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub(crate) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) use avx512::Avx512;
use bytemuck::Pod;
use half::{bf16, f16};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
use plimsoll_plan::LANES;
pub(crate) use portable::Portable;

use crate::fp8::Fp8;

/// The order of four inputs in a matmul of integers. From a word of 8-bit weights, x86 takes the even bytes first.
pub(crate) const INPUT_ORDER: [usize; 4] = [0, 2, 1, 3];

/// An instruction set. A value of the type is proof that the processor has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// 16 `f32`s in registers.
    type Vector: Copy;
    /// The weights of 16 outputs and 4 inputs, as 16-bit integers.
    type Quants: Copy;
    /// 16 `i32`s in registers.
    type Totals: Pod;
    /// How many vectors of sums a tile of several panels can hold in registers, beside what is being added to them.
    const SUMS: usize;
    /// Whether it multiplies 16-bit integers faster than floats.
    const PREFERS_INTEGERS: bool;
    /// Whether it uses [Winograd's inner product](crate::kernels::totals), and so has the two operations for that.
    const WINOGRAD: bool = false;

    fn name(self) -> &'static str;

    /// Runs `kernel` with the instruction set enabled. That reaches only what is inlined into it.
    fn vectorize<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    /// The values are in the order of `Element::slot`.
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    /// The second of two, which some sets widen in fewer instructions by reading a little of the first.
    #[inline(always)]
    fn load_second_bf16(self, pair: &[[bf16; LANES]; 2]) -> Self::Vector {
        self.load_bf16(&pair[1])
    }
    fn load_fp8(self, values: &[Fp8; LANES]) -> Self::Vector;
    /// One nibble of each word, as a number from 0 to 15.
    fn load_nibbles(self, words: &[u32; LANES], nibble: u32) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; LANES];
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// The larger in each lane, or `b` if either is NaN.
    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let (a, b) = (self.store(a), self.store(b));
        self.load(&crate::matrix::array(0.0, |lane| if a[lane] > b[lane] { a[lane] } else { b[lane] }))
    }

    fn load_quants(self, words: &[u32; LANES]) -> Self::Quants;
    /// Quants of 16 bits: each output's four in two words, in [`INPUT_ORDER`].
    fn load_wide_quants(self, words: &[[u32; LANES]; 2]) -> Self::Quants;
    /// Adds each output's four quants times `inputs`, which are four `i16`s in [`INPUT_ORDER`].
    fn add_quants(self, quants: Self::Quants, inputs: &[i32; 2], totals: Self::Totals) -> Self::Totals;
    fn load_totals(self, totals: Self::Totals) -> Self::Vector;

    /// Adds each output's first two quants plus the last two `inputs`, times its last two plus the first two.
    fn add_crossed(self, _quants: Self::Quants, _inputs: &[i32; 2], _totals: Self::Totals) -> Self::Totals {
        unreachable!("{} does not use Winograd's inner product", self.name())
    }

    /// Adds the first two of each quad of `inputs` times its last two, to any of the `sums`.
    fn add_input_terms(self, _inputs: &[i16; LANES], _sums: [i64; 4]) -> [i64; 4] {
        unreachable!("{} does not use Winograd's inner product", self.name())
    }

    /// `a * b + c`, for loops that the compiler vectorises.
    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// Asks for a cache line that will be read soon. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}
