//! A GPU for machines that have none: one library that answers as NVIDIA's driver, cuBLASLt and NCCL.
//!
//! ```text
//! api ─► driver ─► streams ─► work ─┬─► kernel ◄─ ptx ◄─ image
//!  C      the rules   lazy queues   ├─► blas
//!                                   └─► memory
//! ```
//!
//! Where hardware may do either of two things, it does the less friendly one, so that a mistake shows every time.
//! `docs/internals/simulated-gpu.md` says how to use it, and what it cannot tell.

#![cfg(target_os = "linux")]
#![expect(unsafe_code, reason = "a C interface, and memory that kernels address by number")]

mod api;
mod blas;
mod card;
mod counts;
mod driver;
mod error;
mod exported;
mod faults;
mod image;
mod kernel;
mod memory;
mod ptx;
mod ranges;
mod settings;
mod sharing;
mod simd;
mod statistics;
