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

mod failure;
mod json;
mod socket;
pub use socket::frame;
mod source;

pub use failure::{DeviceFailure, DevicePhase, Failure, Reason};
pub use json::adapters::AdapterSource;
pub use json::inspection::{Inspected, Inspection};
pub use json::kernels::{KernelChoice, KernelReport, SelfTest, Tuning};
pub use json::report::{
    AdapterReport, AdapterState, Demand, KvUse, Oom, OomKind, Pressure, Progress, Report, RequestCounts, Shortage,
    ShortageReason, State,
};
pub use socket::constraint::Constraint;
pub use socket::generation::{
    Adapter, CacheScope, Event, Finish, Generation, KeyId, Owner, Refusal, RequestId, Scored, TokenId, TopLogprobs,
};
pub use socket::keeping::{Exit, FromKeeper, HostMemory, KEPT_WEIGHTS, ToKeeper, Vitals};
pub use socket::messages::{LoadConfig, OpCount, SchedulerStats, ToSidecar, ToWorker, VERSION};
pub use socket::sampling::{Penalties, Sampling};
pub use source::{HubModel, ParseHubModelError, Place, RemoteModel, StoreModel};
