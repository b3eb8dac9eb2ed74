//! Keeps a request's body, so that it can wait and be sent again.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Gateway;
use crate::error::Error;

const ARRIVE_WITHIN: Duration = Duration::from_secs(60);
/// A refused body is read on so far, since a client that is still sending would see a reset and not the refusal.
const DISCARD_AT_MOST: usize = 64 << 20;

/// A part of one of the gateway's pools, which have a permit for each byte.
pub(crate) struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    /// An empty one.
    pub fn of(pool: &Arc<Semaphore>) -> Self {
        Self(pool.clone().try_acquire_many_owned(0).expect("a pool is never closed"))
    }

    fn lacks(&self, size: usize) -> u32 {
        size.saturating_sub(self.0.num_permits()).try_into().unwrap_or(u32::MAX)
    }

    /// Grows to `size`, if there is room.
    pub fn reach(&mut self, size: usize) -> bool {
        self.0.semaphore().clone().try_acquire_many_owned(self.lacks(size)).map(|more| self.0.merge(more)).is_ok()
    }

    pub async fn wait_for(&mut self, size: usize) {
        let more = self.0.semaphore().clone().acquire_many_owned(self.lacks(size)).await;
        self.0.merge(more.expect("a pool is never closed"));
    }

    pub fn release(&mut self) {
        if self.0.num_permits() > 0 {
            drop(self.0.split(self.0.num_permits()));
        }
    }
}

/// A body, with its share of the gateway's buffer.
struct Kept {
    bytes: Vec<u8>,
    share: Reservation,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Kept {
    fn new(gateway: &Gateway) -> Self {
        Self { bytes: Vec::new(), share: Reservation::of(&gateway.buffer) }
    }

    /// The share grows as bytes come, so promising a large body takes none.
    fn append(&mut self, gateway: &Gateway, chunk: &[u8]) -> Result<(), Error> {
        if !self.share.reach(self.bytes.len() + chunk.len()) {
            let size = gateway.settings.max_buffered;
            return Err(Error::Overloaded(format!("the gateway's {size} for request bodies is full")));
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// The bytes count against the buffer until the last copy of them is dropped.
pub(crate) async fn read(gateway: &Gateway, mut body: Body) -> Result<Bytes, Error> {
    let limit = gateway.settings.max_body;
    let (mut kept, mut length) = (Ok(Kept::new(gateway)), 0);
    let reading = async {
        while kept.is_ok() || length < DISCARD_AT_MOST {
            let Some(frame) = body.frame().await else { break };
            let frame = frame.map_err(|error| Error::Invalid(format!("the request body broke off: {error}")))?;
            let chunk = frame.into_data().unwrap_or_default();
            length += chunk.len();
            if body.size_hint().lower().saturating_add(length as u64) > limit.0 {
                kept = Err(Error::BodyTooLarge(limit));
            } else if let Ok(Err(full)) = kept.as_mut().map(|kept| kept.append(gateway, &chunk)) {
                kept = Err(full);
            }
        }
        Ok(())
    };
    let outcome = tokio::time::timeout(ARRIVE_WITHIN, reading).await;
    let mut kept = kept?;
    outcome.map_err(|_| Error::BodyTimedOut(ARRIVE_WITHIN.as_secs()))??;
    kept.bytes.shrink_to_fit();
    Ok(Bytes::from_owner(kept))
}

/// Keeps a body that the gateway has rewritten.
pub(crate) fn keep(gateway: &Gateway, bytes: &[u8]) -> Result<Bytes, Error> {
    let mut kept = Kept::new(gateway);
    kept.append(gateway, bytes)?;
    Ok(Bytes::from_owner(kept))
}
