//! Tries a request's constraints out. One can take seconds, so they wait for their turn without a thread or the text
//! pool, and never have more than one of the text threads between them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_grammar::Rejection;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::dialect::json;
use crate::error::{ApiError, offload};
use crate::request::{Settings, Structure};

const MAX_REMEMBERED: usize = 1024;

/// First come, first served, and for one constraint: a request with many goes to the back after each.
static TURN: Semaphore = Semaphore::const_new(1);
/// The digests of the last constraints to pass. Clients send the same few again and again, and those wait for nobody.
static PASSED: Mutex<VecDeque<[u8; 32]>> = Mutex::new(VecDeque::new());

fn passed() -> MutexGuard<'static, VecDeque<[u8; 32]>> {
    PASSED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Trial {
    settings: Arc<Settings>,
    digest: [u8; 32],
}

impl Trial {
    /// That of the constraint in `settings`, if there is one.
    pub(super) fn of(settings: &Arc<Settings>) -> Option<Self> {
        let digest = Sha256::digest(json::write(&settings.structure.as_ref()?.constraint)).into();
        Some(Self { settings: Arc::clone(settings), digest })
    }

    pub(super) async fn run(self) -> Result<(), ApiError> {
        if passed().contains(&self.digest) {
            return Ok(());
        }
        let turn = TURN.acquire().await.map_err(|closed| ApiError::Internal(closed.to_string()))?;
        let work = move || {
            // The work goes on if the client leaves, so it holds the turn itself.
            let _turn = turn;
            // It may have passed in another request while this one waited.
            if !passed().contains(&self.digest) {
                self.settings.structure.iter().try_for_each(compile)?;
                let mut passed = passed();
                passed.truncate(MAX_REMEMBERED - 1);
                passed.push_front(self.digest);
            }
            Ok(())
        };
        offload(work).await?
    }
}

fn compile(Structure { parameter, constraint }: &Structure) -> Result<(), ApiError> {
    plimsoll_grammar::check(constraint).map_err(|rejection| match rejection {
        Rejection::Invalid(problem) => ApiError::invalid(parameter, format!("{parameter}: {problem}")),
        Rejection::Unavailable(_) => ApiError::NotReady(rejection.to_string()),
    })
}
