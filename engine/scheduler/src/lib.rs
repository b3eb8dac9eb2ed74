//! Sequences, KV blocks, steps, and the [`Backend`] trait. This crate does no I/O.
//!
//! ```text
//! submit ─► waiting ──admit──► running ──► Step ─► Backend::run ─► Outputs ─► events
//!              ▲                  │ one whose key or request has the most gives up its slot and its blocks
//!              └────pre-empt──────┘
//! ```
//!
//! Slots, blocks and rows are shared among API keys, and among the requests of a key. `shares` says who is next, `claim`
//! whom that may pre-empt, and `rows` how a step is divided. Nobody starves: one request of full length always fits the
//! cache, the oldest soon takes back what later ones hold, and it is not pre-empted again before it has advanced.
//! A request with a constraint also needs a mask from the [`Guide`] for each sample, and sits out until it has one.
//! One with a LoRA adapter joins the line only while that is in its slots, for which `adapters` takes turns.
//! An encoder has no cache: a sequence is admitted if all of it fits the rest of the step, and ends with that.
//! Rows and blocks that nobody needs can go to draft tokens, which the step's own samples then check.

mod adapter_tiles;
mod adapters;
mod backend;
mod batch;
mod blocks;
mod claim;
mod drafts;
mod groups;
mod guide;
mod logits_processor;
mod prefixes;
mod random;
mod rows;
mod scheduler;
mod sequence;
mod shares;
mod state;

pub use adapter_tiles::AdapterTile;
pub use backend::{Backend, BlockId, Carried, Chunk, SampleOutput, SampleRequest, StateSlots, Step, TokenSource};
pub use drafts::StepCost;
pub use guide::{Allowed, Guide, Mask};
pub use logits_processor::LogitsProcessor;
pub use scheduler::Scheduler;
