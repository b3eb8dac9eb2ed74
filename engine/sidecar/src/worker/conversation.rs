//! All that is said to and by one worker, from its hello to its end.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_plan::{MAX_STEPS_DOWN, Plan};
use plimsoll_protocol::{Failure, Orders, Reason, State, ToSidecar, ToWorker};
use tokio::net::UnixStream;

use super::socket::{self, Reader, Writer};
use super::watchdog::Watchdog;
use crate::replica::Replica;
use crate::text::TextModel;
use crate::{Recovery, TICK};

pub(crate) struct Conversation<'a> {
    pub replica: &'a Replica,
    pub orders: Orders,
    pub model: &'a Arc<TextModel>,
    pub api: SocketAddr,
    pub recovery: &'a Recovery,
    pub stalls_in_a_row: u32,
    /// The part of the orders' steps down that was asked for from outside.
    pub steps_asked: u32,
}

/// Why a conversation is over.
#[derive(Debug)]
pub(crate) enum End {
    /// The socket closed without a word.
    Gone,
    /// The worker's own account, or the watchdog's.
    Failed(Failure),
    /// Memory has been critical for too long, and only a new plan can help.
    Critical(String),
    /// A lower plan has been asked for.
    SteppingDown,
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Conversation<'_> {
    /// Returns when the worker is gone, or should be, and closes the socket.
    pub(crate) async fn hold(&self, socket: UnixStream) -> End {
        let (mut reader, mut writer) = socket::split(socket);
        let watchdog = RefCell::new(Watchdog::new(self.recovery.stall_after, self.stalls_in_a_row));
        tokio::select! {
            biased;
            Err(end) = self.converse(&mut reader, &mut writer, &watchdog) => end,
            end = self.watch(&watchdog) => end,
        }
    }

    async fn converse(
        &self,
        reader: &mut Reader,
        writer: &mut Writer,
        watchdog: &RefCell<Watchdog>,
    ) -> Result<Infallible, End> {
        let start = Instant::now();
        let plan = self.load(reader, writer, watchdog).await?;
        let (limits, names) = (plan.limits, self.replica.names.join(", "));
        let link = self.replica.serve(plan, self.model, start.elapsed());
        let (max_context, kv_tokens) = (limits.max_context.0, limits.kv_tokens.0);
        tracing::info!(max_context, kv_tokens, "serving {names} at http://{}", self.api);

        let speak = async {
            loop {
                writer.send(&link.next_order().await).await?;
            }
        };
        let listen = async {
            let mut last_beat = Instant::now();
            loop {
                match receive(reader).await? {
                    ToSidecar::Stepped { events, load, next } => {
                        watchdog.borrow_mut().beat(std::mem::replace(&mut last_beat, Instant::now()).elapsed(), next);
                        self.replica.set_load(load);
                        link.deliver(events);
                    }
                    ToSidecar::DeviceFree(free) => self.replica.set_device_free(free),
                    _ => return Err(out_of_turn()),
                }
            }
        };
        tokio::select! {
            end = listen => end,
            end = speak => end,
        }
    }

    async fn load(&self, reader: &mut Reader, writer: &mut Writer, watchdog: &RefCell<Watchdog>) -> Result<Plan, End> {
        let ToSidecar::Hello { pid, .. } = receive(reader).await? else { return Err(out_of_turn()) };
        self.replica.meet_worker(pid, self.orders.steps_down);
        writer.send(&ToWorker::Load(self.orders.clone())).await?;
        let mut last_plan = None;
        loop {
            match (receive(reader).await?, last_plan.take()) {
                (ToSidecar::Planned(plan), _) => {
                    self.replica.set_plan(Plan::clone(&plan));
                    last_plan = Some(plan);
                }
                (ToSidecar::Loading(progress), plan) => {
                    self.replica.enter(State::Loading, Some(progress));
                    last_plan = plan;
                }
                (ToSidecar::Ready { work, took }, Some(plan)) => {
                    watchdog.borrow_mut().begin_serving(work, took);
                    return Ok(*plan);
                }
                _ => return Err(out_of_turn()),
            }
            watchdog.borrow_mut().reset();
        }
    }

    async fn watch(&self, watchdog: &RefCell<Watchdog>) -> End {
        let mut most_activity = None;
        loop {
            tokio::time::sleep(TICK).await;
            let (activity, is_loading) = (Some(self.replica.vitals().activity), !self.replica.has_worker());
            if is_loading && activity > most_activity {
                most_activity = activity;
                watchdog.borrow_mut().reset();
            }
            if let Some(silence) = watchdog.borrow_mut().tick(TICK) {
                return stalled(silence, is_loading);
            }
            if let Some(shortage) = self.replica.worker_critical_for(self.recovery.critical_for) {
                return End::Critical(shortage);
            }
            if self.orders.steps_down < MAX_STEPS_DOWN && self.recovery.steps_asked() > self.steps_asked {
                return End::SteppingDown;
            }
        }
    }
}

async fn receive(reader: &mut Reader) -> Result<ToSidecar, End> {
    match reader.receive().await? {
        None => Err(End::Gone),
        Some(ToSidecar::Failed(failure)) => Err(failure.into()),
        Some(message) => Ok(message),
    }
}

fn stalled(silence: Duration, is_loading: bool) -> End {
    let what = if is_loading { "the worker's load made no progress" } else { "the worker finished no step" };
    Failure::new(Reason::WorkerStalled, format!("{what} for {} s", silence.as_secs())).into()
}

fn out_of_turn() -> End {
    Failure::new(Reason::EngineError, "the worker sent a message out of turn").into()
}
