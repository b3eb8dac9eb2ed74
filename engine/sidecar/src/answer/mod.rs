//! Runs a request's choices, and gives their text in deltas. A whole answer is its deltas joined, so streaming cannot
//! change it.

mod echo;
mod grammar_check;
mod journal;
mod meter;
mod output_check;
mod prepared;
mod quota;
mod running;
mod validated;
mod writer;

use std::sync::Arc;
use std::time::Instant;

use plimsoll_plan::Tokens;
use plimsoll_protocol::{Generation, KeyId, Owner};
use plimsoll_telemetry::User;
use plimsoll_text::Tokenizer;
pub(crate) use validated::ValidatedRequest;

pub(crate) use self::journal::Journal;
use self::journal::Recorder;
use self::meter::Metered;
use self::output_check::OutputCheck;
use self::running::{Running, RunningChoice};
use self::writer::Writer;
use crate::budget::{Account, Cost, OutputReservation};
use crate::error::ApiError;
use crate::link::Subscription;
use crate::replica::{Permit, Serving};
use crate::request::{Delivery, Nonce};
use crate::text::{Delta, Usage};

/// A valid request. It starts when it is first asked for a delta, and dropping it cancels what is left.
pub(crate) struct Answer {
    /// The name that the model goes by in this answer.
    pub model_name: String,
    /// Of all its choices so far. A prompt counts once, however many choices it has.
    pub usage: Usage,
    pub nonce: Nonce,
    /// For the journal: the entry of the last delta.
    pub entry: String,
    /// The part of `usage` that another replica has served.
    replayed: Usage,
    /// Ahead of the permit, so that a cancellation is metered, and the worker hears of it, before its room is freed.
    running: Running,
    request: ValidatedRequest,
    next: Cursor,
    lanes: usize,
    /// What the choices of a whole answer take as they grow.
    account: Option<Arc<Account>>,
    steps_waited_for_room: u64,
    is_over: bool,
    serving: Arc<Serving>,
    permit: Permit,
}

/// The next choice to start.
#[derive(Default)]
struct Cursor {
    choice: usize,
    prompt: usize,
    sample: usize,
}

impl Answer {
    pub(crate) fn new(
        request: ValidatedRequest,
        (model_name, user): (String, User),
        serving: Arc<Serving>,
        permit: Permit,
    ) -> Self {
        Self {
            model_name,
            usage: Usage {
                prompt: Tokens(request.prompts.iter().map(|prepared| prepared.prompt.len()).sum()),
                ..Usage::default()
            },
            nonce: request.nonce,
            entry: String::new(),
            replayed: Usage::default(),
            running: Running::default(),
            request,
            next: Cursor::default(),
            lanes: 0,
            account: None,
            steps_waited_for_room: 0,
            is_over: false,
            serving,
            permit: permit.accepted(user),
        }
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.serving.model.tokenizer
    }

    pub(crate) fn delivery(&self) -> Delivery {
        self.request.delivery
    }

    /// Only a request from a gateway has one.
    pub(crate) fn journal(&self) -> Option<&Journal> {
        self.request.journal.as_ref()
    }

    pub(crate) fn user(&self) -> &User {
        &self.permit.user
    }

    /// Its key, and the way to the budget.
    pub(crate) fn payer(&self) -> (KeyId, Arc<Serving>) {
        (self.permit.owner.key, Arc::clone(&self.serving))
    }

    /// The next delta of any choice. There is none after each choice's last, or after an error.
    pub(crate) async fn next(&mut self) -> Option<Result<Delta, ApiError>> {
        if self.is_over {
            return None;
        }
        let delta = self.advance().await;
        if delta.is_err() || self.running.is_empty() {
            self.running = Running::default();
            self.is_over = true;
            let own = |part: fn(Usage) -> Tokens| Tokens(part(self.usage).0 - part(self.replayed).0);
            // Any client can send a journal, so what that has is computed and counted as prompt.
            let prompt = Tokens(self.usage.prompt.0 + self.replayed.output.0);
            let (cached, output) = (own(|it| it.cached), own(|it| it.output));
            self.permit.record(Usage { prompt, cached, output, ..self.usage }, delta.as_ref().err());
        }
        Some(delta)
    }

    /// Each choice as one delta, in order.
    pub(crate) async fn whole(&mut self) -> Result<Vec<Delta>, ApiError> {
        let mut choices = Vec::new();
        while let Some(delta) = self.next().await.transpose()? {
            // Not before the first delta, since only by then has it been paid for.
            if choices.is_empty() {
                choices.resize_with(
                    self.request.prompts.iter().map(|prepared| prepared.settings.samples).sum(),
                    Delta::default,
                );
            }
            choices[delta.choice].append(delta);
        }
        Ok(choices)
    }

