//! The one description of a model. This crate does no I/O, so the operator uses it too.
//!
//! ```text
//! config.json ─► families/NAME.rs ─► Model ─► lower(shard) ─► Program ─┬► params, values, cache: the layout and the plan
//!                                                                      ├► tensors: what each GPU reads
//!                                                                      ├► counts: what a step costs
//!                                                                      └► ops: what a back end runs
//! ```
//!
//! A family turns a config into a [`Model`] and names its tensors. Nothing after that knows the family.

mod config;
mod dtype;
mod families;
mod ffn;
mod linear;
mod lower;
mod model;
mod pooler;
mod program;
mod quantization;
mod rope;
mod shape;
mod shard;
mod tensors;
mod units;

pub use config::{ConfigError, NormalizedConfig};
pub use dtype::Dtype;
pub use ffn::{Ffn, Gate, Mlp, Moe, Routing, Shared};
pub use linear::{LinearAttention, LinearHeads, LinearInputs, LinearRule};
pub use model::{Attention, Encoder, Heads, LatentAttention, Layer, LayerInputs, Mixer, Model, Names, Norms};
pub use plimsoll_packed::WeightFormat;
pub use pooler::{Activation, DENSE_MODULES, DenseLayer, Modules, Pooler, Pooling, Task};
pub use program::*;
pub use quantization::{INT4_GROUPS, StoredQuantization};
pub use rope::Rope;
pub use shape::{MAX_HEAD_DIM, MAX_POSITIONS, ModelShape};
pub use shard::{GPU_COUNTS, Indivisible, Shard};
pub use tensors::{Place, TensorSpec, WeightCounts, spellings};
pub use units::{BLOCK_TOKENS, Blocks, Bytes, ParseBytesError, Tokens, grouped};

/// Rows are padded to a multiple of this many values, so that kernels handle whole vectors only.
pub const LANES: usize = 16;

/// `width`, rounded up to whole vectors.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(LANES)
}
