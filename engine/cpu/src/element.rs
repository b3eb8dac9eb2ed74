//! The formats that panels are kept in.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plimsoll_plan::{Dtype, LANES};

use crate::fp8::Fp8;
use crate::simd::Simd;

pub(crate) trait Element: Pod + Send + Sync {
    const DTYPE: Dtype;
    /// The largest finite value.
    const LARGEST: f32;

    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Vector;

    #[inline(always)]
    fn widen_second<S: Simd>(simd: S, pair: &[[Self; LANES]; 2]) -> S::Vector {
        Self::widen(simd, &pair[1])
    }

    /// Where a stored vector keeps `lane`.
    fn slot(lane: usize) -> usize {
        lane
    }

    fn from_f32s(values: &[f32; LANES]) -> [Self; LANES] {
        values.map(Self::from_f32)
    }

    /// Fills `wide`, which is as long.
    #[inline(always)]
    fn to_f32s(values: &[Self], wide: &mut [f32]) {
        wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.to_f32());
    }

    /// The nearest finite values, and then zeros: one outlier must not turn a whole head into NaN.
    #[inline(always)]
    fn narrow(values: &[f32]) -> [Self; LANES] {
        let mut finite = [0.0; LANES];
        finite.iter_mut().zip(values).for_each(|(finite, value)| *finite = value.clamp(-Self::LARGEST, Self::LARGEST));
        Self::from_f32s(&finite)
    }
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;
    const LARGEST: f32 = f32::MAX;

    fn from_f32(value: f32) -> Self {
        value
    }

    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Vector {
        simd.load(stored)
    }
}

impl Element for f16 {
    const DTYPE: Dtype = Dtype::F16;
    const LARGEST: f32 = f16::MAX.to_f32_const();

    fn from_f32(value: f32) -> Self {
        f16::from_f32(value)
    }

    fn from_f32s(values: &[f32; LANES]) -> [Self; LANES] {
        let mut narrow = [Self::ZERO; LANES];
        narrow.convert_from_f32_slice(values);
        narrow
    }

    fn to_f32(self) -> f32 {
        f16::to_f32(self)
    }

    fn to_f32s(values: &[Self], wide: &mut [f32]) {
        values.convert_to_f32_slice(wide);
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Vector {
        simd.load_f16(stored)
    }
}

impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
    const LARGEST: f32 = bf16::MAX.to_f32_const();

    fn from_f32(value: f32) -> Self {
        bf16::from_f32(value)
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Vector {
        simd.load_bf16(stored)
    }

    #[inline(always)]
    fn widen_second<S: Simd>(simd: S, pair: &[[Self; LANES]; 2]) -> S::Vector {
        simd.load_second_bf16(pair)
    }

    /// Lanes 0 to 7 take the low halves of eight words and the rest the high, so a shift and a mask widen them all.
    #[inline(always)]
    fn slot(lane: usize) -> usize {
        lane % 8 * 2 + lane / 8
    }
}

impl Element for Fp8 {
    const DTYPE: Dtype = Dtype::Fp8;
    const LARGEST: f32 = Fp8::LARGEST;

    fn from_f32(value: f32) -> Self {
        Fp8::from_f32(value)
    }

    fn to_f32(self) -> f32 {
        Fp8::to_f32(self)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, stored: &[Self; LANES]) -> S::Vector {
        simd.load_fp8(stored)
    }
}
