//! Keeps a request's body, so that it can wait and be sent again.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;

use crate::Gateway;
use crate::error::Error;

const ARRIVE_WITHIN: Duration = Duration::from_secs(60);
/// A refused body is read on so far, since a client that is still sending would see a reset and not the refusal.
const DISCARD_AT_MOST: usize = 64 << 20;

/// A body, with its share of the gateway's buffer.
#[derive(Default)]
struct Kept {
    bytes: Vec<u8>,
    share: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Kept {
    /// The share grows as bytes come, so promising a large body takes none.
    fn append(&mut self, gateway: &Gateway, chunk: &[u8]) -> Result<(), Error> {
        let more =
            u32::try_from(chunk.len()).ok().and_then(|it| gateway.buffer.clone().try_acquire_many_owned(it).ok());
        let more = more.ok_or_else(|| {
            Error::Overloaded(format!("the gateway's {} for request bodies is full", gateway.settings.max_buffered))
        })?;
        match &mut self.share {
            Some(share) => share.merge(more),
            None => self.share = Some(more),
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// The bytes count against the buffer until the last copy of them is dropped.
pub(crate) async fn read(gateway: &Gateway, mut body: Body) -> Result<Bytes, Error> {
    let limit = gateway.settings.max_body;
    let (mut kept, mut length) = (Ok(Kept::default()), 0);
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
    let mut kept = Kept::default();
    kept.append(gateway, bytes)?;
    Ok(Bytes::from_owner(kept))
}
