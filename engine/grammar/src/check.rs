//! Tries a constraint out before it is accepted.

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use plimsoll_plan::GuideBudget;
use plimsoll_protocol::{Constraint, RequestId};

use crate::messages::Setup;
use crate::process::{Process, THIS_PROGRAM};
use crate::{Rejection, Vocabulary};

/// Far more than the largest schemas in use take.
const COMPILE_WITHIN: Duration = Duration::from_secs(2);

/// Refuses a constraint that is invalid or too costly. It blocks, and this program must be `plimsoll`.
pub fn check(constraint: &Constraint) -> Result<(), Rejection> {
    static CHECKER: LazyLock<Checker> = LazyLock::new(|| Checker::new(THIS_PROGRAM.into()));
    CHECKER.check(constraint)
}

/// Checks one constraint at a time, which is what the plan has memory for.
pub struct Checker(Mutex<Process>);

impl Checker {
    /// One whose child is `PROGRAM guide`.
    pub fn new(program: PathBuf) -> Self {
        let setup = Setup { vocabulary: Vocabulary::Bytes, heap: GuideBudget::TRIAL };
        Self(Mutex::new(Process::new(program, setup, COMPILE_WITHIN)))
    }

    /// Compiles `constraint`, and computes its first mask.
    pub fn check(&self, constraint: &Constraint) -> Result<(), Rejection> {
        constraint.check().map_err(|refusal| Rejection::Invalid(refusal.to_string()))?;
        let mut process = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Each trial replaces the one before.
        process.allowed(RequestId(0), constraint, &[]).map(drop)
    }
}
