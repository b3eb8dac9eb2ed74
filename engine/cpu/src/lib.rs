//! The CPU back end.
//!
//! Weights and cached keys and values are all kept as *panels*: 16 columns side by side, a row after a row. Two small
//! kernels multiply a few rows by panels. One widens them to `f32` in registers, and does all that is in small floats.
//! The other works in integers, and does weights of 8 bits. Those of 4 and 16, and the default cache, go to whichever is
//! faster on the processor.
//!
//! Each sum is taken in one fixed order, so a sequence's results do not depend on the batch that it is in, on how its
//! prompt was cut into chunks, or on the number of threads.
#![allow(unsafe_code, reason = "vector instructions, the arena, and threads that write to one matrix")]

mod arena;
mod cache;
mod element;
mod encoder;
mod experts;
mod fp8;
mod head;
mod kept;
mod kernels;
mod load;
mod lora;
mod matrix;
mod model;
mod pages;
mod parameters;
mod pool;
mod recur;
mod rows;
mod simd;
mod speed;

use plimsoll_checkpoint::Weights;
use plimsoll_plan::Layout;
use plimsoll_protocol::{Failure, Progress};
use plimsoll_scheduler::Backend;

use crate::model::CpuBackend;
use crate::simd::Simd;
pub use crate::speed::Speed;

/// A set of kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Isa);

#[derive(Clone, Copy, Debug)]
enum Isa {
    #[cfg(target_arch = "x86_64")]
    Winograd(simd::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable,
}

/// Evaluates `body` with the instruction set of `kernels`, whichever type that has.
macro_rules! with_simd {
    ($kernels:expr, |$simd:ident| $body:expr) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Winograd($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $body,
            Isa::Portable => {
                let $simd = simd::Portable;
                $body
            }
        }
    };
}

impl Kernels {
    /// The kernels that run on any processor.
    pub const PORTABLE: Self = Self(Isa::Portable);

    /// Each set that this processor can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let avx512 =
            simd::Avx512::detect().map(|plain| match (Isa::Winograd(plain.with_winograd()), Isa::Avx512(plain)) {
                (winograd, other) if plain.has_spare_adders() => [winograd, other],
                (winograd, other) => [other, winograd],
            });
        let sets = [
            #[cfg(target_arch = "x86_64")]
            avx512.map(|sets| sets[0]),
            #[cfg(target_arch = "x86_64")]
            avx512.map(|sets| sets[1]),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Isa::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Isa::Neon),
            Some(Isa::Portable),
        ];
        sets.into_iter().flatten().map(Self)
    }

    /// The fastest kernels that this processor can run.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// What to call them in a log.
    pub fn name(self) -> &'static str {
        with_simd!(self, |simd| simd.name())
    }

    /// Measures the most that `threads` can do with this instruction set. It takes 1 GiB for a moment.
    pub fn speed(self, threads: usize) -> std::io::Result<Speed> {
        with_simd!(self, |simd| Speed::with(simd, threads))
    }
}

/// All that it takes to make a back end.
pub struct Loader<'a> {
    /// The model.
    pub model: &'a plimsoll_model::Model,
    /// Its weights.
    pub weights: &'a Weights,
    /// What to allocate. It must be for the same model, and for the CPU.
    pub layout: &'a Layout,
    /// The kernels to run.
    pub kernels: Kernels,
    /// How many threads run them, the caller's included.
    pub threads: usize,
    /// Shared memory that outlives this process. The weights go there, or are taken from there if they are whole.
    pub kept: Option<&'a std::fs::File>,
    /// Called after each tensor.
    pub on_progress: &'a mut dyn FnMut(Progress),
}

impl Loader<'_> {
    /// Allocates the layout, touches every page of it, and reads the weights in. Steps then allocate nothing.
    pub fn load(self) -> Result<Box<dyn Backend>, Failure> {
        with_simd!(self.kernels, |simd| Ok(Box::new(CpuBackend::new(simd, self)?)))
    }
}
