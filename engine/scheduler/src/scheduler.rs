//! Decides which tokens each step runs.

mod admission;
mod filling;
mod results;
mod turns;

use std::collections::{BTreeMap, BTreeSet};

use plimsoll_plan::{Limits, RequestBudget, Tokens};
use plimsoll_protocol::{Event, Failure, Finish, Generation, Refusal, RequestId, SchedulerStats};

use crate::adapters::Adapters;
use crate::batch::Batch;
use crate::drafts::Drafter;
use crate::groups::Pools;
use crate::sequence::Sequence;
use crate::shares::Shares;
use crate::{Backend, Guide, SampleOutput, Step, StepCost};

/// Continuous batching over a paged KV cache. It holds every request to the plan, whoever sent it.
pub struct Scheduler {
    limits: Limits,
    budget: RequestBudget,
    vocab: usize,
    pools: Pools,
    adapters: Adapters,
    /// The values in each vector, if the model pools.
    pooled: Option<usize>,
    guide: Option<Box<dyn Guide + Send>>,
    drafter: Option<Drafter>,
    /// Whether the last step had nothing to run, and nothing to wait for but the guide or an adapter.
    is_stalled: bool,
    /// Oldest first. Ids rise with arrival.
    running: Vec<Sequence>,
    waiting: BTreeMap<RequestId, Sequence>,
    /// Those of `waiting` whose constraints the guide still follows.
    waiting_in_guide: BTreeSet<RequestId>,
    /// Those that the step being made has pre-empted.
    preempted: Vec<Sequence>,
    shares: Shares,
    /// The rows that each of `running` has in the step being made.
    rows: Vec<usize>,
    steps: u64,
    last_id: Option<RequestId>,
    /// The tokens that the open requests have so far.
    open_tokens: usize,
    kv_full: bool,
    preemptions: u64,
    /// The draft tokens that steps have checked, and those that were right.
    drafted: u64,
    accepted: u64,
    /// The step being made, and the one before it, which a back end that runs ahead still has in flight.
    next: Batch,
    in_flight: Batch,
    outputs: Vec<SampleOutput>,
    events: Vec<(RequestId, Event)>,
}

impl Scheduler {
    /// A scheduler for a model of `vocab` tokens, with all of its cache free.
    pub fn new(limits: Limits, budget: RequestBudget, vocab: usize) -> Self {
        Self {
            limits,
            budget,
            vocab,
            pools: Pools::new(&limits),
            adapters: Adapters::new(limits.adapter_slots),
            pooled: None,
            guide: None,
            drafter: None,
            is_stalled: false,
            running: Vec::with_capacity(limits.max_sequences),
            waiting: BTreeMap::new(),
            waiting_in_guide: BTreeSet::new(),
            preempted: Vec::new(),
            shares: Shares::new(&limits),
            rows: Vec::with_capacity(limits.max_sequences),
            steps: 0,
            last_id: None,
            open_tokens: 0,
            kv_full: false,
            preemptions: 0,
            drafted: 0,
            accepted: 0,
            next: Batch::with_room_for(&limits),
            in_flight: Batch::with_room_for(&limits),
            outputs: vec![SampleOutput::default(); limits.max_step_tokens.0],
            events: Vec::new(),
        }
    }

    /// The same, with a guide. Without one it refuses every constraint.
    pub fn with_guide(self, guide: impl Guide + Send + 'static) -> Self {
        Self { guide: Some(Box::new(guide)), ..self }
    }

    /// The same for a model that gives a vector of `width` values for each prompt, and generates nothing.
    pub fn pooling(self, width: usize) -> Self {
        Self { pooled: Some(width), ..self }
    }

    /// The same, drafting up to `most` tokens of a sequence in a step, where `cost` says that it pays.
    /// A state cannot be rewound, so a model that keeps one gets no drafts.
    pub fn with_drafts(self, most: Tokens, cost: StepCost) -> Self {
        let drafts = most.0 > 0 && self.limits.state_slots == 0;
        Self { drafter: drafts.then(|| Drafter::new(&self.limits, most, cost)), ..self }
    }

    /// Queues a request, or ends it with a refusal. Each id must be greater than the one before.
    pub fn submit(&mut self, id: RequestId, generation: Generation) {
        match self.check(id, &generation) {
            Err(refusal) => self.events.push((id, Event::Finished(Finish::Refused(refusal)))),
            Ok(()) => {
                self.last_id = Some(id);
                let sequence = Sequence::new(id, generation, self.vocab, self.pooled.is_some());
                sequence.adapter.iter().for_each(|adapter| self.adapters.open(adapter));
                self.open_tokens += sequence.size();
                self.enqueue(sequence);
            }
        }
    }

    fn enqueue(&mut self, sequence: Sequence) {
        if sequence.adapter.as_ref().is_none_or(|adapter| self.adapters.slots(adapter).is_some()) {
            self.shares.enqueue(&sequence);
        }
        self.waiting_in_guide.extend(sequence.rules.is_open().then_some(sequence.id));
        self.waiting.insert(sequence.id, sequence);
    }

    fn dequeue(&mut self, id: RequestId) -> Option<Sequence> {
        self.waiting_in_guide.remove(&id);
        self.waiting.remove(&id).inspect(|sequence| self.shares.dequeue(sequence))
    }

