//! The CUDA back end.
//!
//! ```text
//! Step ─► batch ─► pinned ──copy──► decoder: launch (kernels/*.cu) and blas, or a graph of both
//! Readings ◄────── pinned ◄──copy── tokens and log probabilities
//! ```
//!
//! Each GPU is a rank, with a thread and a share of the model. Where there are several, they exchange sums by NCCL.
//!
//! A rank's work goes through one stream, a step ahead of the host. Start-up has two halves: [`Loader::load`] allocates all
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
mod convert;
mod decoder;
mod driver;
mod error;
mod exchange;
mod launch;
mod library;
mod load;
mod nccl;
mod packed;
mod peers;
mod rank;
mod ranks;
mod records;
mod settings;
mod speed;
mod start;
#[cfg(test)]
mod tests;

pub use compile::{check_shape, precompile};
pub use driver::{Gpu, Probed};
pub use ranks::give_up;
pub use settings::Settings;
pub use speed::Speed;
pub use start::{Loader, WarmedUp};

/// Writes the records of `step` as they are copied to a device, for a model with `group` query heads to a KV head.
/// Returns how many of `bytes` they take. It needs no GPU, so the host's share of a step can be timed anywhere.
pub fn pack_step(step: &plimsoll_scheduler::Step, group: usize, bytes: &mut [u8]) -> usize {
    batch::Work::of(step, group).pack(step, group, bytes)
}
