//! Where an answer takes one choice's events out, as its client reads.

use std::sync::Arc;

use plimsoll_protocol::{Event, Finish, Generation};
use tokio::sync::mpsc;

use super::Link;
use super::sink::{EventSink, Message};
use super::tracker::Handle;
use crate::budget::{Account, OutputReservation};
use crate::error::ApiError;

/// One request's events, from as many workers as it takes. Dropping it cancels the request.
pub(crate) struct Subscription {
    pub steps_to_first_token: u64,
    link: Arc<Link>,
    handle: Handle,
    messages: mpsc::Receiver<Message>,
    account: Arc<Account>,
}

impl Subscription {
    /// Submits `generation` to the worker, or to the next one.
    pub(crate) fn open(
        link: &Arc<Link>,
        generation: Generation,
        reservation: OutputReservation,
    ) -> Result<Self, ApiError> {
        let (account, is_open_ended) = (Arc::clone(&reservation.account), reservation.is_open_ended);
        let (sink, messages) = EventSink::new(generation.longest(), reservation);
        let handle = link.submit(generation, is_open_ended, sink)?;
        Ok(Self { steps_to_first_token: 0, link: Arc::clone(link), handle, messages, account })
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
