//! The memory that one answer may hold, if its client reads none of it.

use std::sync::{Arc, Mutex, PoisonError};

use plimsoll_plan::{Bytes, RequestBudget, Tokens};
use plimsoll_protocol::Generation;

use crate::budget::{Pool, Reservation};
use crate::error::ApiError;

/// An answer with no limit of its own is paid for this many tokens at a time.
const INSTALMENT: usize = 256;

/// A request that gives `max_tokens` has all of it reserved before it starts. One that does not may run to the end of
/// the context, but seldom does: reserving all that would leave room for few. It pays by instalments.
pub(crate) struct Allowance {
    /// What must be reserved before it starts.
    pub deposit: Bytes,
    is_open_ended: bool,
    per_token: Bytes,
    tokens_paid_for: usize,
    held: Holdings,
}

/// What has been reserved. It is freed when the request has left the worker and its answer has been written.
pub(crate) type Holdings = Arc<Mutex<Vec<Reservation>>>;

impl Allowance {
    /// Refuses a request whose deposit can never fit `budget`.
    pub(crate) fn new(generation: &Generation, is_open_ended: bool, budget: Bytes) -> Result<Self, ApiError> {
        let logprobs = generation.logprobs.map_or(0, |alternatives| 1 + alternatives);
        let per_token = RequestBudget::OUTPUT_PER_TOKEN + RequestBudget::OUTPUT_PER_LOGPROB * logprobs;
        let per_prompt_token = if generation.score_prompt { per_token } else { RequestBudget::OUTPUT_PER_TOKEN };
        let Tokens(most) = generation.max_tokens;
        let tokens_paid_for = if is_open_ended { most.min(INSTALMENT) } else { most };
        let deposit =
            per_prompt_token * generation.prompt.len() + per_token * tokens_paid_for + generation.steering_bytes();
        if deposit > budget {
            let problem = format!(
                "with {logprobs} log probabilities a token, this answer can take {deposit}, but the plan has {budget} \
                 for answers: ask for fewer logprobs, or fewer tokens"
            );
            return Err(ApiError::invalid("logprobs", problem));
        }
        Ok(Self { deposit, is_open_ended, per_token, tokens_paid_for, held: Holdings::default() })
    }

    /// Whether the user gave no `max_tokens`.
    pub(crate) fn is_open_ended(&self) -> bool {
        self.is_open_ended
    }

    /// What it takes as it grows.
    pub(crate) fn holdings(&self) -> Holdings {
        Arc::clone(&self.held)
    }

    fn hold(&self, reservation: Reservation) {
        self.held.lock().unwrap_or_else(PoisonError::into_inner).push(reservation);
    }

    /// Accounts for one more token of output. The worker cannot wait, so with no room in `growth` the answer ends.
    pub(crate) fn spend_token(&mut self, growth: &Pool) -> Result<(), ApiError> {
        if self.tokens_paid_for == 0 {
            let full = format!("answers with no max_tokens fill the {} that the plan has for them", growth.size());
            self.hold(growth.take(self.per_token * INSTALMENT).map_err(|_| ApiError::Overloaded(full))?);
            self.tokens_paid_for = INSTALMENT;
        }
        self.tokens_paid_for -= 1;
        Ok(())
    }
}
