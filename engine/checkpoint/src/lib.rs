//! Reads a checkpoint's folder: its config, and the weights that a program needs. The same for a LoRA adapter.
//!
//! Every error is a [`Failure`](plimsoll_protocol::Failure) that names the file and the cause.

mod adapter;
pub mod arriving;
mod config;
pub mod files;
pub mod fingerprint;
mod floats;
mod locate;
mod modules;
mod noise;
mod shards;
mod tensors;
mod weights;

pub use adapter::{AdapterConfig, AdapterFiles};
pub use config::{eos_tokens, read_model};
pub use files::read_text;
pub use fingerprint::check_fingerprint;
pub use modules::{LIBRARY_CONFIG, TRANSFORMER_CONFIG, TextSettings, dense_weights, module_configs};
pub use shards::{other_format_among, shard_names};
pub use tensors::Tensor;
pub use weights::{Weights, open, open_arriving};
