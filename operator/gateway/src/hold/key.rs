//! Checks an API key while no replica can.
//!
//! Nobody here may read the Secret. So a request with a key has the operator start a small pod that mounts it, and
//! the gateway asks that pod. A key that was rotated while the model slept then works at once, and the old one wakes
//! nothing.

use std::net::SocketAddr;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use http_body_util::Full;
use jiff::{SignedDuration, Timestamp};
use plimsoll_api::{ApiKeys, HeldRequests};
use tokio::time::{Instant, timeout};

use crate::directory::model::ModelState;
use crate::error::Error;
use crate::{Gateway, lock};

const FRESH_FOR: SignedDuration = SignedDuration::from_secs(HeldRequests::KEY_CHECK_SECONDS);
/// A pod is ready a moment before it listens, and for a moment after it has ended.
const REACH_WITHIN: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// The keys that a model's spec asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyState {
    /// Where they are.
    pub keys: ApiKeys,
    /// When the last check was asked for, if it failed.
    pub failed: Option<Timestamp>,
}

/// A pod that says whether a key is right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyChecker {
    /// Where it listens.
    pub address: SocketAddr,
    /// The keys that it has.
    pub keys: ApiKeys,
}

impl KeyChecker {
    /// Nothing, if it does not say.
    async fn accepts(&self, gateway: &Gateway, headers: &HeaderMap) -> Option<bool> {
        let mut request = http::Request::get(format!("http://{}/", self.address)).body(Full::default()).ok()?;
        for name in plimsoll_http::KEY_HEADERS {
            request.headers_mut().extend(headers.get(&name).map(|value| (name, value.clone())));
        }
        match timeout(ANSWER_WITHIN, gateway.client.request(request)).await.ok()?.ok()?.status() {
            StatusCode::NO_CONTENT => Some(true),
            StatusCode::UNAUTHORIZED => Some(false),
            _ => None,
        }
    }
}

/// Waits for a checker if there is none, and asks it.
pub(crate) async fn check(gateway: &Gateway, model: &ModelState, headers: &HeaderMap) -> Result<(), Error> {
    let (mut view, mut silent_since) = (model.view.subscribe(), None);
    loop {
        let listing = model.listing()?;
        let Some(KeyState { keys, failed }) = &listing.key else { return Ok(()) };
        let checker = model.view.borrow().checkers.values().find(|checker| checker.keys == *keys).cloned();
        let failure = match checker {
            Some(checker) => match checker.accepts(gateway, headers).await {
                Some(true) => return Ok(()),
                Some(false) => return Err(Error::WrongKey(model.id.clone())),
                None => (silent_since.get_or_insert_with(Instant::now).elapsed() > REACH_WITHIN)
                    .then_some("the gateway cannot reach the pod that checks it, which a NetworkPolicy must allow"),
            },
            None if failed.is_some_and(is_fresh) => Some("the resource's status.apiKey says why"),
            None => {
                silent_since = None;
                ask_for_checker(gateway, model);
                None
            }
        };
        // Otherwise a replica is on its way, and will judge.
        if let Some(why) = failure.filter(|_| listing.is_asleep || listing.is_stalled) {
            return Err(Error::KeyUnchecked(model.id.clone(), why));
        }
        _ = timeout(LOOK_EVERY, view.changed()).await;
    }
}

fn is_fresh(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time) < FRESH_FOR
}

fn ask_for_checker(gateway: &Gateway, model: &ModelState) {
    let mut asked = lock(&model.checker_asked);
    if !asked.is_some_and(is_fresh) {
        // The status stores whole seconds.
        *asked = Timestamp::from_second(Timestamp::now().as_second()).ok();
        gateway.held_changed.notify_one();
    }
}
