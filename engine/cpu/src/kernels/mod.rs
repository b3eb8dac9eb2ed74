//! The arithmetic. Each kernel is written once, for any [`Simd`](crate::simd::Simd) and any size.

pub(crate) mod attention;
pub(crate) mod bidirectional;
pub(crate) mod int16;
pub(crate) mod int4;
pub(crate) mod int8;
pub(crate) mod integers;
pub(crate) mod linear;
pub(crate) mod lora;
pub(crate) mod matmul;
pub(crate) mod packed;
pub(crate) mod paged;
pub(crate) mod pointwise;
pub(crate) mod rounding;
pub(crate) mod sampler;
mod softmax;
mod sums;
mod tile;
pub(crate) mod totals;

pub(crate) use tile::Output;

/// Runs a test body with the portable kernels, and with each other set that the processor has.
#[cfg(test)]
macro_rules! with_each_simd {
    (|$simd:ident| $body:expr) => {{
        let $simd = $crate::simd::Portable;
        $body;
        #[cfg(target_arch = "x86_64")]
        $crate::kernels::with_each_simd!(Avx2: |$simd| $body);
        #[cfg(target_arch = "x86_64")]
        $crate::kernels::with_each_simd!(Avx512: |simd| {
            let $simd = simd;
            $body;
            let $simd = simd.with_winograd();
            $body;
        });
        #[cfg(target_arch = "aarch64")]
        $crate::kernels::with_each_simd!(Neon: |$simd| $body);
    }};
    ($set:ident: |$simd:ident| $body:expr) => {
        match $crate::simd::$set::detect() {
            Some($simd) => $body,
            None => $crate::kernels::announce_skip(stringify!($set)),
        }
    };
}
#[cfg(test)]
pub(crate) use with_each_simd;

/// Says it once, past the test runner's capture.
#[cfg(test)]
pub(crate) fn announce_skip(set: &str) {
    use std::io::Write;
    static ANNOUNCED: std::sync::Mutex<Vec<String>> = std::sync::Mutex::new(Vec::new());
    let mut announced = ANNOUNCED.lock().unwrap();
    if !announced.iter().any(|announced| announced == set) {
        announced.push(set.into());
        writeln!(std::io::stderr(), "\nSKIPPED: this processor cannot run the {set} kernels").unwrap();
    }
}
