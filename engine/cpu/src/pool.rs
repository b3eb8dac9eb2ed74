//! Threads that share the tasks of one kernel at a time.
//!
//! A decode step has hundreds of kernels of some microseconds each, so idle threads spin before they sleep, and
//! starting a kernel allocates nothing. The caller waits for tasks, not for threads: one that the kernel has
//! descheduled between tasks holds nobody up.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{hint, io};

use crate::matrix::Shared;

/// Idle turns spent spinning, and then yielding the core, before a thread sleeps.
const SPINS: u32 = 1 << 9;
const YIELDS: u32 = 1 << 9;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

struct Board {
    /// The current job's task, how many times to run it, and in how many shares.
    job: UnsafeCell<(Task<'static>, usize, usize)>,
    /// By share. A thread starts with its own, and then steals from the others.
    unclaimed: Box<[Counter]>,
    /// How many shares are worth a look, which is none between jobs. An idle thread reads only this.
    open_shares: AtomicUsize,
    unfinished: AtomicUsize,
    is_closed: AtomicBool,
}

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Counter(AtomicUsize);

// SAFETY: `job` is written only while no task is unfinished, and read only by a thread that holds an unfinished task.
unsafe impl Sync for Board {}

impl Pool {
    /// A pool of `threads`, of which the caller of [`Self::run`] is one.
    pub(crate) fn new(threads: usize) -> io::Result<Self> {
        let board = Arc::new(Board {
            job: UnsafeCell::new((&|_| {}, 0, 1)),
            unclaimed: (0..threads.max(1)).map(|_| Counter::default()).collect(),
            open_shares: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
        });
        let mut pool = Self { board, helpers: Vec::new() };
        for index in 1..threads {
            let (board, (started, has_started)) = (Arc::clone(&pool.board), mpsc::sync_channel::<()>(0));
            let help = move || {
                drop(started);
                board.help(index);
            };
            pool.helpers.push(thread::Builder::new().name(format!("kernels-{index}")).spawn(help)?);
            // A thread allocates as it starts, and that must not fall within a step.
            _ = has_started.recv();
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `task` with each of `0..count`, starting them in that order, and returns when all are done.
    pub(crate) fn run(&mut self, count: usize, task: Task<'_>) {
        self.run_in(1, count, task);
    }

    /// The same in any order, for tasks that go down the rows of a matrix. Each thread starts on the rows that it had
    /// last time, which are still in its own cache.
    pub(crate) fn run_by_rows(&mut self, count: usize, task: Task<'_>) {
        self.run_in(if count < 2 * self.threads() { 1 } else { self.threads() }, count, task);
    }

    fn run_in(&mut self, shares: usize, count: usize, task: Task<'_>) {
        if count < 2 || self.helpers.is_empty() {
            return (0..count).for_each(task);
        }
        // SAFETY: no task is unfinished, so nobody reads the job. This call neither returns nor unwinds until that is
        // so again, so the task outlives its use.
        unsafe { *self.board.job.get() = (std::mem::transmute::<Task<'_>, Task<'static>>(task), count, shares) };
        self.board.unfinished.store(count, Relaxed);
        for (share, Counter(unclaimed)) in self.board.unclaimed[..shares].iter().enumerate() {
            unclaimed.store(count * (share + 1) / shares - count * share / shares, Release);
        }
        self.board.open_shares.store(shares, Release);
        self.helpers.iter().take(count - 1).for_each(|helper| helper.thread().unpark());

        while self.board.run_one(0) {}
        self.board.open_shares.store(0, Relaxed);
        let mut turns = 0u32;
        while self.board.unfinished.load(Acquire) > 0 {
            pause(turns);
            turns = turns.saturating_add(1);
        }
    }

    /// Calls `task` with each chunk of `size` values and its index, in any order.
    pub(crate) fn for_chunks<T: Send>(&mut self, values: &mut [T], size: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let (length, values) = (values.len(), Shared::new(values));
        self.run_by_rows(length.div_ceil(size), &|index| {
            // SAFETY: each index is run once, and the chunks do not overlap.
            task(index, unsafe { values.part(index * size..length.min((index + 1) * size)) });
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.is_closed.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            _ = helper.join();
        }
    }
}

impl Board {
    fn help(&self, thread: usize) {
        let mut turns = 0;
        while !self.is_closed.load(Acquire) {
            if self.run_one(thread) {
                turns = 0;
            } else if turns < SPINS + YIELDS {
                pause(turns);
                turns += 1;
            } else {
                thread::park();
                turns = 0;
            }
        }
    }

    fn run_one(&self, thread: usize) -> bool {
        let claim = |share: usize| {
            Some((share, self.unclaimed[share].0.fetch_update(AcqRel, Relaxed, |left| left.checked_sub(1)).ok()?))
        };
        let open = self.open_shares.load(Acquire);
        let Some((share, left)) = (0..open).map(|turn| (thread + turn) % open).find_map(claim) else { return false };
        // SAFETY: the claim keeps the job unfinished, so it is not being replaced.
        let (task, count, shares) = unsafe { *self.job.get() };
        // A task that never finished would hang the step. A dead worker is noticed, and its requests are answered.
        if catch_unwind(AssertUnwindSafe(|| task(count * (share + 1) / shares - left))).is_err() {
            std::process::abort();
        }
        self.unfinished.fetch_sub(1, Release);
        true
    }
}

fn pause(turns: u32) {
    if turns < SPINS { hint::spin_loop() } else { thread::yield_now() }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn each_task_runs_once_with_more_threads_than_cores() {
        for threads in [2, 3, 9] {
            let mut pool = Pool::new(threads).unwrap();
            for length in (0..1000).map(|round| round % (15 * threads)) {
                let mut values = vec![0; length];
                pool.for_chunks(&mut values, 3, |index, chunk| chunk.iter_mut().for_each(|value| *value += index + 1));
                assert!(values.iter().enumerate().all(|(place, &value)| value == place / 3 + 1));
                let runs = Vec::from_iter((0..length % 7).map(|_| AtomicUsize::new(0)));
                pool.run(runs.len(), &|task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.into_iter().all(|count| count.into_inner() == 1));
            }
        }
    }

    #[test]
    fn the_rest_of_a_stalled_threads_share_is_stolen() {
        const TASKS: usize = 12;
        let mut pool = Pool::new(3).unwrap();
        for stalled in 0..TASKS {
            let (done, deadline) = (AtomicUsize::new(0), Instant::now() + Duration::from_secs(60));
            pool.run_by_rows(TASKS, &|task| {
                while task == stalled && done.load(Relaxed) < TASKS - 1 && Instant::now() < deadline {
                    thread::yield_now();
                }
                done.fetch_add(1, Relaxed);
            });
            assert!(Instant::now() < deadline, "others waited for task {stalled}");
        }
    }
}
