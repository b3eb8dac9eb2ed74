//! From a model's name to a folder that has its files, by way of the hub or a store, and the cache.
//!
//! ```text
//! ModelSource ─► hub | store ─► listing (which files serving reads) ─► download (locks, room, links) ─► cache
//! ```

mod cache;
mod checksum;
mod download;
mod headers;
mod hub;
mod inspect;
mod listing;
mod network;
mod retry;
mod source;
mod store;

pub use inspect::inspect;
pub use source::{Download, ModelSource, Snapshot, Wanted};
