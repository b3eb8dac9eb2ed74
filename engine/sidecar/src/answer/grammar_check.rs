//! Checks a request's constraints. One can take seconds, so they wait for their turn without a thread or the text
//! pool, and never have more than one of the text threads between them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_grammar::{Coverage, Rejection};
use plimsoll_protocol::KeyId;
use sha2::{Digest, Sha256};

use crate::budget::{Budget, offload};
use crate::error::ApiError;
use crate::request::{Settings, Structure};

const MAX_REMEMBERED: usize = 1024;

/// The digests of the last constraints to pass. Clients send the same few again and again, and those wait for nobody.
static PASSED: Mutex<VecDeque<([u8; 32], Coverage)>> = Mutex::new(VecDeque::new());

fn passed() -> MutexGuard<'static, VecDeque<([u8; 32], Coverage)>> {
    PASSED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct GrammarCheck {
    settings: Arc<Settings>,
    key: KeyId,
    size: usize,
    digest: [u8; 32],
}

impl GrammarCheck {
    /// That of the constraint in `settings`, if there is one.
    pub(super) fn of(settings: &Arc<Settings>, key: KeyId) -> Option<Self> {
        let constraint = &settings.structure.as_ref()?.constraint;
        // With the key in it, the time that a check takes says nothing of another key's constraints.
        let json = serde_json::to_vec(&(key, constraint)).expect("it has no map");
        let digest = Sha256::digest(json).into();
        Some(Self { settings: Arc::clone(settings), key, size: constraint.size(), digest })
    }

    /// A turn is for one constraint: a request with many goes to the back after each.
    pub(super) async fn run(self, budget: &Budget) -> Result<(), ApiError> {
        if self.has_passed() {
            return Ok(());
        }
        let turn = budget.grammar_check_turn(self.key, self.size).await;
        let task = move || {
            // The work goes on if the client leaves, so it holds the turn itself.
            let _turn = turn;
            // It may have passed in another request while this one waited.
            if let Some(structure) = self.settings.structure.as_ref().filter(|_| !self.has_passed()) {
                let coverage = compile(structure)?;
                _ = self.settings.coverage.set(coverage);
                let mut passed = passed();
                passed.truncate(MAX_REMEMBERED - 1);
                passed.push_front((self.digest, coverage));
            }
            Ok(())
        };
        offload(task).await?
    }

    /// If so, its settings get their coverage.
    fn has_passed(&self) -> bool {
        let known = passed().iter().find(|(digest, _)| *digest == self.digest).map(|&(_, coverage)| coverage);
        known.inspect(|&coverage| _ = self.settings.coverage.set(coverage)).is_some()
    }
}

fn compile(Structure { parameter, constraint }: &Structure) -> Result<Coverage, ApiError> {
    plimsoll_grammar::check(constraint).map_err(|rejection| match rejection {
        Rejection::Invalid(problem) => ApiError::invalid(parameter, format!("{parameter}: {problem}")),
        Rejection::Unavailable(_) => ApiError::NotReady(rejection.to_string()),
    })
}
