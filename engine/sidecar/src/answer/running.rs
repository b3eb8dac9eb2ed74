//! The choices of an answer that the worker has, and whichever has a delta next.

use std::time::Instant;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use plimsoll_protocol::Event;

use super::journal::{Recorder, Replay};
use super::meter::Metered;
use super::output_check::OutputCheck;
use super::writer::Writer;
use crate::error::ApiError;
use crate::text::Delta;

pub(super) const ENDS_ELSEWHERE: ApiError = ApiError::CannotResume("here its output would end at another token");

pub(super) struct RunningChoice {
    /// Its events come from here first.
    pub replay: Replay,
    /// Nothing, if it has finished on another replica.
    pub events: Option<Metered>,
    pub recorder: Option<Recorder>,
    pub writer: Writer,
    pub check: Option<OutputCheck>,
    pub is_first_sample: bool,
    pub last_token: Option<Instant>,
}

/// A choice, and its next delta.
type Advanced = (Box<RunningChoice>, Result<Delta, ApiError>);

#[derive(Default)]
pub(super) struct Running {
    /// Most answers have one choice. In the set it would cost two allocations a token, and a second poll of its
    /// connection, since a set wakes itself whenever it has polled all that it holds.
    alone: Option<Box<RunningChoice>>,
    several: FuturesUnordered<BoxFuture<'static, Advanced>>,
}

impl Running {
    pub(super) fn is_empty(&self) -> bool {
        self.alone.is_none() && self.several.is_empty()
    }

    pub(super) fn push(&mut self, choice: Box<RunningChoice>) {
        if self.is_empty() {
            self.alone = Some(choice);
            return;
        }
        for mut choice in self.alone.take().into_iter().chain([choice]) {
            let advanced = async move {
                let delta = choice.next_delta().await;
                (choice, delta)
            };
            self.several.push(advanced.boxed());
        }
    }

    /// Takes out the first choice to have a delta.
    pub(super) async fn next(&mut self) -> Option<Advanced> {
        let Some(choice) = &mut self.alone else { return self.several.next().await };
        let delta = choice.next_delta().await;
        Some((self.alone.take()?, delta))
    }
}

impl RunningChoice {
    async fn next_delta(&mut self) -> Result<Delta, ApiError> {
        loop {
            let (event, is_replayed) = self.next_event().await?;
            if let Some(mut delta) = self.writer.absorb(event)? {
                delta.is_replayed = is_replayed;
                if is_replayed && delta.finish.is_some() != self.replay.has_ended() {
                    return Err(ENDS_ELSEWHERE);
                }
                if let Some(check) = &mut self.check {
                    // Boxed, or every token's future would have room for it.
                    Box::pin(check.pass(&delta, self.writer.is_constrained())).await?;
                }
                return Ok(delta);
            }
        }
    }

    /// Also says whether it is replayed.
    async fn next_event(&mut self) -> Result<(Event, bool), ApiError> {
        if let Some(event) = self.replay.next_event() {
            // A long replay must not hold up other streams.
            tokio::task::coop::consume_budget().await;
            return Ok((event, true));
        }
        loop {
            let event = self.events.as_mut().ok_or(ENDS_ELSEWHERE)?.next().await?;
            if !(self.replay.has_begun() && matches!(event, Event::Started { .. })) {
                self.recorder.iter_mut().for_each(|recorder| recorder.note(&event));
                return Ok((event, false));
            }
        }
    }
}
