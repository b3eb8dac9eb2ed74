//! A ledger that tasks can wait on.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_plan::Bytes;
use plimsoll_protocol::KeyId;
use tokio::sync::oneshot;

use super::ledger::{Ask, Grant, Ledger, Place};

type Waker = oneshot::Sender<Reservation>;

#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<Ledger<Waker>>>);

/// What has been taken from a pool, until it is dropped.
pub(crate) struct Reservation(Pool, Grant);

/// A place in line, until it is dropped.
struct Waiting<'a>(&'a Pool, Place);

impl Pool {
    fn ledger(&self) -> MutexGuard<'_, Ledger<Waker>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn size(&self) -> Bytes {
        Bytes(self.ledger().size)
    }

    /// What `key` can always take of it, when nothing else is held.
    pub(crate) fn most_for(&self, key: KeyId) -> Bytes {
        Bytes(self.ledger().most_for(key))
    }

    pub(super) fn held_by(&self, key: KeyId) -> u64 {
        self.ledger().held_by(key)
    }

    pub(super) fn resize(&self, size: u64) {
        self.change(|ledger| ledger.size = size);
    }

    /// Takes what is asked for, if it can have that now.
    pub(crate) fn take(&self, ask: Ask) -> Option<Reservation> {
        let grant = self.ledger().take(ask)?;
        Some(Reservation(self.clone(), grant))
    }

    /// Takes what is asked for, or the whole pool if that is less, when its turn comes.
    pub(crate) async fn wait_for(&self, ask: Ask) -> Reservation {
        let (waker, granted) = oneshot::channel();
        let _waiting = Waiting(self, self.change(|ledger| ledger.wait(ask, waker)));
        granted.await.expect("a waiter stays in line until it is served or dropped")
    }

    /// Makes a change, and serves those that can then be served.
    fn change<T>(&self, change: impl FnOnce(&mut Ledger<Waker>) -> T) -> T {
        let mut ledger = self.ledger();
        let outcome = change(&mut ledger);
        let served = Vec::from_iter(std::iter::from_fn(|| ledger.serve()));
        // A waiter that has just left gives its reservation straight back.
        drop(ledger);
        served.into_iter().for_each(|(waker, grant)| _ = waker.send(Reservation(self.clone(), grant)));
        outcome
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.change(|ledger| ledger.release(self.1));
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.change(|ledger| ledger.leave(self.1));
    }
}
