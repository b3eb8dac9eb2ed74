//! Tries a constraint out before it is accepted.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use plimsoll_plan::GuideBudget;
use plimsoll_protocol::{Constraint, RequestId};

use crate::Rejection;
use crate::messages::Setup;
use crate::process::Process;
use crate::vocabulary::Vocabulary;

/// Far more than the largest schemas in use take.
const COMPILE_WITHIN: Duration = Duration::from_secs(2);

/// It tries one constraint at a time, which is what the plan has memory for.
static TRIALS: Mutex<Process> =
    Mutex::new(Process::new(Setup { vocabulary: Vocabulary::Bytes, heap: GuideBudget::TRIAL }, COMPILE_WITHIN));

/// Refuses a constraint that is invalid or too costly, by compiling it and computing its first mask.
/// It blocks, and this program must be `plimsoll`.
pub fn check(constraint: &Constraint) -> Result<(), Rejection> {
    constraint.check().map_err(|refusal| Rejection::Invalid(refusal.to_string()))?;
    // Each trial replaces the one before.
    TRIALS.lock().unwrap_or_else(PoisonError::into_inner).allowed(RequestId(0), constraint, &[]).map(drop)
}
