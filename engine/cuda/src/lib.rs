//! The CUDA back end.
//!
//! ```text
//! Step ─► batch ─► pinned ──copy──► decoder: launch (kernels/*.cu) and gemm, or a graph of both
//! Outputs ◄────── pinned ◄──copy── tokens and log probabilities
//! ```
//!
//! Most operations have several `variants`. At start-up, `tuning` picks the fastest and `self_test` proves it right.
//!
//! Each GPU is a rank, with a thread and a shard of the model. Where there are several, they exchange sums by NCCL.
//!
//! A rank's work goes through one stream, a step ahead of the host. Start-up has two halves: [`Loader::load`] allocates all
//! but the KV cache and measures what the driver has taken, and [`WarmedUp::allocate_cache`] takes the cache that the
//! plan then allows. Nothing is allocated on the device after that.
//!
//! The libraries are found at run time, so this builds with no CUDA toolkit and runs where there is no driver.
#![allow(unsafe_code, reason = "calls into NVIDIA's libraries")]

mod compile;
mod driver;
mod error;
mod gemm;
mod parallel;
mod self_test;
mod settings;
mod start;
mod step;
#[cfg(test)]
mod tests;
mod tuning;

pub use compile::{capabilities_to_precompile, precompile};
pub use driver::{Gpu, Probed};
pub use parallel::ranks::give_up;
pub use settings::{KernelMode, Settings};
pub use start::kept::{Exported, Keeping, Seal};
pub use start::{Loader, WarmedUp};
pub use tuning::benchmark::{Benchmark, Case, Measurement};
pub use tuning::speed::Speed;
pub use tuning::variants::Operation;

/// Writes the records of `step` as they are copied to a large card, for a model that has this `cache`.
/// Returns how many of `bytes` they take. It needs no GPU, so the host's share of a step can be timed anywhere.
pub fn pack_step(step: &plimsoll_scheduler::Step, cache: &plimsoll_model::CacheSpec, bytes: &mut [u8]) -> usize {
    const MULTIPROCESSORS: usize = 132;
    let batcher = step::batch::Batcher::new(
        cache,
        plimsoll_model::Attend::NO_WINDOW,
        plimsoll_model::MAX_ADAPTER_SLOTS,
        MULTIPROCESSORS,
    );
    batcher.pack(step, batcher.counts(step, tuning::variants::Variant::Plain), bytes)
}
