//! Reads a range of an object, and goes on from the same byte when the connection breaks.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use futures::StreamExt;
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason};

use super::parallel::Shared;
use super::{Body, Object, Store, unavailable};
use crate::checksum::Checksum;
use crate::network::causes;
use crate::retry::{Backoff, Failed, Retry};

pub(super) struct ObjectReader<'a> {
    store: &'a dyn Store,
    object: &'a Object,
    shared: &'a Shared,
    /// What has yet to be received.
    left: Range<u64>,
    /// With the offset of its next byte.
    body: Option<(Body, u64)>,
    received: bytes::Bytes,
    /// Of all that has been received, if the caller gives one.
    pub checksum: Option<Checksum>,
    pub retries: bool,
    /// Why a read failed. A decoder that reads from this would give only its own words for it.
    pub failure: Option<Failure>,
}

impl<'a> ObjectReader<'a> {
    pub(super) fn new(store: &'a dyn Store, object: &'a Object, left: Range<u64>, shared: &'a Shared) -> Self {
        Self {
            store,
            object,
            shared,
            left,
            body: None,
            received: bytes::Bytes::new(),
            checksum: None,
            retries: true,
            failure: None,
        }
    }

    /// The next bytes, or none at the end.
    pub(super) fn receive(&mut self) -> Result<bytes::Bytes, Failure> {
        if self.left.is_empty() {
            return Ok(bytes::Bytes::new());
        }
        let bytes = match self.retries {
            true => Backoff::default().run(|| self.try_to_receive()),
            false => self.try_to_receive().map_err(|failed| failed.failure),
        }?;
        self.left.start += bytes.len() as u64;
        self.shared.done.fetch_add(bytes.len() as u64, Relaxed);
        self.checksum.iter_mut().for_each(|checksum| checksum.update(&bytes));
        Ok(bytes)
    }

    fn try_to_receive(&mut self) -> Result<bytes::Bytes, Failed> {
        let (Object { name, size, .. }, Range { start, end }) = (self.object, self.left.clone());
        if self.shared.has_failed.load(Relaxed) {
            return Err(Failure::new(Reason::EngineError, "another part of the download has failed").into());
        }
        let (mut body, mut at) = self.body.take().map_or_else(|| self.store.open(self.object, start..end), Ok)?;
        let why = loop {
            match self.store.runtime().block_on(body.next()) {
                Some(Ok(bytes)) => {
                    let within = |offset: u64| offset.saturating_sub(at).min(bytes.len() as u64) as usize;
                    let wanted = bytes.slice(within(start)..within(end));
                    at += bytes.len() as u64;
                    if !wanted.is_empty() {
                        self.body = Some((body, at));
                        return Ok(wanted);
                    }
                }
                Some(Err(error)) => break causes(&error),
                None => break "the store closed the connection".into(),
            }
        };
        let problem = format!("the download of {name} broke off at {} of {size}: {why}", Bytes(start));
        Err(Retry::WithBackoff.on(unavailable(problem)))
    }
}

impl Read for ObjectReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() {
            self.received = self.receive().map_err(|failure| io::Error::other(self.failure.insert(failure).clone()))?;
        }
        let given = self.received.split_to(buffer.len().min(self.received.len()));
        buffer[..given.len()].copy_from_slice(&given);
        Ok(given.len())
    }
}
