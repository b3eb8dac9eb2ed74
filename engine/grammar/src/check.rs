//! Checks a constraint before it is accepted, and finished output against its schema.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;

use plimsoll_protocol::Constraint;
use serde::{Deserialize, Serialize};

use crate::messages::Setup;
use crate::process::Process;
use crate::{Cause, Deaths, Rejection};

/// Far more than the largest schemas in use take.
const COMPILE_WITHIN: Duration = Duration::from_secs(2);

static DEATHS: LazyLock<Deaths> = LazyLock::new(Deaths::default);
/// It checks one constraint at a time, which is what the plan has memory for.
static CHECKER: LazyLock<Mutex<Process>> =
    LazyLock::new(|| Mutex::new(Process::new(Setup::for_checks(), COMPILE_WITHIN, DEATHS.clone())));

/// How much of a constraint its masks enforce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coverage {
    /// All of it.
    Exact,
    /// They also allow some JSON that a schema does not, so finished output must pass [`validate`].
    Approximate,
}

/// Refuses a constraint that is invalid or too costly. It blocks, and this program must be `plimsoll`.
pub fn check(constraint: &Constraint) -> Result<Coverage, Rejection> {
    constraint.check().map_err(|refusal| Rejection::Invalid(refusal.to_string()))?;
    CHECKER.lock().unwrap_or_else(PoisonError::into_inner).check(constraint)
}

/// Says how `json` fails to match `schema`, if it does. It runs where [`check`] does, within the same limits.
pub fn validate(schema: &str, json: &str) -> Result<Option<String>, Rejection> {
    CHECKER.lock().unwrap_or_else(PoisonError::into_inner).validate(schema, json)
}

/// The cause of each death of [`check`]'s process since the last call. It does not wait for a check.
pub fn take_check_deaths() -> impl Iterator<Item = Cause> {
    if let Ok(mut process) = CHECKER.try_lock() {
        process.reap();
    }
    DEATHS.take()
}
