//! An open request's place in the replica.

use std::sync::Arc;
use std::time::Instant;

use super::Replica;
use crate::allowance::Holdings;
use crate::answer::Usage;
use crate::error::ApiError;

/// One open request's place, and its share of the output budget once it has one.
pub(crate) struct Ticket {
    replica: Arc<Replica>,
    is_recorded: bool,
    output: Option<Holdings>,
}

impl Ticket {
    pub(super) fn new(replica: Arc<Replica>) -> Self {
        Self { replica, is_recorded: false, output: None }
    }

    pub(crate) fn hold(&mut self, output: Holdings) {
        self.output = Some(output);
    }

    /// Counts the end of a request that reached the worker.
    pub(crate) fn record(&mut self, usage: Usage, error: Option<&ApiError>) {
        self.is_recorded = true;
        self.replica.metrics.count_generation(usage, error.map_or("ok", |error| error.class().1));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.output.is_some() && !self.is_recorded {
            self.replica.metrics.count_generation(Usage::default(), "cancelled");
        }
        self.replica.record().last_busy = Some(Instant::now());
        self.replica.open.send_modify(|open| *open -= 1);
    }
}
