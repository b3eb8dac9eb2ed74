//! All that is said to and by one worker, from its hello to its end.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::poll_immediate;
use plimsoll_plan::{MAX_STEPS_DOWN, Plan};
use plimsoll_protocol::{Failure, LoadConfig, Reason, State, ToSidecar, ToWorker};
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::socket::{self, Reader, Writer};
use super::watchdog::Watchdog;
use crate::config::{Recovery, TICK};
use crate::replica::Replica;
use crate::text::TextModel;

/// How long a stalled worker on several GPUs has to say which of them hangs.
const INQUIRY: Duration = Duration::from_secs(6);

/// A worker that has been told what to load.
pub(crate) struct Worker {
    pub load_config: LoadConfig,
    /// The part of its steps down that was asked for from outside.
    pub steps_asked: u32,
    socket: (Reader, Writer),
}

impl Worker {
    pub(crate) async fn load(socket: UnixStream, load_config: LoadConfig, steps_asked: u32) -> Result<Self, Failure> {
        let mut socket = socket::split(socket);
        socket.1.send(&ToWorker::Load(load_config.clone())).await?;
        Ok(Self { load_config, steps_asked, socket })
    }
}

pub(crate) struct Session<'a> {
    pub replica: &'a Replica,
    pub model: &'a Arc<TextModel>,
    pub api: SocketAddr,
    pub recovery: &'a Recovery,
    pub stalls_in_a_row: u32,
}

/// Why a session is over.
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

impl Session<'_> {
    /// Returns when the worker is gone, or should be, and closes the socket.
    pub(crate) async fn run(&self, worker: Worker) -> End {
        let Worker { load_config, steps_asked, socket: (mut reader, mut writer) } = worker;
        let watchdog = RefCell::new(Watchdog::new(self.recovery.stall_after, self.stalls_in_a_row));
        let inquiry = Notify::new();
        tokio::select! {
            biased;
            Err(end) = self.exchange(&mut reader, &mut writer, &watchdog, &inquiry, load_config.steps_down) => end,
            end = self.watch(&watchdog, &inquiry, &load_config, steps_asked) => end,
        }
    }

    async fn exchange(
        &self,
        reader: &mut Reader,
        writer: &mut Writer,
        watchdog: &RefCell<Watchdog>,
        inquiry: &Notify,
        steps_down: u32,
    ) -> Result<Infallible, End> {
        let start = Instant::now();
        let ToSidecar::Hello { pid, .. } = receive(reader).await? else { return Err(out_of_turn()) };
        self.replica.meet_worker(pid, steps_down);
        let plan = tokio::select! {
            plan = self.load(reader, watchdog) => plan?,
            Err(end) = speak(writer, std::future::pending, inquiry) => return Err(end),
        };
        let (limits, names) = (plan.limits, self.replica.names.join(", "));
        let link = self.replica.serve(plan, self.model, start.elapsed());
        let (max_context, kv_tokens) = (limits.max_context.0, limits.kv_tokens.0);
        tracing::info!(max_context, kv_tokens, "serving {names} at http://{}", self.api);

        let listen = async {
            let mut last_beat = Instant::now();
            loop {
                match in_turn(receive(reader)).await? {
                    ToSidecar::Stepped { events, load: stats, next } => {
                        watchdog.borrow_mut().beat(std::mem::replace(&mut last_beat, Instant::now()).elapsed(), next);
                        self.replica.set_stats(stats);
                        link.deliver(events, stats.last_id, next.is_some());
                    }
                    ToSidecar::DeviceFree(free) => self.replica.set_device_free(free),
                    ToSidecar::GrammarDied(cause) => self.replica.metrics.count_grammar_death(&cause),
                    _ => return Err(out_of_turn()),
                }
            }
        };
        tokio::select! {
            end = listen => end,
            end = speak(writer, || link.next_message(), inquiry) => end,
        }
    }

    async fn load(&self, reader: &mut Reader, watchdog: &RefCell<Watchdog>) -> Result<Plan, End> {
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
                (ToSidecar::Kernels(kernels), plan) => {
                    self.replica.set_kernels(*kernels);
                    last_plan = plan;
                }
                (ToSidecar::Ready { ops, took }, Some(plan)) => {
                    watchdog.borrow_mut().begin_serving(ops, took);
                    return Ok(*plan);
                }
                _ => return Err(out_of_turn()),
            }
            watchdog.borrow_mut().reset();
        }
    }

    async fn watch(
        &self,
        watchdog: &RefCell<Watchdog>,
        inquiry: &Notify,
        load_config: &LoadConfig,
        steps_asked: u32,
    ) -> End {
        let mut most_activity = None;
        loop {
            tokio::time::sleep(TICK).await;
            let (activity, is_loading) = (Some(self.replica.vitals().activity), !self.replica.has_worker());
            if is_loading && activity > most_activity {
                most_activity = activity;
                watchdog.borrow_mut().reset();
            }
            let too_long = watchdog.borrow_mut().tick(TICK);
            if let Some(silence) = too_long {
                if load_config.sizing.gpu_count() > 1 {
                    // If the worker answers, its own account ends the session first.
                    inquiry.notify_one();
                    tokio::time::sleep(INQUIRY).await;
                }
                return stalled(silence, is_loading);
            }
            if let Some(shortage) = self.replica.worker_critical_for(self.recovery.critical_for) {
                return End::Critical(shortage);
            }
            if load_config.steps_down < MAX_STEPS_DOWN && self.recovery.steps_asked() > steps_asked {
                return End::SteppingDown;
            }
        }
    }
}

/// Sends messages until there is an inquiry, which is the last.
async fn speak<F: Future<Output = ToWorker>>(
    writer: &mut Writer,
    next_message: impl Fn() -> F,
    inquiry: &Notify,
) -> Result<Infallible, End> {
    loop {
        tokio::select! {
            biased;
            () = inquiry.notified() => break writer.send(&ToWorker::GiveUp).await?,
            message = next_message() => writer.send(&message).await?,
        }
    }
    std::future::pending().await
}

/// Lets other tasks run first if `task` has no need to wait, or a backlog of steps would keep the probes out.
/// To yield after every step would cost a system call each time.
async fn in_turn<T>(task: impl Future<Output = T>) -> T {
    let mut task = pin!(task);
    let Some(outcome) = poll_immediate(&mut task).await else { return task.await };
    tokio::task::yield_now().await;
    outcome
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
