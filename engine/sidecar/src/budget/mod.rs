//! The plan's request budget, as pools that requests draw on.

mod ledger;
mod output;
mod pool;

use std::sync::Arc;

pub(crate) use ledger::Ask;
pub(crate) use output::{Account, Cost, OutputReservation, spare};
use plimsoll_plan::{Bytes, RequestBudget};
use plimsoll_protocol::KeyId;
pub(crate) use pool::{Pool, Reservation};

use crate::config::TEXT_THREADS;
use crate::error::ApiError;

/// A request takes from `open` and `queue` or is refused, and then waits its turn for `text` and for `output`.
/// It never waits for one pool while it holds a later one, so no two can wait on each other.
#[derive(Default)]
pub(crate) struct Budget {
    open: Pool,
    pub queue: Pool,
    pub text: Pool,
    pub output: Pool,
    /// For answers that cannot grow in `output`. Each takes all that it can come to at once, and so never waits again.
    growth: Pool,
    threads: Pool,
    /// The one process that checks constraints.
    grammar_checks: Pool,
    /// Each request that waits to start holds a clone, so one that is dropped stops being counted.
    starting: Arc<()>,
}

impl Budget {
    pub(crate) fn new(plan: &RequestBudget) -> Self {
        let budget = Self::default();
        budget.resize(plan);
        budget
    }

    /// Follows a new plan. What is held stays held.
    pub(crate) fn resize(&self, plan: &RequestBudget) {
        self.open.resize(plan.max_open as u64);
        self.queue.resize(plan.queue_bytes.0);
        self.text.resize(plan.text_bytes.0);
        self.output.resize(plan.output_bytes.0);
        self.growth.resize(plan.growth_bytes().0);
        self.threads.resize(TEXT_THREADS as u64);
        self.grammar_checks.resize(1);
    }

    pub(crate) fn open_request(&self, key: KeyId) -> Result<Reservation, ApiError> {
        self.open.take(Ask::one(key, 0)).ok_or_else(|| {
            let (open, most) = (self.open.held_by(key), self.open.size().0);
            ApiError::Overloaded(match key == KeyId::default() {
                true => format!("{most} requests are open, which is the limit"),
                false => format!("this key has {open} requests open, which is its share of the limit of {most}"),
            })
        })
    }

    pub(crate) fn enqueue(&self, key: KeyId, size: Bytes) -> Result<Reservation, ApiError> {
        let whose = if key == KeyId::default() { "" } else { "this key's share of " };
        let full = || ApiError::Overloaded(format!("waiting requests fill {whose}the queue's {}", self.queue.size()));
        self.queue.take(Ask::bytes(key, size)).ok_or_else(full)
    }

    /// Waits for a request's first room in the output pool.
    pub(crate) async fn wait_to_start(&self, ask: Ask) -> Reservation {
        let _starting = Arc::clone(&self.starting);
        self.output.wait_for(ask).await
    }

    /// How many requests are in [`Self::wait_to_start`].
    pub(crate) fn waiting_to_start(&self) -> usize {
        Arc::strong_count(&self.starting) - 1
    }

    /// The turn to check a constraint of `size` bytes.
    pub(crate) async fn grammar_check_turn(&self, key: KeyId, size: usize) -> Reservation {
        self.grammar_checks.wait_for(Ask::one(key, size)).await
    }

    /// Runs `task` on the text threads when its turn comes. `effort` is a measure of it, in bytes or tokens.
    pub(crate) async fn offload<T: Send + 'static>(
        &self,
        key: KeyId,
        effort: usize,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let thread = self.threads.wait_for(Ask::one(key, effort)).await;
        offload(move || {
            // The work goes on if the client leaves, so it holds the thread itself.
            let _thread = thread;
            task()
        })
        .await
    }
}

/// Runs work that takes a while on the text threads.
pub(crate) async fn offload<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let outcome = tokio::task::spawn_blocking(task).await;
    outcome.map_err(|_| ApiError::Internal("the server failed on this request; its log has the cause".into()))
}
