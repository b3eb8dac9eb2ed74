//! Runs a request's choices, and gives their text in pieces. A whole answer is its pieces joined, so streaming cannot
//! change it.

mod echo;
mod job;
mod meter;
mod order;
mod room;
mod running;
mod trial;
mod writer;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use order::Order;
use plimsoll_checkpoint::Tokenizer;
use plimsoll_plan::Tokens;
use plimsoll_protocol::{Generation, KeyId, Owner};

use self::meter::Metered;
use self::running::{Choice, Running};
use self::writer::Writer;
use crate::budget::{Account, Allowance, Cost};
use crate::error::ApiError;
use crate::replica::{Serving, Ticket};
use crate::request::Delivery;
use crate::text::{Piece, Usage};

/// A valid request. It starts when it is first asked for a piece, and dropping it cancels what is left.
pub(crate) struct Answer {
    /// The name that the model goes by in this answer.
    pub model_name: String,
    /// Of all its choices so far. A prompt counts once, however many choices it has.
    pub usage: Usage,
    /// Ahead of the ticket, so that a cancellation is metered, and the worker hears of it, before its room is freed.
    running: Running,
    order: Order,
    next: Cursor,
    lanes: usize,
    /// What the choices of a whole answer take as they grow.
    account: Option<Arc<Account>>,
    steps_waited_for_room: u64,
    is_over: bool,
    serving: Arc<Serving>,
    ticket: Ticket,
}

/// The next choice to start.
#[derive(Default)]
struct Cursor {
    choice: usize,
    job: usize,
    sample: usize,
}

impl Answer {
    pub(crate) fn new(order: Order, model_name: String, serving: Arc<Serving>, ticket: Ticket) -> Self {
        Self {
            model_name,
            usage: Usage { prompt: Tokens(order.jobs.iter().map(|job| job.prompt.len()).sum()), ..Usage::default() },
            running: Running::default(),
            order,
            next: Cursor::default(),
            lanes: 0,
            account: None,
            steps_waited_for_room: 0,
            is_over: false,
            serving,
            ticket: ticket.accepted(),
        }
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.serving.model.tokenizer
    }

    pub(crate) fn delivery(&self) -> Delivery {
        self.order.delivery
    }

    /// Its key, and the way to the budget.
    pub(crate) fn payer(&self) -> (KeyId, Arc<Serving>) {
        (self.ticket.owner.key, Arc::clone(&self.serving))
    }

    /// The next piece of any choice. There is none after each choice's ending, or after an error.
    pub(crate) async fn next(&mut self) -> Option<Result<Piece, ApiError>> {
        if self.is_over {
            return None;
        }
        let piece = self.advance().await;
        if piece.is_err() || self.running.is_empty() {
            self.running = Running::default();
            self.is_over = true;
            self.ticket.record(self.usage, piece.as_ref().err());
        }
        Some(piece)
    }

    /// Each choice as one piece, in order.
    pub(crate) async fn whole(&mut self) -> Result<Vec<Piece>, ApiError> {
        let mut choices = Vec::new();
        while let Some(piece) = self.next().await.transpose()? {
            // Not before the first piece, since only by then has it been paid for.
            if choices.is_empty() {
                choices.resize_with(self.order.jobs.iter().map(|job| job.settings.samples).sum(), Piece::default);
            }
            choices[piece.choice].append(piece);
        }
        Ok(choices)
    }

    async fn advance(&mut self) -> Result<Piece, ApiError> {
        if self.next.choice == 0 {
            self.begin().await?;
        }
        let (mut choice, piece) = self.running.next().await.expect("an answer that is not over has a choice running");
        let piece = piece?;
        if !piece.tokens.is_empty() {
            let steps = self.steps_waited_for_room + choice.events.events.steps_to_first_token;
            self.ticket.time_token(choice.last_token.replace(Instant::now()), steps);
        }
        self.usage.output.0 += piece.tokens.len();
        if piece.is_first && choice.is_first_sample {
            self.usage.cached.0 += piece.usage.cached.0;
        }
        if piece.ending.is_none() {
            self.running.push(choice);
            return Ok(piece);
        }
        // The worker must hear that it is over before it hears of the next.
        drop(choice);
        self.start_next().and_then(|()| self.add_lanes()).map(|()| piece)
    }

    async fn begin(&mut self) -> Result<(), ApiError> {
        let (room, key, step) = (self.order.room, self.ticket.owner.key, self.serving.link.steps());
        let (lanes, taken) = match self.serving.budget.output.take(room.ask(key, 0, room.most_lanes)) {
            Some(taken) => (room.most_lanes, taken),
            None => (1, self.serving.budget.wait_to_start(room.ask(key, 0, 1)).await),
        };
        self.ticket.hold(taken);
        (self.lanes, self.order.queued, self.steps_waited_for_room) =
            (lanes, Vec::new(), self.serving.link.steps() - step);
        (0..lanes).try_for_each(|_| self.start_next())?;
        self.add_lanes()
    }

    /// One that began when the pool was busy speeds up as that empties.
    fn add_lanes(&mut self) -> Result<(), ApiError> {
        let (room, key) = (self.order.room, self.ticket.owner.key);
        while self.lanes < room.most_lanes
            && self.next.job < self.order.jobs.len()
            && let Some(taken) = self.serving.budget.output.take(room.ask(key, self.lanes, self.lanes + 1))
        {
            self.ticket.hold(taken);
            self.lanes += 1;
            self.start_next()?;
        }
        Ok(())
    }

    fn start_next(&mut self) -> Result<(), ApiError> {
        let Cursor { choice, job: index, sample } = self.next;
        let Some(job) = self.order.jobs.get(index) else { return Ok(()) };
        let is_last_sample = sample + 1 == job.settings.samples;
        self.next = Cursor {
            choice: choice + 1,
            job: index + usize::from(is_last_sample),
            sample: if is_last_sample { 0 } else { sample + 1 },
        };

        let (room, owner @ Owner { key, .. }) = (self.order.room, self.ticket.owner);
        let generation = Generation { owner, ..job.generation(sample, &self.serving.model) };
        let (cost, deposits) = (Cost::of(&generation, self.order.delivery), room.size(room.most_lanes));
        let budget = &self.serving.budget;
        let account = match self.order.delivery {
            Delivery::Whole => {
                Arc::clone(self.account.get_or_insert_with(|| Account::new(budget, key, deposits, room.rest)))
            }
            Delivery::Pieces | Delivery::Cumulative => Account::new(budget, key, deposits, cost.rest),
        };
        let allowance = Allowance::new(cost, job.is_open_ended(), room.is_prepaid && !job.is_open_ended(), account);
        let choice = Choice {
            writer: Writer::new(choice, Arc::clone(job), Arc::clone(&self.serving.model)),
            last_token: None,
            is_first_sample: sample == 0,
            events: Metered {
                events: self.serving.link.submit(generation, allowance)?,
                meter: self.ticket.meter.clone(),
                prompt: (sample == 0).then_some(Tokens(job.prompt.len())),
            },
        };
        self.running.push(Box::new(choice));
        Ok(())
    }
}
