//! What the sidecar, the worker and the operator say to each other.
//!
//! ```text
//! inspect Job ── Inspection (JSON, its termination message) ──► operator
//! sidecar ────── Report (JSON, at /report) ───────────────────► operator
//! sidecar ◄───── ToSidecar, ToWorker (frames on a socket) ────► worker
//! sidecar ◄───── FromKeeper, ToKeeper (frames on another) ────► keeper
//! ```
//!
//! The JSON crosses releases, so it only ever gains fields and names, and readers pass over those that they do not know.
//! The frames stay within one image: the two halves compare [`VERSION`] and refuse any other.

mod constraint;
mod failure;
pub mod frame;
mod generation;
mod inspection;
mod keeping;
mod kernels;
mod messages;
mod packed;
mod report;
mod sampling;
mod source;

pub use constraint::Constraint;
pub use failure::{DeviceFailure, DevicePhase, Failure, Reason};
pub use generation::{
    CacheScope, Event, Finish, Generation, KeyId, Owner, Refusal, RequestId, Scored, TokenId, TopLogprobs,
};
pub use inspection::{Inspected, Inspection};
pub use keeping::{Exit, FromKeeper, HostMemory, ToKeeper, Vitals};
pub use kernels::{KernelChoice, KernelReport, SelfTest, Tuning};
pub use messages::{Load, Orders, ToSidecar, ToWorker, VERSION, Work};
pub use report::{
    Demand, KvUse, Oom, OomKind, Pressure, Progress, Report, RequestCounts, Shortage, ShortageReason, State,
};
pub use sampling::{Penalties, Sampling};
pub use source::{HubModel, ParseHubModelError};
