//! What requests are served with. It comes with the first worker that serves, and outlasts it.

use std::sync::{Arc, Mutex, PoisonError};

use plimsoll_plan::Plan;

use crate::budget::Budget;
use crate::link::{Capacity, Link};
use crate::text::TextModel;

pub(crate) struct Serving {
    pub model: Arc<TextModel>,
    pub budget: Budget,
    pub link: Arc<Link>,
    plan: Mutex<Arc<Plan>>,
}

fn capacity(plan: &Plan) -> Capacity {
    Capacity { max_context: plan.limits.max_context, max_open: plan.requests.max_open }
}

impl Serving {
    pub(super) fn new(plan: Plan, model: Arc<TextModel>) -> Arc<Self> {
        let (budget, link) = (Budget::new(&plan.requests), Link::new(capacity(&plan)));
        Arc::new(Self { model, budget, link, plan: Mutex::new(Arc::new(plan)) })
    }

    /// The plan of the last worker that served.
    pub(crate) fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.plan.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Another worker serves, by a plan that may be smaller.
    pub(super) fn reopen(&self, plan: Plan) {
        self.budget.resize(&plan.requests);
        self.link.reopen(capacity(&plan));
        *self.plan.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(plan);
    }

    /// How many requests are in the worker, or wait for room there.
    pub(super) fn unfinished(&self) -> usize {
        self.link.unfinished() + self.budget.waiting_to_start()
    }
}
