//! A request that is known to be valid.

use std::sync::Arc;

use plimsoll_plan::{Bytes, RequestBudget};

use super::grammar_check::GrammarCheck;
use super::prepared::PreparedPrompt;
use super::quota::{OutputNeeds, OutputQuota};
use crate::budget::{Cost, Reservation};
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::{ServedModel, Serving};
use crate::request::{Delivery, MAX_CHOICES, Request};

pub(crate) struct ValidatedRequest {
    pub(super) prompts: Vec<Arc<PreparedPrompt>>,
    pub(super) delivery: Delivery,
    pub(super) quota: OutputQuota,
    /// Pays for the prompts until there is room.
    pub(super) queued: Vec<Reservation>,
    checks: Vec<GrammarCheck>,
}

impl ValidatedRequest {
    pub(crate) fn prepare(
        request: Request,
        key: &KeyName,
        served: &Arc<ServedModel>,
        serving: &Serving,
    ) -> Result<Self, ApiError> {
        let (plan, budget, model) = (serving.plan(), &serving.budget, &*serving.model);
        let choices = request.prompts.iter().fold(0, |sum, (_, settings)| settings.samples.saturating_add(sum));
        if choices > MAX_CHOICES {
            let problem = format!("n for each prompt makes {choices} choices, but the limit is {MAX_CHOICES}");
            return Err(ApiError::invalid("n", problem));
        }

        let (mut prompts, mut queued, mut checks) = (Vec::<Arc<PreparedPrompt>>::new(), Vec::new(), Vec::new());
        let vector = RequestBudget::OUTPUT_PER_VALUE * model.pooler.as_ref().map_or(0, |pooler| pooler.width);
        let (mut needs, mut held) = (OutputNeeds::default(), Bytes(0));
        for (prompt, settings) in request.prompts {
            let is_shared = prompts.last().is_some_and(|last| Arc::ptr_eq(&last.settings, &settings));
            let prepared =
                PreparedPrompt::new(&prompt, settings, (key, served), model, &plan.limits, budget.text.size())?;
            let size = prepared.size() + if is_shared { Bytes(0) } else { prepared.settings.size() };
            held = held + size;
            if !prompts.is_empty() && held + plan.requests.max_body_bytes > budget.queue.most_for(key.id()) {
                let problem = format!("the first {} prompts take {held}, which fills the queue", prompts.len() + 1);
                return Err(ApiError::invalid("prompt", format!("{problem}: send fewer at a time")));
            }
            queued.push(budget.enqueue(key.id(), size)?);
            let generation = prepared.generation(0, model);
            let cost = Cost::of(&generation, request.delivery);
            needs.add(&prepared, size + vector, cost, generation.logits_processor_bytes(), request.delivery);
            if !is_shared {
                checks.extend(GrammarCheck::of(&prepared.settings, key.id()));
            }
            prompts.push(Arc::new(prepared));
        }
        needs.pools = model.pooler.is_some();
        let quota = needs.quota(request.delivery, &plan.requests, plan.limits.max_sequences)?;
        Ok(Self { prompts, delivery: request.delivery, quota, queued, checks })
    }

    /// Refuses it if one of its constraints is invalid or too costly.
    pub(crate) async fn check_constraints(&mut self, serving: &Serving) -> Result<(), ApiError> {
        for check in std::mem::take(&mut self.checks) {
            check.run(&serving.budget).await?;
        }
        Ok(())
    }
}
