//! Runs the parts of a download on several threads.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use plimsoll_plan::Bytes;
use plimsoll_protocol::Failure;

use crate::download::Report;

const REPORT_EVERY: Duration = Duration::from_millis(100);

/// What the parts know of each other.
#[derive(Default)]
pub(super) struct Shared {
    /// The bytes that have been received.
    pub done: AtomicU64,
    pub has_failed: AtomicBool,
}

/// Does `work` on each of `parts`, `threads` at a time. The first failure ends the others.
pub(super) fn for_each<T: Sync>(
    parts: &[T],
    threads: usize,
    report: Report,
    work: impl Fn(&T, &Shared) -> Result<(), Failure> + Sync,
) -> Result<(), Failure> {
    let (shared, next, first_failure) = (Shared::default(), AtomicUsize::new(0), OnceLock::new());
    let take_parts = || {
        while let Some(part) = parts.get(next.fetch_add(1, Relaxed)).filter(|_| !shared.has_failed.load(Relaxed)) {
            if let Err(failure) = work(part, &shared) {
                first_failure.get_or_init(|| failure);
                shared.has_failed.store(true, Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        let (working, all_done) = mpsc::channel::<()>();
        for working in std::iter::repeat_n(working, threads.min(parts.len())) {
            scope.spawn(move || (take_parts(), drop(working)));
        }
        let mut reported = None;
        while all_done.recv_timeout(REPORT_EVERY) == Err(RecvTimeoutError::Timeout) {
            let done = Bytes(shared.done.load(Relaxed));
            if reported.replace(done) != Some(done) {
                report(done, true);
            }
        }
    });
    report(Bytes(shared.done.into_inner()), false);
    first_failure.into_inner().map_or(Ok(()), Err)
}
