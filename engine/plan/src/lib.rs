//! A model's memory plan. This crate is arithmetic: it does no I/O.
//!
//! ```text
//! Model ──────┐           ┌─► Layout ─► the back end's one allocation
//! Sizing ─────┼─► plan() ─┤      │ summed, plus allowances
//! HostLimit ──┘           └─► Plan ───► `plimsoll plan`, /report, the resource's status
//! ```
//!
//! [`Layout::new`] is the only place that knows a buffer's size, so what is printed is what is allocated.
//! On a GPU the plan is made for the [`GpuInfo`] that is found, and is settled by [`Planned::with_measured`].

mod buffer;
mod compare;
mod cuda;
mod fit;
mod gpu;
mod guide;
mod layout;
mod ledger;
mod limits;
mod measured;
mod quantization;
mod remedy;
mod requests;
mod runtime;
mod sizing;
mod step_down;
mod suggestions;

pub use buffer::{Buffer, BufferKind};
pub use compare::{Comparison, compare};
pub use cuda::{check_for_gpu, head_parts, is_wide, output_parts};
pub use fit::{Plan, Planned, plan, plan_on};
pub use gpu::{ComputeCapability, GpuInfo, GpuType};
pub use guide::GuideBudget;
pub use layout::{LEAST_EXPERT_TILE, LORA_TILE, Layout, Processor, SPLIT_ROWS, UNPACKED_ROWS, lora_splits};
pub use ledger::{Item, Ledger, STAGING, TOKENIZER_PER_ENTRY, shared_memory};
pub use limits::{DEFAULT_ADAPTER_SLOTS, Limits, Window};
pub use measured::Measured;
pub use plimsoll_model::{
    BLOCK_TOKENS, Blocks, Bytes, Dtype, GPU_COUNTS, LANES, ParseBytesError, Task, Tokens, grouped, padded,
};
pub use quantization::{Quantization, format_of};
pub use remedy::{Memory, Remedy, Shortfall};
pub use requests::RequestBudget;
pub use runtime::{CONTEXT_ON_DEVICE, MARGIN, RuntimeMemory, graph_budget};
pub use sizing::{
    AUTO, Device, GpuAccess, HostLimit, MAX_THREADS, Setting, SettingInfo, SettingName, Sizing, SizingError, Terms,
};
pub use step_down::{MAX_STEPS_DOWN, plan_stepped_down};

/// The most alternatives that a request may ask for at each position.
pub const MAX_TOP_LOGPROBS: usize = 20;
/// The most tokens that a request may bias.
pub const MAX_LOGIT_BIASES: usize = 1024;
/// The most stop tokens in one request.
pub const MAX_STOP_TOKENS: usize = 64;
