//! The memory that one choice holds, as it grows and until its client has read it.
//!
//! Few answers run to their `max_tokens`, so a choice starts with a deposit and pays for the rest by instalments. With
//! no room for one it is paused, and waits for either that or all that it can come to: those who grow cannot deadlock.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_plan::{Bytes, RequestBudget, Tokens};
use plimsoll_protocol::{Generation, KeyId};

use super::{Ask, Budget, Pool, Reservation};
use crate::error::ApiError;
use crate::request::Delivery;

/// The tokens that are paid for at a time.
const INSTALMENT: usize = 256;
/// A stream with this many tokens unsent is paused.
const WINDOW: usize = 128;

/// What an answer that holds `total` of `pool` leaves free of it, so that the smaller one is, the later it must wait.
pub(crate) fn spare(total: Bytes, pool: Bytes) -> Bytes {
    (total * 8).min(Bytes(pool.0 / 8)).min(Bytes(pool.0.saturating_sub(total.0) / 2))
}

/// What a choice can take.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    /// What must be reserved before it starts.
    pub deposit: Bytes,
    /// What it has paid by instalments if it runs to its limit.
    pub rest: Bytes,
    per_token: Bytes,
    max_tokens: usize,
    is_streamed: bool,
}

impl Cost {
    pub(crate) fn of(generation: &Generation, delivery: Delivery) -> Self {
        let logprobs =
            RequestBudget::OUTPUT_PER_LOGPROB * generation.logprobs.map_or(0, |alternatives| 1 + alternatives);
        let (plain, Tokens(max_tokens)) = (RequestBudget::OUTPUT_PER_TOKEN, generation.max_tokens);
        // Log probabilities are gone once they are sent, but a token is kept in case the worker dies.
        let (per_token, unsent) = match delivery {
            Delivery::Deltas => (plain, logprobs * max_tokens.min(WINDOW)),
            Delivery::Whole | Delivery::Cumulative => (plain + logprobs, Bytes(0)),
        };
        let per_prompt_token = if generation.score_prompt { plain + logprobs } else { plain };
        let prompt = per_prompt_token * generation.prompt.len() + generation.logits_processor_bytes();
        Self {
            deposit: prompt + per_token * max_tokens.min(INSTALMENT) + unsent,
            rest: per_token * max_tokens.saturating_sub(INSTALMENT),
            per_token,
            max_tokens,
            is_streamed: delivery != Delivery::Whole,
        }
    }
}

/// One choice's payments.
pub(crate) struct OutputReservation {
    /// Whether the user gave no `max_tokens`.
    pub is_open_ended: bool,
    pub account: Arc<Account>,
    cost: Cost,
    /// Of the tokens that it has yet to generate.
    paid_for: usize,
    unpaid: usize,
}

impl OutputReservation {
    pub(crate) fn new(cost: Cost, is_open_ended: bool, is_prepaid: bool, account: Arc<Account>) -> Self {
        let paid_for = if is_prepaid { cost.max_tokens } else { cost.max_tokens.min(INSTALMENT) };
        Self { is_open_ended, account, cost, paid_for, unpaid: cost.max_tokens - paid_for }
    }

    /// Accounts for a token, which makes `unsent` that wait. If it must now pause, returns what it owes before it goes on.
    pub(crate) fn spend_token(&mut self, unsent: usize) -> Option<Bytes> {
        self.paid_for -= 1;
        if self.paid_for == 0 && self.unpaid > 0 {
            self.paid_for = self.unpaid.min(INSTALMENT);
            self.unpaid -= self.paid_for;
            let instalment = self.cost.per_token * self.paid_for;
            if !self.account.try_pay(instalment) {
                return Some(instalment);
            }
        }
        (self.cost.is_streamed && unsent >= WINDOW).then_some(Bytes(0))
    }
}

/// The instalments that are freed together: those of one choice of a stream, or of all the choices of a whole answer.
pub(crate) struct Account {
    key: KeyId,
    output: Pool,
    growth: Pool,
    /// The most that its request holds besides.
    deposits: Bytes,
    /// The most that its instalments can come to.
    rest: Bytes,
    balance: Mutex<Balance>,
    /// Its choices wait one at a time, so that it takes from the growth pool only once.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Balance {
    held: Vec<Reservation>,
    from_output: Bytes,
    has_had_growth: bool,
    unspent: Bytes,
}

impl Account {
    pub(crate) fn new(budget: &Budget, key: KeyId, deposits: Bytes, rest: Bytes) -> Arc<Self> {
        let (output, growth) = (budget.output.clone(), budget.growth.clone());
        Arc::new(Self {
            key,
            output,
            growth,
            deposits,
            rest,
            balance: Mutex::default(),
            turn: tokio::sync::Mutex::new(()),
        })
    }

    fn balance(&self) -> MutexGuard<'_, Balance> {
        self.balance.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, balance: &Balance, size: Bytes) -> Ask {
        Ask::bytes(self.key, size).leaving(spare(self.deposits + balance.from_output + size, self.output.size()))
    }

    fn try_pay(&self, size: Bytes) -> bool {
        let mut balance = self.balance();
        if balance.unspent >= size {
            balance.unspent = balance.unspent - size;
            return true;
        }
        self.output.take(self.ask(&balance, size)).map(|taken| balance.add_output(taken, size)).is_some()
    }

    /// Waits until `size` is paid. Returns `false` if the plan could not hold that much even for this answer alone.
    pub(crate) async fn pay(&self, size: Bytes) -> Result<bool, ApiError> {
        let _turn = self.turn.lock().await;
        while !self.try_pay(size) {
            let (ask, from_output, has_had_growth) = {
                let balance = self.balance();
                (self.ask(&balance, size), balance.from_output, balance.has_had_growth)
            };
            // Others may be waiting for its part of the growth pool, so it cannot wait for them.
            if has_had_growth {
                let pool = self.output.size();
                // Even alone, it would have to leave up to a quarter free.
                let is_alone_too_large = (self.deposits + from_output + size) * 4 > pool * 3;
                let full = format!("this answer has no max_tokens, and others fill the {pool} that it could grow into");
                return if is_alone_too_large { Ok(false) } else { Err(ApiError::Overloaded(full)) };
            }
            let rest = (self.rest - from_output).min(self.growth.size());
            tokio::select! {
                biased;
                taken = self.output.wait_for(ask) => {
                    self.balance().add_output(taken, size);
                    break;
                }
                taken = self.growth.wait_for(Ask::bytes(self.key, rest)) => {
                    let mut balance = self.balance();
                    balance.held.push(taken);
                    (balance.unspent, balance.has_had_growth) = (rest, true);
                }
            }
        }
        Ok(true)
    }
}

impl Balance {
    fn add_output(&mut self, taken: Reservation, size: Bytes) {
        self.held.push(taken);
        self.from_output = self.from_output + size;
    }
}
