//! A request that is known to be valid.

use std::sync::Arc;

use plimsoll_plan::Bytes;

use super::job::Job;
use super::room::{Needs, Room};
use super::trial::Trial;
use crate::budget::{Cost, Reservation};
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::Serving;
use crate::request::{Delivery, MAX_CHOICES, Request};

pub(crate) struct Order {
    pub(super) jobs: Vec<Arc<Job>>,
    pub(super) delivery: Delivery,
    pub(super) room: Room,
    /// Pays for the jobs until there is room.
    pub(super) queued: Vec<Reservation>,
    trials: Vec<Trial>,
}

impl Order {
    pub(crate) fn prepare(request: Request, key: &KeyName, serving: &Serving) -> Result<Self, ApiError> {
        let (plan, budget, model) = (serving.plan(), &serving.budget, &*serving.model);
        let choices = request.prompts.iter().fold(0, |sum, (_, settings)| settings.samples.saturating_add(sum));
        if choices > MAX_CHOICES {
            let problem = format!("n for each prompt makes {choices} choices, but the limit is {MAX_CHOICES}");
            return Err(ApiError::invalid("n", problem));
        }

        let (mut jobs, mut queued, mut trials) = (Vec::<Arc<Job>>::new(), Vec::new(), Vec::new());
        let (mut needs, mut held) = (Needs::default(), Bytes(0));
        for (prompt, settings) in request.prompts {
            let is_shared = jobs.last().is_some_and(|last| Arc::ptr_eq(&last.settings, &settings));
            let job = Job::new(&prompt, settings, key, model, &plan.limits, budget.text.size())?;
            let size = job.size() + if is_shared { Bytes(0) } else { job.settings.size() };
            held = held + size;
            if !jobs.is_empty() && held + plan.requests.max_body_bytes > budget.queue.most_for(key.id()) {
                let problem = format!("the first {} prompts take {held}, which fills the queue", jobs.len() + 1);
                return Err(ApiError::invalid("prompt", format!("{problem}: send fewer at a time")));
            }
            queued.push(budget.enqueue(key.id(), size)?);
            let generation = job.generation(0, model);
            let cost = Cost::of(&generation, request.delivery);
            needs.add(&job, size, cost, generation.steering_bytes(), request.delivery);
            if !is_shared {
                trials.extend(Trial::of(&job.settings, key.id()));
            }
            jobs.push(Arc::new(job));
        }
        let room = needs.room(request.delivery, &plan.requests, plan.limits.max_sequences)?;
        Ok(Self { jobs, delivery: request.delivery, room, queued, trials })
    }

    /// Refuses it if one of its constraints is invalid or too costly.
    pub(crate) async fn try_constraints(&mut self, serving: &Serving) -> Result<(), ApiError> {
        for trial in std::mem::take(&mut self.trials) {
            trial.run(&serving.budget).await?;
        }
        Ok(())
    }
}
