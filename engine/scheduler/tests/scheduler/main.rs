//! The scheduler against a fake back end.
#![allow(clippy::unwrap_used)]

mod behaviour;
mod drafts;
mod fairness;
mod fake;
mod guide;
mod logits_processor;
mod properties;
mod states;
mod windows;

use std::collections::BTreeMap;

use fake::{FakeBackend, VOCAB};
use guide::FakeGuide;
use plimsoll_plan::{Blocks, Bytes, Limits, RequestBudget, Tokens, Window};
use plimsoll_protocol::{Event, Generation, RequestId, TokenId};
use plimsoll_scheduler::{Scheduler, StepCost};

const BUDGET: RequestBudget = RequestBudget {
    max_open: 100,
    max_body_bytes: Bytes(0),
    queue_bytes: Bytes(0),
    text_bytes: Bytes(0),
    output_bytes: Bytes::mib(1),
};

/// With this, nearly every candidate is drafted, however poor.
const FREE_ROWS: StepCost = StepCost { fixed: 1.0, row: 1e-6, key: 0.0, stall: 0.0 };

fn limits(max_context: usize, max_sequences: usize, max_step_tokens: usize, kv_tokens: usize) -> Limits {
    Limits::paged(Tokens(max_context), max_sequences, Tokens(max_step_tokens), Tokens(kv_tokens))
}

/// `limits` with a window of `length`, whose pool has `spare` blocks more than one sequence can need.
fn windowed(limits: Limits, length: usize, spare: usize) -> Limits {
    let with_pool = |kv_tokens| Limits { window: Some(Window { length: Tokens(length), kv_tokens }), ..limits };
    with_pool(Blocks(with_pool(Tokens(0)).window_span().0 + spare).tokens())
}

/// `limits` with a state, which has so many slots more than there are sequences.
fn with_state(limits: Limits, copies: usize) -> Limits {
    Limits { state_slots: limits.max_sequences + copies, ..limits }
}

fn prompt(start: u32, length: u32) -> Vec<u32> {
    (start..start + length).map(|index| index * index / 7 % 50).collect()
}

fn cached(events: &[Event]) -> usize {
    let Event::Started { cached: Tokens(cached) } = events[0] else { panic!("{events:?}") };
    cached
}

fn request(prompt: Vec<TokenId>, max_tokens: usize) -> Generation {
    Generation { logprobs: Some(0), ..Generation::greedy(prompt, Tokens(max_tokens)) }
}

/// A scheduler, its back end, and all that each request has been told.
struct Engine {
    scheduler: Scheduler,
    backend: FakeBackend,
    guide: FakeGuide,
    told: BTreeMap<RequestId, Vec<Event>>,
}

impl Engine {
    fn new(limits: Limits) -> Self {
        Self::within(limits, BUDGET)
    }

    /// One whose queue takes all that a test sends.
    fn roomy(limits: Limits) -> Self {
        Self::within(limits, RequestBudget { max_open: 2000, output_bytes: Bytes::mib(32), ..BUDGET })
    }

    fn within(limits: Limits, budget: RequestBudget) -> Self {
        let guide = FakeGuide::default();
        Self {
            scheduler: Scheduler::new(limits, budget, VOCAB).with_guide(guide.clone()),
            guide,
            backend: FakeBackend::new(limits),
            told: BTreeMap::new(),
        }
    }

    fn with_drafts(self, most: usize, cost: StepCost) -> Self {
        Self { scheduler: self.scheduler.with_drafts(Tokens(most), cost), ..self }
    }

    fn submit(&mut self, generation: Generation) -> RequestId {
        let id = RequestId(self.told.len() as u64);
        self.told.insert(id, Vec::new());
        self.scheduler.submit(id, generation);
        id
    }

    fn step(&mut self) {
        self.scheduler.step(&mut self.backend).unwrap();
        for (id, event) in self.scheduler.take_events() {
            assert!(!self.has_ended(id), "{id:?} heard {event:?} after its end");
            self.told.get_mut(&id).unwrap().push(event);
        }
    }

    fn has_ended(&self, id: RequestId) -> bool {
        matches!(self.told[&id].last(), Some(Event::Finished(_)))
    }

    fn run(&mut self, generation: Generation) -> Vec<Event> {
        let id = self.submit(generation);
        assert!((0..1000).any(|_| {
            self.step();
            self.has_ended(id)
        }));
        self.told[&id].clone()
    }
}
