//! From a model's name to a folder that has its files, by way of the hub and its cache.

mod hub;
mod inspect;
mod source;

pub use inspect::inspect;
pub use source::{Download, ModelSource, Snapshot, Wanted};
