//! The CPU back end.
//!
//! Weights and cached keys and values are all kept as *panels*: 16 columns side by side, a row after a row. One small
//! kernel multiplies a few rows of `f32` by panels, widening them in registers, and every projection and both halves of
//! attention are made of it. Each sum is taken in one fixed order, so a sequence's results do not depend on the batch
//! that it is in, on how its prompt was cut into chunks, or on the number of threads.
//! Weights in 4 bits stay so, and are widened as they are used.
#![allow(unsafe_code, reason = "vector instructions, the arena, and threads that write to one matrix")]

mod arena;
mod element;
mod fp8;
mod kernels;
mod load;
mod matrix;
mod model;
mod pool;
mod simd;

use half::{bf16, f16};
use plimsoll_checkpoint::{ModelConfig, Weights};
use plimsoll_plan::{Dtype, Layout};
use plimsoll_protocol::{Failure, Progress};
use plimsoll_scheduler::Backend;

use crate::element::Element;
use crate::fp8::Fp8;
use crate::model::Model;
use crate::simd::{Portable, Simd};

/// A set of kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Isa);

#[derive(Clone, Copy, Debug)]
enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    Portable,
}

impl Kernels {
    /// The kernels that run on any processor.
    pub const PORTABLE: Self = Self(Isa::Portable);

    /// The fastest kernels that this processor can run.
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = simd::Avx2::detect() {
            return Self(Isa::Avx2(avx2));
        }
        Self::PORTABLE
    }

    /// What to call them in a log.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "AVX2+FMA",
            Isa::Portable => "portable",
        }
    }
}

/// All that it takes to make a back end.
pub struct Loader<'a> {
    /// The model's config.
    pub config: &'a ModelConfig,
    /// Its weights.
    pub weights: &'a Weights,
    /// What to allocate. It must be for the same shape, and for the CPU.
    pub layout: &'a Layout,
    /// The kernels to run.
    pub kernels: Kernels,
    /// How many threads run them, the caller's included.
    pub threads: usize,
    /// Called after each tensor.
    pub on_progress: &'a mut dyn FnMut(Progress),
}

impl Loader<'_> {
    /// Allocates the layout, touches every page of it, and reads the weights in. Steps then allocate nothing.
    pub fn load(self) -> Result<Box<dyn Backend>, Failure> {
        match self.kernels.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(avx2) => self.with_simd(avx2),
            Isa::Portable => self.with_simd(Portable),
        }
    }

    fn with_simd<S: Simd>(self, simd: S) -> Result<Box<dyn Backend>, Failure> {
        match self.weights.matrix_dtype() {
            Dtype::Bf16 => self.with_weights::<S, bf16>(simd),
            _ => self.with_weights::<S, f16>(simd),
        }
    }

    fn with_weights<S: Simd, W: Element>(self, simd: S) -> Result<Box<dyn Backend>, Failure> {
        Ok(match self.layout.kv_dtype {
            Dtype::F16 => Box::new(Model::<S, W, f16>::new(simd, self)?),
            Dtype::Bf16 => Box::new(Model::<S, W, bf16>::new(simd, self)?),
            Dtype::F32 => Box::new(Model::<S, W, f32>::new(simd, self)?),
            Dtype::Fp8 => Box::new(Model::<S, W, Fp8>::new(simd, self)?),
        })
    }
}
