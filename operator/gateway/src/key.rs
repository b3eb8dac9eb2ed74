//! Checks an API key while no replica can.
//!
//! Nobody here may read the Secret, or even see that it has changed. So a request with a key asks the operator for a
//! fresh verifier, which a Job makes from the Secret. A key that was rotated while the model slept then works at once,
//! and the old one wakes nothing.

use std::collections::VecDeque;
use std::sync::Mutex;

use jiff::{SignedDuration, Timestamp};
use plimsoll_protocol::KeyVerifier;
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::model::Model;
use crate::{Gateway, lock};

/// How long a verifier is trusted, and so how often wrong keys can make a Job run.
const FRESH_FOR: SignedDuration = SignedDuration::from_secs(30);
const VERDICTS_KEPT: usize = 16;

/// What the status says of a model's key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyState {
    /// When the last check was asked for, and its verifier or why it gave none. A new model has had no check.
    pub checked: Option<(Timestamp, Result<KeyVerifier, String>)>,
}

#[derive(Default)]
pub(crate) struct Keyring {
    asked: Mutex<Option<Timestamp>>,
    /// By a digest of the verifier and the key. Its lock gives each model one place in the queue for the hasher.
    verdicts: tokio::sync::Mutex<VecDeque<([u8; 32], bool)>>,
}

impl Keyring {
    pub fn asked(&self) -> Option<Timestamp> {
        *lock(&self.asked)
    }

    async fn accepts(&self, gateway: &Gateway, verifier: KeyVerifier, key: &[u8]) -> bool {
        let pair = Sha256::new().chain_update(verifier.to_string()).chain_update(key).finalize().into();
        let mut verdicts = self.verdicts.lock().await;
        if let Some((_, verdict)) = verdicts.iter().find(|(known, _)| *known == pair) {
            return *verdict;
        }
        // The work goes on if the client leaves, so it holds the permit itself.
        let (permit, key) = (gateway.hasher.clone().acquire_owned().await, key.to_vec());
        let hashed = tokio::task::spawn_blocking(move || (verifier.accepts(&key), permit)).await;
        let verdict = hashed.is_ok_and(|(verdict, _)| verdict);
        verdicts.truncate(VERDICTS_KEPT - 1);
        verdicts.push_front((pair, verdict));
        verdict
    }
}

pub(crate) fn bearer(headers: &http::HeaderMap) -> Option<&[u8]> {
    let (scheme, key) = headers.get(http::header::AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    Some(key.trim_ascii()).filter(|key| scheme.eq_ignore_ascii_case(b"Bearer ") && !key.is_empty())
}

/// Waits for a fresh verifier if there is none, and judges by it.
pub(crate) async fn check(gateway: &Gateway, model: &Model, key: &[u8]) -> Result<(), Error> {
    // The status stores whole seconds.
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    let is_fresh = |time: &Timestamp| now.duration_since(*time) < FRESH_FOR;
    let mut view = model.view.subscribe();
    loop {
        let listing = model.listing()?;
        let Some(state) = listing.key.clone() else { return Ok(()) };
        match state.checked.filter(|(time, _)| is_fresh(time)) {
            Some((_, Ok(verifier))) => {
                let is_right = model.keyring.accepts(gateway, verifier, key).await;
                return if is_right { Ok(()) } else { Err(Error::WrongKey(model.id.clone())) };
            }
            Some((_, Err(why))) if listing.is_asleep => return Err(Error::KeyUnchecked(model.id.clone(), why)),
            // A replica is on its way, and will judge.
            Some((_, Err(_))) => {}
            None => {
                let mut asked = lock(&model.keyring.asked);
                *asked = asked.filter(is_fresh).or(Some(now));
                gateway.held_changed.notify_one();
            }
        }
        _ = view.changed().await;
    }
}
