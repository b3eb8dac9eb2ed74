//! Reads a request's body within the budget.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use futures::StreamExt;
use plimsoll_plan::Bytes;
use plimsoll_protocol::KeyId;
use tokio::time::timeout;

use crate::budget::{Budget, Reservation};
use crate::error::ApiError;

const READ_WITHIN: Duration = Duration::from_secs(60);
/// Most clients send all of a body before they read, and would see a reset in place of the refusal.
const DRAIN_AT_MOST: Bytes = Bytes::mib(64);
/// A client that is silent for this long may be waiting for the answer.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);
/// Enough of a body to tell its dialect by.
const OPENING: usize = 512;

pub(super) struct HeldBody {
    pub bytes: Vec<u8>,
    reservations: Vec<Reservation>,
}

/// A body that has yet to be read.
pub(super) struct Incoming {
    chunks: BodyDataStream,
    declared: Option<Bytes>,
    opening: Vec<u8>,
    /// If it is from a gateway, how many of its last bytes are a journal.
    pub journal: Option<usize>,
}

impl From<Body> for Incoming {
    fn from(body: Body) -> Self {
        Self {
            declared: body.size_hint().exact().map(Bytes),
            chunks: body.into_data_stream(),
            opening: Vec::new(),
            journal: None,
        }
    }
}

impl Incoming {
    /// Its first bytes, once it has been read or refused.
    pub(super) fn opening(&self) -> &[u8] {
        &self.opening
    }

    pub(super) async fn read(&mut self, limit: Bytes, budget: &Budget, key: KeyId) -> Result<HeldBody, ApiError> {
        match timeout(READ_WITHIN, self.collect(limit, budget, key)).await {
            Ok(Ok(held)) => Ok(held),
            Ok(Err(error)) => Err(self.refuse(error).await),
            Err(_) => Err(ApiError::BodyTimedOut(READ_WITHIN.as_secs())),
        }
    }

    /// Throws the body away, so that the client gets to see `error`.
    pub(super) async fn refuse(&mut self, error: ApiError) -> ApiError {
        let mut drained = 0;
        let draining = async {
            while drained < DRAIN_AT_MOST.as_usize()
                && let Ok(Some(Ok(chunk))) = timeout(DRAIN_PATIENCE, self.next_chunk()).await
            {
                drained += chunk.len();
            }
        };
        _ = timeout(READ_WITHIN, draining).await;
        error
    }

    async fn next_chunk(&mut self) -> Option<Result<bytes::Bytes, axum::Error>> {
        let chunk = self.chunks.next().await?;
        Some(chunk.inspect(|chunk| self.opening.extend(chunk.iter().take(OPENING - self.opening.len()))))
    }

    /// Room is taken as bytes come, so a client cannot hold any by promising a body that it does not send.
    async fn collect(&mut self, limit: Bytes, budget: &Budget, key: KeyId) -> Result<HeldBody, ApiError> {
        let most = self.declared.unwrap_or(limit);
        if most > limit {
            return Err(ApiError::BodyTooLarge(limit));
        }
        let mut held = HeldBody { bytes: Vec::new(), reservations: Vec::new() };
        while let Some(chunk) = self.next_chunk().await {
            let chunk = chunk.map_err(|error| ApiError::malformed(format!("the request body broke off: {error}")))?;
            let length = held.bytes.len() + chunk.len();
            if length > most.as_usize() {
                return Err(ApiError::BodyTooLarge(limit));
            }
            if length > held.bytes.capacity() {
                let capacity = (2 * length).min(most.as_usize());
                held.reservations.push(budget.enqueue(key, Bytes((capacity - held.bytes.capacity()) as u64))?);
                held.bytes.reserve_exact(capacity - held.bytes.len());
            }
            held.bytes.extend_from_slice(&chunk);
        }
        Ok(held)
    }
}
