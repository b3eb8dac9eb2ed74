//! A request that is known to be valid, and the room that it needs.
//!
//! A request takes all of its room from the output pool at once, so it never waits while it holds any. The room is
//! for some *lanes*, each of which runs one choice after another, and for the choices that a whole answer keeps.

use std::sync::Arc;

use plimsoll_plan::{Bytes, RequestBudget};

use super::job::Job;
use super::trial::Trial;
use crate::budget::Reservation;
use crate::error::ApiError;
use crate::request::{Delivery, MAX_CHOICES, Request};
use crate::text::StopStrings;
use crate::worker::Link;

/// A choice's own fields, in memory and as JSON.
const PER_CHOICE: Bytes = Bytes(512);

pub(crate) struct Order {
    pub(super) jobs: Vec<Arc<Job>>,
    pub(super) delivery: Delivery,
    pub(super) room: Room,
    /// Pays for the jobs until there is room.
    pub(super) queued: Vec<Reservation>,
    trials: Vec<Trial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Room {
    pub size: Bytes,
    pub lanes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Needs {
    choices: usize,
    /// Held until the answer has been written.
    kept: Bytes,
    /// The most that a choice holds besides, while it runs.
    running: Bytes,
}

impl Order {
    pub(crate) fn prepare(request: Request, link: &Link) -> Result<Self, ApiError> {
        let (plan, budget, model) = (link.plan(), &link.budget, &*link.model);
        let choices = request.prompts.iter().fold(0, |sum, (_, settings)| settings.samples.saturating_add(sum));
        if choices > MAX_CHOICES {
            let problem = format!("n for each prompt makes {choices} choices, but the limit is {MAX_CHOICES}");
            return Err(ApiError::invalid("n", problem));
        }

        let (mut jobs, mut queued, mut trials) = (Vec::<Arc<Job>>::new(), Vec::new(), Vec::new());
        let (mut needs, mut held) = (Needs { choices, ..Needs::default() }, Bytes(0));
        for (prompt, settings) in request.prompts {
            let is_shared = jobs.last().is_some_and(|last| Arc::ptr_eq(&last.settings, &settings));
            let job = Job::new(&prompt, settings, model, &plan.limits, budget.text.size())?;
            let size = job.size() + if is_shared { Bytes(0) } else { job.settings.size() };
            held = held + size;
            if !jobs.is_empty() && held + plan.requests.max_body_bytes > budget.queue.size() {
                let problem = format!("the first {} prompts take {held}, which fills the queue", jobs.len() + 1);
                return Err(ApiError::invalid("prompt", format!("{problem}: send fewer at a time")));
            }
            queued.push(budget.queue.take(size)?);
            let generation = job.generation(0, model);
            let deposit = job.allowance(&generation, budget.output.size())?.deposit;
            needs.add(&job, size, deposit, generation.steering_bytes(), request.delivery);
            if !is_shared {
                trials.extend(Trial::of(&job.settings));
            }
            jobs.push(Arc::new(job));
        }
        let room = needs.room(budget.output.size(), plan.requests.max_open, plan.limits.max_sequences)?;
        Ok(Self { jobs, delivery: request.delivery, room, queued, trials })
    }

    /// Refuses it if one of its constraints is invalid or too costly.
    pub(crate) async fn try_constraints(&mut self) -> Result<(), ApiError> {
        for trial in std::mem::take(&mut self.trials) {
            trial.run().await?;
        }
        Ok(())
    }
}

impl Needs {
    /// `size` is the job's own, and `deposit` is for one of its choices, with `steering` for its biases and constraint.
    fn add(&mut self, job: &Job, size: Bytes, deposit: Bytes, steering: Bytes, delivery: Delivery) {
        let repeated = job.echo.text.len() + job.settings.stop_strings.size().min(StopStrings::MAX_BYTES);
        let whole = deposit + PER_CHOICE + Bytes(2 * repeated as u64);
        let passing = match delivery {
            Delivery::Whole if job.settings.opens_with_prompt() => steering,
            Delivery::Whole => steering + RequestBudget::OUTPUT_PER_TOKEN * job.prompt.len(),
            Delivery::Pieces | Delivery::Cumulative => whole,
        };
        self.kept = self.kept + size + Bytes(whole.0 - passing.0) * job.settings.samples;
        self.running = self.running.max(passing);
    }

    fn room(self, pool: Bytes, max_open: usize, max_sequences: usize) -> Result<Room, ApiError> {
        let Self { choices, kept, running } = self;
        if choices > 1 && kept + running > pool {
            let problem = format!(
                "these {choices} choices can take {}, but the plan has {pool} for answers: stream them, or ask for \
                 fewer choices, logprobs or tokens",
                kept + running
            );
            return Err(ApiError::invalid("n", problem));
        }
        // With each lane charged at least this, the pool never holds more lanes than the worker takes.
        let least = pool.0.div_ceil(max_open as u64);
        // Half is left for others.
        let spare = pool.0.saturating_sub(kept.0).min(pool.0 / 2);
        let lanes = ((spare / running.0.max(least)) as usize).clamp(1, choices.min(max_sequences));
        Ok(Room { size: (kept + running * lanes).max(Bytes(least) * lanes), lanes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(choices: usize, kept: Bytes, running: Bytes) -> Result<Room, ApiError> {
        Needs { choices, kept, running }.room(Bytes::mib(32), 1024, 64)
    }

    #[test]
    fn lanes_are_bounded_by_the_choices_the_sequences_and_half_the_pool() {
        assert_eq!(room(3, Bytes(0), Bytes(1)), Ok(Room { size: Bytes::kib(96), lanes: 3 }));
        assert_eq!(room(9000, Bytes(0), Bytes(1)), Ok(Room { size: Bytes::mib(2), lanes: 64 }));
        assert_eq!(room(9000, Bytes(0), Bytes::mib(4)), Ok(Room { size: Bytes::mib(16), lanes: 4 }));
        assert_eq!(room(9000, Bytes::mib(27), Bytes::mib(4)), Ok(Room { size: Bytes::mib(31), lanes: 1 }));
        assert!(room(9000, Bytes::mib(29), Bytes::mib(4)).is_err());
    }
}
