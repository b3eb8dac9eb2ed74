//! Structured output: which tokens a constraint allows next.
//!
//! ```text
//! sidecar: check ──────────────────────► `plimsoll guide`, over single bytes: does it compile?
//! sidecar: validate ───────────────────► the same: does finished output match what no grammar could enforce?
//! worker:  Scheduler ─► Guide's thread ─► `plimsoll guide`, over the model's tokens: a mask for each step
//! ```
//!
//! llguidance limits the work of one mask, but not that of compiling: a small grammar can overflow the stack, and a
//! small schema can fill the heap. Neither can be caught within a process. So it runs only in a child, whose heap and
//! stack the kernel limits, and which is killed when it is late. Each child is started when it is first needed.
//!
//! All that a child holds follows from the requests' constraints and output. So it can drop any of it to make room, and
//! a new child can take over from a dead one.

mod check;
mod child;
mod guide;
mod messages;
mod phase;
mod process;
mod vocabulary;

pub use check::{Coverage, check, take_check_deaths, validate};
pub use child::serve;
pub use guide::ProcessGuide;
pub use phase::{Part, Phase};
pub use process::{Cause, Deaths};

/// Why a constraint cannot be followed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// It is wrong, or too costly.
    #[error("{0}")]
    Invalid(String),
    /// The fault is the server's.
    #[error("structured output is unavailable: {0}")]
    Unavailable(String),
}
