//! Reads a replica's response, and gives up on one that has fallen silent.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::events::{Batch, Events, MAX_KEPT};
use crate::directory::replica::Open;
use crate::request::body::Reservation;

/// Batches that are waiting for each other's room must not wait for ever.
const ROOM_WITHIN: Duration = Duration::from_secs(10);

/// Why no more comes.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error("{0}")]
    Connection(#[from] hyper::Error),
    #[error("it has fallen silent")]
    Silent,
    #[error("the stream ended too soon")]
    Ended,
    #[error("the gateway has no room for an event of {0} bytes")]
    NoRoom(usize),
}

pub(crate) struct Upstream {
    body: Incoming,
    silence: BoxFuture<'static, ()>,
    pub open: Open,
}

impl Upstream {
    pub fn new(body: Incoming, open: Open) -> Self {
        Self { body, silence: open.0.silence().boxed(), open }
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Broken> {
        let frame = tokio::select! {
            biased;
            frame = self.body.frame() => frame.transpose()?,
            () = &mut self.silence => return Err(Broken::Silent),
        };
        self.open.0.hear();
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    pub fn has_ended(&self) -> bool {
        self.body.is_end_stream()
    }
}

/// A response that is a stream.
pub(crate) struct Stream {
    pub upstream: Upstream,
    events: Events,
    unread: Bytes,
    /// Pays for the batch that is being read, until the next is asked for.
    share: Reservation,
}

impl Stream {
    pub fn new(upstream: Upstream, has_records: bool, buffer: &Arc<Semaphore>) -> Self {
        Self { upstream, events: Events::new(has_records), unread: Bytes::new(), share: Reservation::of(buffer) }
    }

    /// The next batch that is more than a comment. `on_comment` is told of those.
    pub async fn batch(&mut self, mut on_comment: impl FnMut()) -> Result<Batch, Broken> {
        self.share.release();
        loop {
            match self.events.read(&mut self.unread) {
                Some(batch) if batch.is_comment() => on_comment(),
                Some(batch) => return Ok(batch),
                None => {
                    let size = self.events.open.bytes.len();
                    if size > MAX_KEPT {
                        timeout(ROOM_WITHIN, self.share.wait_for(size)).await.map_err(|_| Broken::NoRoom(size))?;
                    }
                    self.unread = self.upstream.chunk().await?.ok_or(Broken::Ended)?;
                }
            }
        }
    }
}
