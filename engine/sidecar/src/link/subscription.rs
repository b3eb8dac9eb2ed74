//! The two ends of one choice's events: the link puts them in, and its answer takes them out as the client reads.

use std::sync::Arc;

use plimsoll_plan::{Bytes, Tokens};
use plimsoll_protocol::{Event, Finish};
use tokio::sync::mpsc;

use super::Link;
use super::tracker::{Flow, Handle};
use crate::budget::{Account, OutputReservation};
use crate::error::ApiError;

enum Message {
    Event(Event),
    Failed(ApiError),
    /// The first token follows, this many steps after the worker took the request in.
    Waited(u64),
    /// No more comes until all before this has been read, and this much has been paid.
    Paused(Bytes),
}

pub(super) struct EventSink {
    messages: mpsc::Sender<Message>,
    reservation: OutputReservation,
    /// The step before which a worker first had it.
    arrived: Option<u64>,
    outputs: usize,
}

impl EventSink {
    pub(super) fn arrive(&mut self, step: u64) {
        self.arrived.get_or_insert(step);
    }

    pub(super) fn pass_on(&mut self, event: Event, step: u64) -> Flow {
        let is_output = matches!(event, Event::Output(_));
        self.outputs += usize::from(is_output);
        if is_output && self.outputs == 1 {
            _ = self.messages.try_send(Message::Waited(step - self.arrived.unwrap_or(step)));
        }
        if self.messages.try_send(Message::Event(event)).is_err() {
            return Flow::End;
        }
        // A prompt's scores come a step's worth at a time, however fast the client reads, and are paid for already.
        let unsent = (self.messages.max_capacity() - self.messages.capacity()).min(self.outputs);
        let Some(owed) = is_output.then(|| self.reservation.spend_token(unsent)).flatten() else {
            return Flow::GoOn;
        };
        _ = self.messages.try_send(Message::Paused(owed));
        Flow::Pause
    }

    pub(super) fn fail(&self, error: ApiError) {
        _ = self.messages.try_send(Message::Failed(error));
    }
}

/// One request's events, from as many workers as it takes. Dropping it cancels the request.
pub(crate) struct Subscription {
    pub steps_to_first_token: u64,
    link: Arc<Link>,
    handle: Handle,
    messages: mpsc::Receiver<Message>,
    account: Arc<Account>,
}

impl Subscription {
    /// `add` puts the other end in the tracker.
    pub(super) fn open(
        link: Arc<Link>,
        longest: Tokens,
        reservation: OutputReservation,
        add: impl FnOnce(EventSink) -> Handle,
    ) -> Self {
        // Room for an event for each token, its start and its end, and one of each other message.
        let (sender, messages) = mpsc::channel(longest.0 + 5);
        let account = Arc::clone(&reservation.account);
        let handle = add(EventSink { messages: sender, reservation, arrived: None, outputs: 0 });
        Self { steps_to_first_token: 0, link, handle, messages, account }
    }

    /// It must not be cancelled and then called again.
    pub(crate) async fn next(&mut self) -> Result<Event, ApiError> {
        loop {
            match self
                .messages
                .recv()
                .await
                .ok_or_else(|| ApiError::Internal("the request has ended already".into()))?
            {
                Message::Event(event) => return Ok(event),
                Message::Failed(error) => return Err(error),
                Message::Waited(steps) => self.steps_to_first_token = steps,
                // Boxed, or every token's future would have room for it.
                Message::Paused(owed) => match Box::pin(self.account.pay(owed)).await? {
                    true => self.link.resume(self.handle),
                    false => return Ok(Event::Finished(Finish::Length)),
                },
            }
        }
    }

    /// An event that has come already.
    pub(crate) fn try_next(&mut self) -> Option<Event> {
        let mut messages = std::iter::from_fn(|| self.messages.try_recv().ok());
        messages.find_map(|message| if let Message::Event(event) = message { Some(event) } else { None })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.link.cancel(self.handle);
    }
}
