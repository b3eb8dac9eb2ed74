//! A request's quota of the output pool.
//!
//! It is for the choices that a whole answer keeps, and for some *lanes*, each of which runs one choice after another.
//! A request waits only for its first lane, while it holds nothing, and adds more as there is room.

use plimsoll_plan::{Bytes, RequestBudget};
use plimsoll_protocol::KeyId;

use super::prepared::PreparedPrompt;
use crate::budget::{Ask, Cost, spare};
use crate::error::ApiError;
use crate::request::Delivery;
use crate::text::StopStrings;

/// A choice's own fields, in memory and as JSON.
const PER_CHOICE: Bytes = Bytes(512);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OutputNeeds {
    choices: usize,
    /// Whether they are inputs to embed or to score.
    pub pools: bool,
    /// Held until the answer has been written.
    kept: Bytes,
    /// The most that a choice holds besides, while it runs.
    running: Bytes,
    /// The most that one account's instalments can come to, and the same for the choices that give `max_tokens`.
    rest: Bytes,
    given_rest: Bytes,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OutputQuota {
    pub most_lanes: usize,
    /// Whether the choices that give `max_tokens` have all of it in their deposits.
    pub is_prepaid: bool,
    pub rest: Bytes,
    kept: Bytes,
    running: Bytes,
    least_lane: Bytes,
    pool: Bytes,
}

impl OutputNeeds {
    /// `size` is the prompt's own, and `cost` is for one of its choices, with `processors` for its biases and constraint.
    pub(super) fn add(
        &mut self,
        prepared: &PreparedPrompt,
        size: Bytes,
        cost: Cost,
        processors: Bytes,
        delivery: Delivery,
    ) {
        let repeated = prepared.echo.text.len() + prepared.settings.stop_strings.size().min(StopStrings::MAX_BYTES);
        let (whole, samples) = (cost.deposit + PER_CHOICE + Bytes(2 * repeated as u64), prepared.settings.samples);
        let passing = match delivery {
            Delivery::Whole if prepared.settings.opens_with_prompt() => processors,
            Delivery::Whole => processors + RequestBudget::OUTPUT_PER_TOKEN * prepared.prompt.len(),
            Delivery::Deltas | Delivery::Cumulative => whole,
        };
        self.choices += samples;
        self.kept = self.kept + size + Bytes(whole.0 - passing.0) * samples;
        self.running = self.running.max(passing);
        let with =
            |rest: Bytes| if delivery == Delivery::Whole { rest + cost.rest * samples } else { rest.max(cost.rest) };
        self.rest = with(self.rest);
        if !prepared.is_open_ended() {
            self.given_rest = with(self.given_rest);
        }
    }

    /// Adds what is held until the answer has been written.
    pub(super) fn keep(&mut self, size: Bytes) {
        self.kept = self.kept + size;
    }

    pub(super) fn quota(
        self,
        delivery: Delivery,
        plan: &RequestBudget,
        max_sequences: usize,
    ) -> Result<OutputQuota, ApiError> {
        let (Self { choices, mut kept, mut running, rest, given_rest, .. }, pool) = (self, plan.output_bytes);
        // A limit that the user gave is kept, so if the growth pool cannot see it through, it is reserved at the start.
        let is_prepaid = rest > plan.growth_bytes();
        if is_prepaid {
            let part = if delivery == Delivery::Whole { &mut kept } else { &mut running };
            *part = *part + given_rest;
        }
        // No one request may leave a short chat without room.
        let (size, most) = (kept + running, Bytes(pool.0 - pool.0 / 16));
        if size > most {
            let (parameter, what, remedy) = match choices {
                _ if self.pools => ("input", format!("these {choices} inputs"), "send fewer at a time"),
                1 => ("logprobs", "this answer".into(), "ask for fewer logprobs, or fewer tokens"),
                _ => (
                    "n",
                    format!("these {choices} choices"),
                    "stream them, or ask for fewer choices, logprobs or tokens",
                ),
            };
            let problem = format!("{what} can take {size}, but the plan has {most} for one request: {remedy}");
            return Err(ApiError::invalid(parameter, problem));
        }
        // With each lane charged at least this, the pool never holds more lanes than the worker takes.
        let least_lane = Bytes(pool.0.div_ceil(plan.max_open as u64));
        // Half is left for others.
        let for_lanes = (most.0 - kept.0).min(pool.0 / 2);
        let most_lanes = ((for_lanes / running.max(least_lane).0) as usize).clamp(1, choices.min(max_sequences));
        Ok(OutputQuota { most_lanes, is_prepaid, rest, kept, running, least_lane, pool })
    }
}

impl OutputQuota {
    pub(super) fn size(&self, lanes: usize) -> Bytes {
        if lanes == 0 { Bytes(0) } else { (self.kept + self.running * lanes).max(self.least_lane * lanes) }
    }

    /// What it takes to go from `held` lanes to `lanes`. Further lanes take no more than they leave free.
    pub(super) fn ask(&self, key: KeyId, held: usize, lanes: usize) -> Ask {
        let size = self.size(lanes);
        Ask::bytes(key, size - self.size(held)).leaving(spare(size, self.pool).max(size - self.size(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAN: RequestBudget = RequestBudget {
        max_open: 1024,
        max_body_bytes: Bytes(0),
        queue_bytes: Bytes(0),
        text_bytes: Bytes(0),
        output_bytes: Bytes::mib(32),
    };

    /// Its most lanes, and its size with them all.
    fn quota(needs: OutputNeeds) -> Option<(usize, Bytes)> {
        needs.quota(Delivery::Whole, &PLAN, 64).ok().map(|quota| (quota.most_lanes, quota.size(quota.most_lanes)))
    }

    #[test]
    fn lanes_are_bounded_by_the_choices_the_sequences_and_half_the_pool() {
        let quota = |choices, kept, running| quota(OutputNeeds { choices, kept, running, ..OutputNeeds::default() });
        assert_eq!(quota(3, Bytes(0), Bytes(1)), Some((3, Bytes::kib(96))));
        assert_eq!(quota(9000, Bytes(0), Bytes(1)), Some((64, Bytes::mib(2))));
        assert_eq!(quota(9000, Bytes(0), Bytes::mib(4)), Some((4, Bytes::mib(16))));
        assert_eq!(quota(9000, Bytes::mib(25), Bytes::mib(4)), Some((1, Bytes::mib(29))));
        assert_eq!(quota(9000, Bytes::mib(27), Bytes::mib(4)), None);
    }

    #[test]
    fn only_a_given_limit_that_the_growth_pool_cannot_hold_is_reserved_at_the_start() {
        let size = |rest, given_rest| {
            let (rest, given_rest) = (Bytes::mib(rest), Bytes::mib(given_rest));
            quota(OutputNeeds { choices: 1, kept: Bytes::mib(1), rest, given_rest, ..OutputNeeds::default() })
                .map(|quota| quota.1)
        };
        assert_eq!([size(16, 16), size(17, 17), size(99, 0)], [1, 18, 1].map(|mib| Some(Bytes::mib(mib))));
        assert_eq!(size(30, 30), None);
    }
}
