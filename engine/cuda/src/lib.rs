//! The CUDA back end.
//!
//! ```text
//! Step ─► batch ─► pinned ──copy──► decoder: launch (kernels/*.cu) and blas, or a graph of both
//! Readings ◄────── pinned ◄──copy── tokens and log probabilities
//! ```
//!
//! All work goes through one stream, a step ahead of the host. Start-up has two halves: [`Loader::load`] allocates all
//! but the KV cache and measures what the driver has taken, and [`WarmedUp::allocate_cache`] takes the cache that the
//! plan then allows. Nothing is allocated on the device after that.
//!
//! The libraries are found at run time, so this builds with no CUDA toolkit and runs where there is no driver.
#![allow(unsafe_code, reason = "calls into NVIDIA's libraries")]

mod arena;
mod backend;
mod batch;
mod blas;
mod compile;
mod decoder;
mod driver;
mod error;
mod launch;
mod library;
mod load;
mod packed;
mod records;
mod settings;
mod speed;
mod start;
#[cfg(test)]
mod tests;

pub use compile::{check_shape, precompile};
pub use driver::{Gpu, Probed};
pub use settings::Settings;
pub use speed::Speed;
pub use start::{Loader, WarmedUp};
