//! Where the link puts one choice's events.

use plimsoll_plan::{Bytes, Tokens};
use plimsoll_protocol::Event;
use tokio::sync::mpsc;

use super::tracker::Flow;
use crate::budget::OutputReservation;
use crate::error::ApiError;

pub(super) enum Message {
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
    /// A sink for a choice of at most `longest`, and its other end.
    pub(super) fn new(longest: Tokens, reservation: OutputReservation) -> (Self, mpsc::Receiver<Message>) {
        // Room for an event for each token, its start and its end, and one of each other message.
        let (messages, receiver) = mpsc::channel(longest.0 + 5);
        (Self { messages, reservation, arrived: None, outputs: 0 }, receiver)
    }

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
