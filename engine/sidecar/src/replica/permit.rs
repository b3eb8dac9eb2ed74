//! An open request's place in the replica.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use plimsoll_protocol::{KeyId, Owner};
use plimsoll_telemetry::User;

use super::request_log::Entry;
use super::{Replica, Serving};
use crate::budget::Reservation;
use crate::error::ApiError;
use crate::text::Usage;

/// One open request's place, and its share of the output budget once it has one.
pub(crate) struct Permit {
    /// What is counted if the client leaves.
    pub meter: Meter,
    pub owner: Owner,
    pub user: User,
    replica: Arc<Replica>,
    /// Whether it has been accepted, and its end is yet to be counted.
    is_due: bool,
    held: Vec<Reservation>,
    log: Option<Arc<Entry>>,
}

impl Permit {
    /// A replica that is recovering is unready, but it holds the requests that still reach it.
    pub(crate) fn open(replica: &Arc<Replica>, key: KeyId) -> Result<(Arc<Serving>, Self), ApiError> {
        let serving = replica.record().admitting()?;
        let held = vec![serving.budget.open_request(key)?];
        replica.open.send_modify(|open| *open += 1);
        let owner = Owner { key, request: replica.opened.fetch_add(1, Ordering::Relaxed) };
        let (replica, log) = (Arc::clone(replica), Entry::current());
        Ok((serving, Self { meter: Meter::default(), owner, user: User::default(), replica, is_due: false, held, log }))
    }

    /// From now on its end is counted, even if its client leaves while it waits for room.
    pub(crate) fn accepted(mut self, user: User) -> Self {
        self.log.iter().for_each(|log| _ = log.adapter.set(user.adapter.clone()));
        (self.is_due, self.user) = (true, user);
        self
    }

    pub(crate) fn hold(&mut self, output: Reservation) {
        self.held.push(output);
    }

    /// Times a token. `before` is when the same choice had its last, and `steps` how many its first took.
    pub(crate) fn time_token(&self, before: Option<Instant>, steps: u64) {
        let metrics = &self.replica.metrics;
        if let Some(before) = before {
            metrics.between_tokens.observe(before.elapsed().as_secs_f64());
        } else if let Some(log) = &self.log
            && log.first_token.set((log.arrived.elapsed(), steps)).is_ok()
        {
            metrics.first_token.observe(log.arrived.elapsed().as_secs_f64());
        }
    }

    /// Counts the end of a request that was accepted.
    pub(crate) fn record(&mut self, usage: Usage, error: Option<&ApiError>) {
        if let (Some(log), None) = (&self.log, error) {
            self.replica.metrics.whole_request.observe(log.arrived.elapsed().as_secs_f64());
        }
        self.end(usage, error.map_or("ok", |error| error.class().name));
    }

    fn end(&mut self, usage: Usage, outcome: &'static str) {
        self.is_due = false;
        self.replica.metrics.count_generation(&self.user, usage, outcome);
        if let Some(log) = &self.log {
            _ = log.outcome.set((outcome, usage));
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.is_due {
            let usage = *self.meter.usage();
            self.end(usage, "cancelled");
        }
        self.replica.record().last_busy = Some(Instant::now());
        self.replica.open.send_modify(|open| *open -= 1);
    }
}

/// What the worker has spent on a request's choices. A prompt that never ran is not in it.
#[derive(Clone, Default)]
pub(crate) struct Meter(Arc<Mutex<Usage>>);

impl Meter {
    pub(crate) fn usage(&self) -> MutexGuard<'_, Usage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