    async fn advance(&mut self) -> Result<Delta, ApiError> {
        if self.next.choice == 0 {
            self.begin().await?;
        }
        let (mut choice, delta) = self.running.next().await.expect("an answer that is not over has a choice running");
        let delta = delta?;
        if let Some(live) = choice.events.as_ref().filter(|_| !delta.is_replayed && !delta.tokens.is_empty()) {
            let steps = self.steps_waited_for_room + live.events.steps_to_first_token;
            self.permit.time_token(choice.last_token.replace(Instant::now()), steps);
        }
        let of_prompt = if delta.is_first && choice.is_first_sample { delta.usage } else { Usage::default() };
        for usage in [&mut self.usage].into_iter().chain(delta.is_replayed.then_some(&mut self.replayed)) {
            usage.output.0 += delta.tokens.len();
            usage.cached.0 += of_prompt.cached.0;
        }
        if let Some(recorder) = choice.recorder.as_mut().filter(|_| !delta.is_replayed) {
            self.entry = recorder.take_entry(delta.choice, delta.finish.is_some());
        }
        if delta.finish.is_none() {
            self.running.push(choice);
            return Ok(delta);
        }
        // The worker must hear that it is over before it hears of the next.
        drop(choice);
        self.start_next().and_then(|()| self.add_lanes()).map(|()| delta)
    }

    async fn begin(&mut self) -> Result<(), ApiError> {
        let (quota, key, step) = (self.request.quota, self.permit.owner.key, self.serving.link.steps());
        let (lanes, taken) = match self.serving.budget.output.take(quota.ask(key, 0, quota.most_lanes)) {
            Some(taken) => (quota.most_lanes, taken),
            None => (1, self.serving.budget.wait_to_start(quota.ask(key, 0, 1)).await),
        };
        self.permit.hold(taken);
        (self.lanes, self.request.queued, self.steps_waited_for_room) =
            (lanes, Vec::new(), self.serving.link.steps() - step);
        (0..lanes).try_for_each(|_| self.start_next())?;
        self.add_lanes()
    }

    /// One that began when the pool was busy speeds up as that empties.
    fn add_lanes(&mut self) -> Result<(), ApiError> {
        let (quota, key) = (self.request.quota, self.permit.owner.key);
        while self.lanes < quota.most_lanes
            && self.next.prompt < self.request.prompts.len()
            && let Some(taken) = self.serving.budget.output.take(quota.ask(key, self.lanes, self.lanes + 1))
        {
            self.permit.hold(taken);
            self.lanes += 1;
            self.start_next()?;
        }
        Ok(())
    }

    fn start_next(&mut self) -> Result<(), ApiError> {
        let Cursor { choice, prompt: index, sample } = self.next;
        let Some(prepared) = self.request.prompts.get(index) else { return Ok(()) };
        let is_last_sample = sample + 1 == prepared.settings.samples;
        self.next = Cursor {
            choice: choice + 1,
            prompt: index + usize::from(is_last_sample),
            sample: if is_last_sample { 0 } else { sample + 1 },
        };

        let (quota, owner @ Owner { key, .. }) = (self.request.quota, self.permit.owner);
        let journal = self.request.journal.as_mut().filter(|_| self.request.delivery != Delivery::Whole);
        let keeps_scores = self.request.delivery == Delivery::Cumulative;
        let recorder = journal.is_some().then(|| Recorder { keeps_scores, items: String::new() });
        let mut replay = journal.and_then(|journal| journal.choices.remove(&choice)).unwrap_or_default();
        let mut generation = Generation { owner, ..prepared.generation(sample, &self.serving.model) };
        generation.resumed = std::mem::take(&mut replay.tokens);
        generation.score_prompt &= !replay.has_begun();
        let (cost, deposits) = (Cost::of(&generation, self.request.delivery), quota.size(quota.most_lanes));
        let budget = &self.serving.budget;
        let account = match self.request.delivery {
            Delivery::Whole => {
                Arc::clone(self.account.get_or_insert_with(|| Account::new(budget, key, deposits, quota.rest)))
            }
            Delivery::Deltas | Delivery::Cumulative => Account::new(budget, key, deposits, cost.rest),
        };
        let reservation = OutputReservation::new(
            cost,
            prepared.is_open_ended(),
            quota.is_prepaid && !prepared.is_open_ended(),
            account,
        );
        let open = || {
            Subscription::open(&self.serving.link, generation, reservation).map(|events| Metered {
                events,
                meter: self.permit.meter.clone(),
                prompt: (sample == 0 && !replay.has_begun()).then_some(Tokens(prepared.prompt.len())),
            })
        };
        let choice = RunningChoice {
            writer: Writer::new(choice, Arc::clone(prepared), Arc::clone(&self.serving.model)),
            check: OutputCheck::of(&prepared.settings, &self.serving, key),
            last_token: None,
            is_first_sample: sample == 0,
            events: (!replay.is_finished).then(open).transpose()?,
            replay,
            recorder,
        };
        self.running.push(Box::new(choice));
        Ok(())
    }
}
