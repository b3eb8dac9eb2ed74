//! Why a child has died, and how often.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;

/// Why a grammar process has died.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It passed the limit on its heap.
    OutOfMemory,
    /// It passed the limit on its stack.
    StackOverflow,
    /// One command passed the limit on its processor time.
    TimedOut,
    /// It was stopped, or made no progress.
    Stalled,
    /// A signal came from outside.
    Killed,
    /// It could not start, or exited.
    Failed,
}

impl Cause {
    /// Each of them.
    pub const ALL: [Self; 6] =
        [Self::OutOfMemory, Self::StackOverflow, Self::TimedOut, Self::Stalled, Self::Killed, Self::Failed];

    /// What logs and metrics call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::OutOfMemory => "out_of_memory",
            Self::StackOverflow => "stack_overflow",
            Self::TimedOut => "timed_out",
            Self::Stalled => "stalled",
            Self::Killed => "killed",
            Self::Failed => "failed",
        }
    }

    /// A Rust program aborts when an allocation fails.
    pub(super) fn of(status: ExitStatus) -> Self {
        match status.signal() {
            Some(signal) if signal == Signal::ABORT.as_raw() => Self::OutOfMemory,
            Some(signal) if signal == Signal::SEGV.as_raw() => Self::StackOverflow,
            Some(_) => Self::Killed,
            None => Self::Failed,
        }
    }
}

/// The deaths that are yet to be reported. Its clones share them.
#[derive(Clone, Default)]
pub struct Deaths(Arc<[AtomicUsize; Cause::ALL.len()]>);

impl Deaths {
    pub(super) fn record(&self, cause: Cause, detail: &str) {
        tracing::warn!(cause = cause.name(), "the grammar process has died: {detail}");
        self.0[cause as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// The cause of each since the last call.
    pub fn take(&self) -> impl Iterator<Item = Cause> {
        let take = |cause| std::iter::repeat_n(cause, self.0[cause as usize].swap(0, Ordering::Relaxed));
        Cause::ALL.into_iter().flat_map(take)
    }
}
