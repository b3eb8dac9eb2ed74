//! Keeps a stream's request and [its journal](plimsoll_http::Record), and goes on with them on another replica.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use plimsoll_http::JOURNAL;
use tokio::time::{Instant, sleep};

use super::forward::{Outgoing, UpstreamResponse, forward};
use crate::Gateway;
use crate::balance::prefix::Prefixes;
use crate::directory::model::ModelState;
use crate::error::Error;
use crate::request::body::Reservation;
use crate::request::log::RequestLog;

/// A request that kills replicas before its next token is stopped by `forward`. This stops one that takes longer.
const MAX_RESUMES: u32 = 8;
/// A journal's room grows by an eighth, and at least by this.
const LEAST_GROWTH: usize = 1 << 10;
const WHEN_FULL: Duration = Duration::from_millis(500);

pub(super) struct Resumable {
    /// Only its own side of a split has its weights.
    model: Arc<ModelState>,
    head: Parts,
    prefixes: Prefixes,
    /// The request's body, and then the journal.
    bytes: Vec<u8>,
    body_length: usize,
    share: Reservation,
}

impl Resumable {
    /// Nothing, if the gateway has no room for it.
    pub fn new(gateway: &Gateway, model: Arc<ModelState>, request: Outgoing, first_line: &[u8]) -> Option<Self> {
        let (Outgoing { head, body, prefixes }, share) = (request, Reservation::of(&gateway.journals));
        let empty = Self { model, head, prefixes, bytes: Vec::new(), body_length: body.len(), share };
        empty.with(&[&body, first_line])
    }

    /// With `parts` as one more line, if there is room.
    pub fn with(mut self, parts: &[&[u8]]) -> Option<Self> {
        let length = self.bytes.len() + parts.iter().map(|part| part.len()).sum::<usize>() + 1;
        if length > self.bytes.capacity() {
            let capacity = length + LEAST_GROWTH.max(self.bytes.len() / 8);
            self.share.reach(capacity).then(|| self.bytes.reserve_exact(capacity - self.bytes.len()))?;
        }
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.bytes.push(b'\n');
        Some(self)
    }

    /// The rest of the stream, or a replica's refusal. `how` says what became of the last.
    pub async fn resume(
        &mut self,
        gateway: &Gateway,
        log: &mut RequestLog,
        how: &str,
    ) -> Result<UpstreamResponse, Error> {
        if log.resumes == MAX_RESUMES {
            return Err(Error::StreamBroken(how.into(), "it has been resumed too often"));
        }
        let mut head = self.head.clone();
        head.headers.insert(JOURNAL, (self.bytes.len() - self.body_length).into());
        let (body, prefixes) = (Bytes::from(std::mem::take(&mut self.bytes)), std::mem::take(&mut self.prefixes));
        let (request, deadline) = (Outgoing { head, body, prefixes }, gateway.hold_deadline());
        let outcome = loop {
            match forward(gateway, std::slice::from_ref(&self.model), &request, deadline, log, None).await {
                // The client cannot try again, so that is done for it.
                Ok(refusal) if refusal.may_pass() && Instant::now() < deadline => {}
                outcome => break outcome,
            }
            sleep(WHEN_FULL).await;
        };
        (self.bytes, self.prefixes) = (request.body.into(), request.prefixes);
        outcome
    }
}
