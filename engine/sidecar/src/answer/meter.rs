//! Counts the tokens that the worker has spent on a choice, for a request that is cancelled.

use plimsoll_plan::Tokens;
use plimsoll_protocol::Event;

use crate::error::ApiError;
use crate::link::Subscription;
use crate::replica::Meter;

/// A choice's events, each of which is counted whether or not it is read.
pub(super) struct Metered {
    pub events: Subscription,
    pub meter: Meter,
    /// Only for a prompt's first sample, so that it counts once.
    pub prompt: Option<Tokens>,
}

impl Metered {
    pub(super) async fn next(&mut self) -> Result<Event, ApiError> {
        self.events.next().await.inspect(|event| self.count(event))
    }

    fn count(&self, event: &Event) {
        let mut usage = self.meter.usage();
        match (event, self.prompt) {
            (Event::Started { cached }, Some(prompt)) => {
                usage.prompt.0 += prompt.0;
                usage.cached.0 += cached.0;
            }
            (Event::Output(_), _) => usage.output.0 += 1,
            _ => {}
        }
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        while let Some(event) = self.events.try_next() {
            self.count(&event);
        }
    }
}
