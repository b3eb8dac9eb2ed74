//! The arithmetic. Each kernel is written once, for any [`Simd`](crate::simd::Simd) and any size.

pub(crate) mod attention;
pub(crate) mod matmul;
pub(crate) mod packed;
pub(crate) mod pointwise;
pub(crate) mod sampler;
mod softmax;
mod tile;

pub(crate) use tile::Output;

/// Runs a test body with the portable kernels, and with each other set that the processor has.
#[cfg(test)]
macro_rules! with_each_simd {
    (|$simd:ident| $body:expr) => {{
        let $simd = $crate::simd::Portable;
        $body;
        #[cfg(target_arch = "x86_64")]
        match $crate::simd::Avx2::detect() {
            Some($simd) => $body,
            None => eprintln!("SKIPPED: this processor cannot run the AVX2 kernels"),
        }
    }};
}
#[cfg(test)]
pub(crate) use with_each_simd;
