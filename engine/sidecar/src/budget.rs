//! The plan's request budget, as pools that requests draw on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plimsoll_plan::{Bytes, RequestBudget};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::ApiError;

/// Pools count in these, so that any budget fits a semaphore's `u32`.
const UNIT: Bytes = Bytes(64);

/// A request takes from `queue` or is refused, and then waits its turn for `text` and for `output`.
/// It never waits for one pool while it holds a later one, so no two can wait on each other.
pub(crate) struct Budget {
    pub queue: Pool,
    pub text: Pool,
    pub output: Pool,
    /// Apart from `output`, so that those who wait to start cannot crowd out those who have.
    pub growth: Pool,
}

impl Budget {
    pub(crate) fn new(plan: &RequestBudget) -> Self {
        Self {
            queue: Pool::new(plan.queue_bytes),
            text: Pool::new(plan.text_bytes),
            output: Pool::new(plan.output_bytes),
            growth: Pool::new(plan.growth_bytes()),
        }
    }

    /// Follows a new plan. What is held stays held.
    pub(crate) fn resize(&self, plan: &RequestBudget) {
        self.queue.resize(plan.queue_bytes);
        self.text.resize(plan.text_bytes);
        self.output.resize(plan.output_bytes);
        self.growth.resize(plan.growth_bytes());
    }
}

pub(crate) struct Pool {
    size: AtomicU64,
    units: Arc<Semaphore>,
    /// Each waiter holds a clone, so a waiter that is dropped stops being counted.
    waiters: Arc<()>,
}

/// Bytes taken from a pool, until it is dropped.
pub(crate) struct Reservation {
    _units: OwnedSemaphorePermit,
}

fn units(size: Bytes) -> u32 {
    u32::try_from(size.0.div_ceil(UNIT.0)).unwrap_or(u32::MAX)
}

impl Pool {
    fn new(size: Bytes) -> Self {
        Self { size: size.0.into(), units: Arc::new(Semaphore::new(units(size) as usize)), waiters: Arc::default() }
    }

    pub(crate) fn size(&self) -> Bytes {
        Bytes(self.size.load(Ordering::Relaxed))
    }

    /// To shrink, it queues for the difference. Those ahead of it, who may want all of the old size, can still have it.
    fn resize(&self, size: Bytes) {
        let (old, new) = (units(Bytes(self.size.swap(size.0, Ordering::Relaxed))), units(size));
        self.units.add_permits(new.saturating_sub(old) as usize);
        if new < old {
            let taking = Arc::clone(&self.units).acquire_many_owned(old - new);
            tokio::spawn(async { taking.await.map(OwnedSemaphorePermit::forget) });
        }
    }

    /// How many are in [`Self::wait_for`].
    pub(crate) fn waiting(&self) -> usize {
        Arc::strong_count(&self.waiters) - 1
    }

    /// Takes `size` if it is free now.
    pub(crate) fn take(&self, size: Bytes) -> Result<Reservation, ApiError> {
        let permit = Arc::clone(&self.units).try_acquire_many_owned(units(size));
        let full = |_| ApiError::Overloaded(format!("waiting requests fill the queue's {}", self.size()));
        permit.map(|permit| Reservation { _units: permit }).map_err(full)
    }

    /// Takes `size`, or the whole pool if that is less. First come, first served.
    pub(crate) async fn wait_for(&self, size: Bytes) -> Result<Reservation, ApiError> {
        let _waiting = Arc::clone(&self.waiters);
        let permit = Arc::clone(&self.units).acquire_many_owned(units(size.min(self.size()))).await;
        permit.map(|permit| Reservation { _units: permit }).map_err(|closed| ApiError::Internal(closed.to_string()))
    }
}
