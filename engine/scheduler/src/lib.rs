//! Sequences, KV blocks, steps, and the [`Backend`] trait. This crate does no I/O.
//!
//! ```text
//! submit ─► waiting ──admit──► running ──► Step ─► Backend::run ─► Readings ─► events
//!              ▲                  │ the youngest gives up its blocks when an older one needs them
//!              └────pre-empt──────┘
//! ```
//!
//! Requests keep their order of arrival through both lists, and one request of full length always fits the cache.
//! So the oldest request is never pre-empted and takes part in every step: nobody starves.
//! A request with a constraint also needs a mask from the [`Guide`] for each draw, and sits out until it has one.
//! Rows and blocks that nobody needs can go to drafts: guessed tokens, which the step's own draws then check.

mod backend;
mod batch;
mod blocks;
mod drafts;
mod draw;
mod guide;
mod scheduler;
mod sequence;
mod steering;

pub use backend::{Backend, BlockId, Carried, Choice, Chunk, Reading, Readout, Step};
pub use drafts::StepCost;
pub use guide::{Allowed, Guide, Mask};
pub use scheduler::Scheduler;
pub use steering::Steering;