    fn check(&self, id: RequestId, generation: &Generation) -> Result<(), Refusal> {
        if Some(id) <= self.last_id {
            return Err(Refusal::Invalid { parameter: "id".into(), message: format!("{id:?} is out of order") });
        }
        generation.check(&self.limits, self.vocab)?;
        if self.pooled.is_some() && (generation.max_tokens > Tokens(0) || generation.score_prompt) {
            let message = "this model generates no text".into();
            return Err(Refusal::Invalid { parameter: "max_tokens".into(), message });
        }
        if generation.constraint.is_some() && self.guide.is_none() {
            let message = "this worker has no structured output".into();
            return Err(Refusal::Invalid { parameter: "response_format".into(), message });
        }
        let tokens = self.open_tokens + generation.size().0 + generation.logits_processor_tokens().0;
        let has_room = self.running.len() + self.waiting.len() < self.budget.max_open
            && Tokens(tokens) <= self.budget.max_open_tokens();
        if has_room { Ok(()) } else { Err(Refusal::QueueFull) }
    }

    /// Drops a request, if it is open, and frees what it holds.
    pub fn cancel(&mut self, id: RequestId) {
        self.cancel_all(&mut vec![id]);
    }

    /// The same for all of `ids`, in one pass over the running requests. It leaves `ids` empty.
    pub fn cancel_all(&mut self, ids: &mut Vec<RequestId>) {
        ids.sort_unstable();
        let Some(oldest) = ids.first() else { return };
        let from = self.running.partition_point(|sequence| sequence.id < *oldest);
        let mut later = ids.iter().peekable();
        let running = self.running.extract_if(from.., |sequence| {
            while later.next_if(|&&id| id < sequence.id).is_some() {}
            later.peek() == Some(&&sequence.id)
        });
        let mut ended: Vec<Sequence> = running.inspect(|sequence| self.shares.stop(sequence)).collect();
        ended.extend(ids.drain(..).filter_map(|id| self.dequeue(id)));
        for mut sequence in ended {
            self.open_tokens -= sequence.size();
            sequence.release(&mut self.pools);
            sequence.adapter.iter().for_each(|adapter| self.adapters.close(adapter));
            self.guide.iter_mut().for_each(|guide| sequence.leave_guide(guide.as_mut()));
        }
    }

    /// Whether no request is open, and no step is in flight.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// Whether the last step had nothing to run, and nothing in flight.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Prepares a step and runs it, unless there is nothing to do.
    pub fn step(&mut self, backend: &mut dyn Backend) -> Result<(), Failure> {
        if self.prepare().is_some() { self.run(backend) } else { Ok(()) }
    }

    /// Makes the next step, unless it is idle. [`Self::run`] must follow, but events can be taken between the two: a
    /// request is then known to have started even if its first step never ends.
    ///
    /// A step that is queued behind another counts on every sequence going on. One that stops instead wastes a row.
    /// Its blocks can be reused at once all the same, since whatever writes to them next is queued later still.
    ///
    /// The step is empty if every sequence waits for a mask. So it is behind a step with drafts, whose results say at
    /// which position each sequence goes on. And so it is if the constrained sequences lack second state slots: running
    /// the others meanwhile would leave them out of every second step.
    pub fn prepare(&mut self) -> Option<&Step> {
        if self.is_idle() {
            return None;
        }
        let sampling = || self.running.iter().filter(|sequence| sequence.rules.is_sampling()).count();
        if self.in_flight.step.drafted == 0 && self.pools.can_keep_states(sampling) {
            self.hear_guide();
            self.fill();
        }
        Some(&self.next.step)
    }

    /// Gives `backend` the step that was prepared, and takes in the results that it has.
    pub fn run(&mut self, backend: &mut dyn Backend) -> Result<(), Failure> {
        self.is_stalled = self.next.is_empty() && self.in_flight.is_empty();
        if self.is_stalled {
            return Ok(());
        }
        let answered = if backend.runs_ahead() { &self.in_flight } else { &self.next };
        backend.run(&self.next.step, &mut self.outputs[..answered.step.sample_requests.len()])?;
        if backend.runs_ahead() {
            std::mem::swap(&mut self.next, &mut self.in_flight);
        }
        self.settle(backend.pooled());
        self.next.clear();
        if self.in_flight.step.defers_sampling {
            self.add_masks();
            backend.sample(&self.in_flight.step)?;
        }
        Ok(())
    }

    /// Forgets the prefix cache, and lets `backend` give its memory back. It does nothing unless it is idle.
    pub fn shed_cache(&mut self, backend: &mut dyn Backend) {
        if self.is_idle() {
            self.pools.forget_prefixes();
            backend.discard_cache();
        }
    }

    /// What has happened since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(RequestId, Event)> {
        let room = Vec::with_capacity(self.running.len() * 2);
        std::mem::replace(&mut self.events, room)
    }

    /// How busy it is.
    pub fn load(&self) -> SchedulerStats {
        SchedulerStats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            kv_used: self.pools.held().tokens().min(self.limits.kv_tokens),
            kv_full: self.kv_full && !self.waiting.is_empty(),
            preemptions: self.preemptions,
            drafted: self.drafted,
            accepted: self.accepted,
            last_id: self.last_id,
        }
    }
}
