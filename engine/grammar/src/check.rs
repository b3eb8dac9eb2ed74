//! Checks a constraint before it is accepted.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use plimsoll_protocol::Constraint;

use crate::messages::Setup;
use crate::process::Process;
use crate::{Cause, Deaths, Rejection};

/// Far more than the largest schemas in use take.
const COMPILE_WITHIN: Duration = Duration::from_secs(2);

static DEATHS: LazyLock<Deaths> = LazyLock::new(Deaths::default);
/// It checks one constraint at a time, which is what the plan has memory for.
static CHECKER: LazyLock<Mutex<Process>> =
    LazyLock::new(|| Mutex::new(Process::new(Setup::for_checks(), COMPILE_WITHIN, DEATHS.clone())));

/// Refuses a constraint that is invalid or too costly. It blocks, and this program must be `plimsoll`.
pub fn check(constraint: &Constraint) -> Result<(), Rejection> {
    constraint.check().map_err(|refusal| Rejection::Invalid(refusal.to_string()))?;
    CHECKER.lock().unwrap_or_else(PoisonError::into_inner).check(constraint)
}

/// The cause of each death of [`check`]'s process since the last call. It does not wait for a check.
pub fn take_check_deaths() -> impl Iterator<Item = Cause> {
    if let Ok(mut process) = CHECKER.try_lock() {
        process.reap();
    }
    DEATHS.take()
}
