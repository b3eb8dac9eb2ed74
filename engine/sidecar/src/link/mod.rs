//! Requests' way to whichever worker is serving, and its events' way back. It outlasts the workers, and holds the
//! requests while there is none.

mod sink;
mod subscription;
mod tracker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Event, Generation, RequestId, ToWorker};
use tokio::sync::Notify;

use self::sink::EventSink;
pub(crate) use self::subscription::Subscription;
use self::tracker::{CONDEMNED_AT, Handle, RequestTracker};
use crate::error::ApiError;

pub(crate) struct Link {
    state: Mutex<State>,
    /// There may be something to tell the worker.
    has_messages: Notify,
}

/// What the worker that serves can take.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub max_context: Tokens,
    pub max_open: usize,
}

struct State {
    capacity: Capacity,
    tracker: RequestTracker<EventSink>,
    /// What every request gets, from the time that holding is given up until there is a worker again.
    closed: Option<ApiError>,
    must_shed: bool,
    /// How many steps all workers have begun.
    steps: u64,
}

/// What a worker's end did to the requests in it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CrashOutcome {
    pub resumed: usize,
    /// Whether one of them was found to be the cause, on a machine that has served others.
    pub has_culprit: bool,
}

impl Link {
    pub(crate) fn new(capacity: Capacity) -> Arc<Self> {
        let state = State { capacity, tracker: RequestTracker::new(), closed: None, must_shed: false, steps: 0 };
        Arc::new(Self { state: Mutex::new(state), has_messages: Notify::new() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn submit(&self, generation: Generation, is_open_ended: bool, sink: EventSink) -> Result<Handle, ApiError> {
        let mut state = self.state();
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        let handle = state.tracker.add(generation, is_open_ended, sink);
        self.has_messages.notify_one();
        Ok(handle)
    }

    fn resume(&self, handle: Handle) {
        self.state().tracker.resume(handle);
        self.has_messages.notify_one();
    }

    fn cancel(&self, handle: Handle) {
        self.state().tracker.remove(handle);
        self.has_messages.notify_one();
    }

    pub(crate) fn steps(&self) -> u64 {
        self.state().steps
    }

    /// Asks the worker to give up its caches.
    pub(crate) fn shed(&self) {
        self.state().must_shed = true;
        self.has_messages.notify_one();
    }

    /// Waits for the next message that must be written to the worker.
    pub(crate) async fn next_message(&self) -> ToWorker {
        loop {
            let message = {
                let State { capacity, tracker, must_shed, .. } = &mut *self.state();
                let shed = std::mem::take(must_shed).then_some(ToWorker::Shed);
                shed.or_else(|| tracker.next_message(capacity.max_context, capacity.max_open))
            };
            match message {
                Some(message) => return message,
                None => self.has_messages.notified().await,
            }
        }
    }

    /// Takes in a heartbeat: the events, the latest request that the worker has, and whether a step now begins.
    pub(crate) fn deliver(&self, events: Vec<(RequestId, Event)>, last_id: Option<RequestId>, is_stepping: bool) {
        let State { tracker, steps, .. } = &mut *self.state();
        tracker.acknowledge(last_id.unwrap_or(RequestId::WARM_UP), |sink| sink.arrive(*steps));
        tracker.deliver(events, |sink, event| sink.pass_on(event, *steps));
        *steps += u64::from(is_stepping);
        if tracker.may_have_messages() {
            self.has_messages.notify_one();
        }
    }

    /// How many requests are in the worker, or are yet to be sent to it.
    pub(crate) fn unfinished(&self) -> usize {
        self.state().tracker.len()
    }

    /// The KV cache that the requests would hold if all ran now.
    pub(crate) fn wanted_tokens(&self) -> Tokens {
        self.state().tracker.tokens()
    }

    /// The worker has gone. `cause` is how, unless it was ended in good health.
    pub(crate) fn lose_worker(&self, cause: Option<&str>) -> CrashOutcome {
        let loss = self.state().tracker.lose_worker(cause.is_some());
        if let Some((sink, cause)) = loss.condemned.as_ref().zip(cause) {
            sink.fail(ApiError::KilledWorker { times: CONDEMNED_AT, cause: cause.into() });
        }
        CrashOutcome { resumed: loss.resumed, has_culprit: loss.condemned.is_some() && !loss.is_failing_all }
    }

    /// Another worker serves, by a plan that may be smaller.
    pub(crate) fn reopen(&self, capacity: Capacity) {
        let mut state = self.state();
        (state.capacity, state.closed, state.must_shed) = (capacity, None, false);
    }

    /// Ends every request with `error`. Those that wait for room get it as the others leave.
    pub(crate) fn close(&self, error: ApiError) {
        let mut state = self.state();
        state.tracker.remove_all().iter().for_each(|sink| sink.fail(error.clone()));
        state.closed = Some(error);
        self.has_messages.notify_one();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state().closed.is_some()
    }
}
