//! Requests' way to whichever worker is serving, and its events' way back. It outlasts the workers, and holds the
//! requests while there is none.

mod subscription;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use plimsoll_plan::{Plan, Tokens};
use plimsoll_protocol::{Event, Generation, RequestId, ToWorker};
use tokio::sync::Notify;

use self::subscription::Route;
pub(crate) use self::subscription::Subscription;
use super::docket::{CONDEMNED_AT, Docket, Key};
use crate::allowance::Allowance;
use crate::budget::{Ask, Budget, Reservation};
use crate::error::ApiError;
use crate::text::TextModel;

pub(crate) struct Link {
    pub model: Arc<TextModel>,
    pub budget: Budget,
    state: Mutex<State>,
    /// There may be something to tell the worker.
    orders: Notify,
    /// Each request that waits to start holds a clone, so one that is dropped stops being counted.
    starting: Arc<()>,
}

struct State {
    plan: Arc<Plan>,
    docket: Docket<Route>,
    /// What every request gets, from the time that holding is given up until there is a worker again.
    closed: Option<ApiError>,
    must_shed: bool,
    /// How many steps all workers have begun.
    steps: u64,
}

/// What a worker's end did to the requests in it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Toll {
    pub resumed: usize,
    /// Whether one of them was found to be the cause, on a machine that has served others.
    pub has_culprit: bool,
}

impl Link {
    pub(crate) fn new(plan: Plan, model: Arc<TextModel>) -> Arc<Self> {
        let budget = Budget::new(&plan.requests);
        let state = State { plan: Arc::new(plan), docket: Docket::new(), closed: None, must_shed: false, steps: 0 };
        Arc::new(Self { model, budget, state: Mutex::new(state), orders: Notify::new(), starting: Arc::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The plan of the last worker that served.
    pub(crate) fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.state().plan)
    }

    pub(crate) fn submit(
        self: &Arc<Self>,
        generation: Generation,
        allowance: Allowance,
    ) -> Result<Subscription, ApiError> {
        let mut state = self.state();
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        let (is_open_ended, longest) = (allowance.is_open_ended, generation.longest());
        let add = |route| state.docket.add(generation, is_open_ended, route);
        let subscription = Subscription::open(Arc::clone(self), longest, allowance, add);
        self.orders.notify_one();
        Ok(subscription)
    }

    fn resume(&self, key: Key) {
        self.state().docket.resume(key);
        self.orders.notify_one();
    }

    fn cancel(&self, key: Key) {
        self.state().docket.remove(key);
        self.orders.notify_one();
    }

    pub(crate) fn steps(&self) -> u64 {
        self.state().steps
    }

    /// Waits for a request's first room in the output pool.
    pub(crate) async fn wait_to_start(&self, ask: Ask) -> Reservation {
        let _starting = Arc::clone(&self.starting);
        self.budget.output.wait_for(ask).await
    }

    /// Asks the worker to give up its caches.
    pub(crate) fn shed(&self) {
        self.state().must_shed = true;
        self.orders.notify_one();
    }

    /// Waits for the next message that must be written to the worker.
    pub(crate) async fn next_order(&self) -> ToWorker {
        loop {
            let order = {
                let State { plan, docket, must_shed, .. } = &mut *self.state();
                let shed = std::mem::take(must_shed).then_some(ToWorker::Shed);
                shed.or_else(|| docket.next_order(plan.limits.max_context, plan.requests.max_open))
            };
            match order {
                Some(order) => return order,
                None => self.orders.notified().await,
            }
        }
    }

    /// Takes in a heartbeat: the news, the latest request that the worker has, and whether a step now begins.
    pub(crate) fn deliver(&self, events: Vec<(RequestId, Event)>, last_id: Option<RequestId>, is_stepping: bool) {
        let State { docket, steps, .. } = &mut *self.state();
        docket.acknowledge(last_id.unwrap_or(RequestId::WARM_UP), |route| route.arrive(*steps));
        docket.deliver(events, |route, event| route.pass_on(event, *steps, &self.budget));
        *steps += u64::from(is_stepping);
        if docket.may_have_orders() {
            self.orders.notify_one();
        }
    }

    /// How many requests are in the worker, or wait for room there.
    pub(crate) fn unfinished(&self) -> usize {
        self.state().docket.len() + Arc::strong_count(&self.starting) - 1
    }

    /// The KV cache that the requests would hold if all ran now.
    pub(crate) fn wanted_tokens(&self) -> Tokens {
        self.state().docket.tokens()
    }

    /// The worker has gone. `cause` is how, unless it was ended in good health.
    pub(crate) fn lose_worker(&self, cause: Option<&str>) -> Toll {
        let loss = self.state().docket.lose_worker(cause.is_some());
        if let Some((route, cause)) = loss.condemned.as_ref().zip(cause) {
            route.fail(ApiError::KilledWorker { times: CONDEMNED_AT, cause: cause.into() });
        }
        Toll { resumed: loss.resumed, has_culprit: loss.condemned.is_some() && !loss.is_failing_all }
    }

    /// Another worker serves, by a plan that may be smaller.
    pub(crate) fn reopen(&self, plan: Plan) {
        self.budget.resize(&plan.requests);
        let mut state = self.state();
        (state.plan, state.closed, state.must_shed) = (Arc::new(plan), None, false);
    }

    /// Ends every request with `error`. Those that wait for room get it as the others leave.
    pub(crate) fn close(&self, error: ApiError) {
        let mut state = self.state();
        state.docket.remove_all().iter().for_each(|route| route.fail(error.clone()));
        state.closed = Some(error);
        self.orders.notify_one();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state().closed.is_some()
    }
}
