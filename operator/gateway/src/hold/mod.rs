//! Holds a request while its model has no replica to take it, and tells the operator so.

pub(crate) mod key;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use plimsoll_api::HeldRequests;
use tokio::time::{Instant, timeout, timeout_at};

use crate::directory::model::ModelState;
use crate::error::Error;
use crate::{Gateway, lock};

/// A replica's rest ends, or its report changes, with no word from the cluster.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// How many requests wait, and the bytes of their bodies.
#[derive(Default)]
pub(crate) struct HoldQueue(Mutex<(usize, usize)>);

struct Slot<'a> {
    gateway: &'a Gateway,
    queue: &'a HoldQueue,
    bytes: usize,
}

impl HoldQueue {
    pub fn count(&self) -> usize {
        lock(&self.0).0
    }

    fn enter<'a>(&'a self, gateway: &'a Gateway, model: &ModelState, bytes: usize) -> Result<Slot<'a>, Error> {
        let (most, most_bytes) = (gateway.settings.max_held, gateway.settings.max_held_bytes);
        let (count, taken) = &mut *lock(&self.0);
        if *count >= most.get() || *taken + bytes > most_bytes.as_usize() {
            let full = format!("the gateway holds at most {most} requests or {most_bytes} for it");
            return Err(Error::Overloaded(format!("{} has no ready replica, and {full}", model.id)));
        }
        (*count, *taken) = (*count + 1, *taken + bytes);
        gateway.held_changed.notify_one();
        Ok(Slot { gateway, queue: self, bytes })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let (count, taken) = &mut *lock(&self.queue.0);
        (*count, *taken) = (*count - 1, *taken - self.bytes);
        self.gateway.held_changed.notify_one();
    }
}

/// Waits for `model`, until any of `sides` has a usable replica. Only a request with the model's key is counted as demand meanwhile.
pub(crate) async fn hold(
    gateway: &Gateway,
    (model, sides): (&ModelState, &[Arc<ModelState>]),
    headers: &http::HeaderMap,
    bytes: usize,
    deadline: Instant,
) -> Result<(), Error> {
    let wait_in_turn = async {
        if model.listing()?.key.is_some() {
            plimsoll_http::presented_keys(headers).next().ok_or_else(|| Error::WrongKey(model.id.clone()))?;
            let _slot = model.unchecked.enter(gateway, model, bytes)?;
            key::check(gateway, model, headers).await?;
        }
        let _slot = model.held.enter(gateway, model, bytes)?;
        std::future::pending().await
    };
    tokio::select! {
        refused = wait_in_turn => refused,
        outcome = timeout_at(deadline, a_replica_is_usable(model, sides)) => outcome.unwrap_or_else(|_| {
            let (seconds, state) = (gateway.settings.hold_seconds, &model.listing()?.state);
            Err(Error::NotReady(format!("{} has had no ready replica for {seconds} s. {state}", model.id)))
        }),
    }
}

/// Also returns if `model` is deleted while another side is left to wait for.
async fn a_replica_is_usable(model: &ModelState, sides: &[Arc<ModelState>]) -> Result<(), Error> {
    let mut view = model.view.subscribe();
    while sides.iter().all(|side| side.usable_replicas().is_empty()) {
        if let Err(gone) = model.listing() {
            return if sides.iter().any(|side| side.listing().is_ok()) { Ok(()) } else { Err(gone) };
        }
        let patience = if sides.len() == 1 && view.borrow().replicas.is_empty() { Duration::MAX } else { LOOK_EVERY };
        _ = timeout(patience, view.changed()).await;
    }
    Ok(())
}

impl Gateway {
    /// Until when a request that begins to wait now may do so.
    pub(crate) fn hold_deadline(&self) -> Instant {
        Instant::now() + Duration::from_secs(self.settings.hold_seconds.into())
    }

    /// What the operator needs to know: which models are waited for, and whose keys need a checker.
    pub fn held_requests(&self) -> HeldRequests {
        let mut held = HeldRequests::default();
        for model in self.directory.all() {
            if let count @ 1.. = model.held.count() {
                held.counts.insert(model.id.to_string(), count.try_into().unwrap_or(u32::MAX));
            }
            if let Some(time) = lock(&model.checker_asked).filter(|_| model.unchecked.count() > 0) {
                held.key_checks.insert(model.id.to_string(), Time(time));
            }
        }
        held
    }
}
