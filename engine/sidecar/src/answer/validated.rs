//! A request that is known to be valid.

use std::sync::Arc;

use plimsoll_plan::{Bytes, RequestBudget};

use super::grammar_check::GrammarCheck;
use super::journal::Journal;
use super::prepared::PreparedPrompt;
use super::quota::{OutputNeeds, OutputQuota};
use super::running::ENDS_ELSEWHERE;
use crate::budget::{Cost, Reservation};
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::{ServedModel, Serving};
use crate::request::{Delivery, MAX_CHOICES, Nonce, Request, cache_scope};
use crate::text::TextModel;

pub(crate) struct ValidatedRequest {
    pub(super) prompts: Vec<Arc<PreparedPrompt>>,
    pub(super) delivery: Delivery,
    pub(super) quota: OutputQuota,
    /// Pays for the prompts until there is room.
    pub(super) queued: Vec<Reservation>,
    pub(super) nonce: Nonce,
    /// If it is from a gateway.
    pub(super) journal: Option<Journal>,
    checks: Vec<GrammarCheck>,
}

impl ValidatedRequest {
    pub(crate) fn prepare(
        request: Request,
        (nonce, mut journal): (Nonce, Option<Journal>),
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
            let prepared = PreparedPrompt::new(
                &prompt,
                settings,
                (key, served, nonce.seed(prompts.len())),
                model,
                &plan.limits,
                budget.text.size(),
            )?;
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
        if let Some(journal) = journal.as_mut().filter(|_| request.delivery != Delivery::Whole) {
            bind(journal, &prompts, served, model)?;
            queued.push(budget.enqueue(key.id(), journal.held())?);
            needs.keep(journal.held() + journal.output());
        }
        let quota = needs.quota(request.delivery, &plan.requests, plan.limits.max_sequences)?;
        Ok(Self { prompts, delivery: request.delivery, quota, queued, nonce, journal, checks })
    }

    /// Refuses it if one of its constraints is invalid or too costly.
    pub(crate) async fn check_constraints(&mut self, serving: &Serving) -> Result<(), ApiError> {
        for check in std::mem::take(&mut self.checks) {
            check.run(&serving.budget).await?;
        }
        Ok(())
    }
}

/// Ties a new journal to these weights and prompts, and refuses one that is of others.
fn bind(
    journal: &mut Journal,
    prompts: &[Arc<PreparedPrompt>],
    served: &ServedModel,
    model: &TextModel,
) -> Result<(), ApiError> {
    let adapter = served.adapter.as_ref().map_or("", |adapter| &adapter.fingerprint);
    let of_weights = cache_scope::digest(&[model.weights.as_bytes(), adapter.as_bytes()]);
    let whole = prompts.iter().fold(of_weights, |so_far, prepared| {
        cache_scope::digest(&[&so_far, &Vec::from_iter(prepared.prompt.iter().flat_map(|token| token.to_le_bytes()))])
    });
    let digest = u128::from_le_bytes(std::array::from_fn(|index| whole[index]));
    if *journal.digest.get_or_insert(digest) != digest {
        return Err(ApiError::CannotResume("it has other weights, or makes another prompt of the request"));
    }
    let choices = prompts.iter().flat_map(|prepared| std::iter::repeat_n(prepared, prepared.settings.samples));
    for (prepared, replay) in choices.enumerate().filter_map(|(choice, it)| Some((it, journal.choices.get(&choice)?))) {
        if replay.tokens.iter().any(|&token| token as usize >= model.vocab) {
            return Err(ApiError::CannotResume("its journal has a token that the model does not"));
        }
        // A smaller context leaves less room to a request that has no limit of its own.
        if replay.tokens.len() + usize::from(!replay.is_finished) > prepared.max_tokens.0 {
            return Err(ENDS_ELSEWHERE);
        }
    }
    Ok(())
}
