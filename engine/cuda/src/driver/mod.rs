//! The part of the driver API that the back end uses.
//!
//! cudarc's own safe layer allocates from pools, orders streams with events and panics in `Drop`. None of that suits a
//! memory plan or a graph, so this wraps its bindings instead. Every function here is in the driver of CUDA 12.0.

pub(crate) mod arena;
mod exported;
mod gpu;
mod identity;
pub(crate) mod library;
mod memory;
mod module;
mod stream;

pub(crate) use exported::Exportable;
pub(crate) use gpu::free_memory;
pub use gpu::{Gpu, Probed};
pub(crate) use identity::Identity;
pub(crate) use memory::{Address, Allocation, Pinned};
pub(crate) use module::{Argument, Function, Module, Queue};
pub(crate) use stream::{Graph, Stream};
