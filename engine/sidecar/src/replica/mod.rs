//! The replica's record: what it is doing, which worker it has, and how many requests are open.
//!
//! This file answers the probes, and `permit` admits requests. `updates` is how the record comes to know things.

mod metrics;
mod names;
mod permit;
pub(crate) mod pressure;
pub(crate) mod request_log;
mod serving;
mod updates;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use names::{Adapters, ServedModel};
pub(crate) use permit::{Meter, Permit};
use plimsoll_plan::Plan;
use plimsoll_protocol::{Demand, KernelReport, KvUse, Pressure, Report, RequestCounts, SchedulerStats, State, Vitals};
pub(crate) use serving::Serving;
use tokio::sync::watch;

use self::metrics::Metrics;
use self::pressure::Gauges;
use crate::config::Recovery;
use crate::error::ApiError;

pub(crate) struct Replica {
    pub names: Vec<String>,
    pub started: jiff::Timestamp,
    pub metrics: Metrics,
    /// In a pod the worker has a container of its own. Elsewhere it shares the sidecar's cgroup.
    pub is_in_pod: bool,
    recovery: Recovery,
    record: Mutex<Record>,
    /// Requests from their first byte until their last has been written.
    open: watch::Sender<usize>,
    opened: AtomicU64,
}

#[derive(Default)]
struct Record {
    /// But for the parts that [`Replica::report`] derives.
    report: Report,
    /// From the first worker that served.
    serving: Option<Arc<Serving>>,
    /// Of the last worker that tested them, whether or not it serves.
    kernels: KernelReport,
    adapters: Adapters,
    stats: SchedulerStats,
    vitals: Vitals,
    gauges: Gauges,
    workers: u32,
    is_draining: bool,
    /// Whether the sidecar itself has been told to stop, so that no later keeper ends the drain.
    is_stopping: bool,
    load_time: Duration,
    /// When the last worker that served was lost, until there is another.
    holding_since: Option<Instant>,
    last_busy: Option<Instant>,
    /// Why the pod should be replaced, and until when that holds.
    beyond_repair: Option<(String, Option<Instant>)>,
}

impl Replica {
    pub(crate) fn new(names: Vec<String>, recovery: Recovery, is_in_pod: bool) -> prometheus::Result<Self> {
        let report = Report { instance: format!("{:016x}", fastrand::u64(..)), ..Report::default() };
        Ok(Self {
            names,
            started: jiff::Timestamp::now(),
            metrics: Metrics::new()?,
            is_in_pod,
            recovery,
            record: Mutex::new(Record { report, ..Record::default() }),
            open: watch::Sender::new(0),
            opened: AtomicU64::new(0),
        })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn failed_kernels(&self) -> BTreeSet<String> {
        self.record().kernels.failed.clone()
    }

    pub(crate) fn report(&self) -> Report {
        let open = *self.open.borrow();
        let record = self.record();
        let total_tokens = record.report.plan.as_ref().map(|plan| plan.limits.kv_tokens).unwrap_or_default();
        let unfinished = record.serving.as_ref().map_or(0, |serving| serving.unfinished());
        let running = record.stats.running.min(unfinished);
        let now = Instant::now();
        let (pressure, shortage) = record.gauges.level(now);
        let broken = record.beyond_repair.clone().filter(|(_, until)| until.is_none_or(|until| now < until));
        let swollen = || record.gauges.sidecar_critical_for(self.recovery.critical_for, now);
        Report {
            state: record.state(),
            pressure,
            shortage,
            beyond_repair: broken.map(|(why, _)| why).or_else(swollen),
            restarts: record.workers.saturating_sub(1),
            kv: KvUse { used_tokens: record.stats.kv_used, total_tokens },
            requests: RequestCounts { running, waiting: unfinished - running },
            held_requests: if record.holding_since.is_some() { unfinished } else { 0 },
            demand: Demand {
                wanted_tokens: record.serving.as_ref().map(|serving| serving.link.wanted_tokens()).unwrap_or_default(),
                clients: open,
                idle_seconds: record.last_busy.filter(|_| open == 0).map_or(0, |time| time.elapsed().as_secs()),
            },
            adapters: record.adapters.all.iter().map(|(report, _)| report.clone()).collect(),
            ..record.report.clone()
        }
    }

    /// In words, why new requests are better sent elsewhere.
    pub(crate) fn readiness(&self) -> Result<(), String> {
        let record = self.record();
        match (record.state(), record.gauges.level(Instant::now())) {
            (State::Serving, (level, Some(shortage))) if level >= self.recovery.unready_at => {
                Err(format!("memory pressure is {level:?}: {}", shortage.message))
            }
            (State::Serving, _) if record.report.has_no_keys => Err("there is no API key in --api-keys-dir".into()),
            (State::Serving, _) if record.adapters.are_awaited => Err("it is waiting for its adapters".into()),
            (State::Serving, _) => Ok(()),
            _ => Err(record.why_not_serving()),
        }
    }

    /// Returns when no request is open.
    pub(crate) async fn idle(&self) {
        _ = self.open.subscribe().wait_for(|open| *open == 0).await;
    }

    /// A part of the latest plan, once there is one. Its worker may be yet to serve.
    pub(crate) fn planned<T>(&self, part: impl FnOnce(&Plan) -> T) -> Option<T> {
        self.record().report.plan.as_ref().map(part)
    }

    /// The plan of the last worker that served.
    pub(crate) fn served_plan(&self) -> Option<Arc<Plan>> {
        self.record().serving.as_ref().map(|serving| serving.plan())
    }

    /// Whether a worker has loaded, and is still there.
    pub(crate) fn has_worker(&self) -> bool {
        self.record().report.state == State::Serving
    }

    pub(crate) fn vitals(&self) -> Vitals {
        self.record().vitals
    }

    /// The shortage that another worker could mend, if it has lasted for `time`.
    pub(crate) fn worker_critical_for(&self, time: Duration) -> Option<String> {
        self.record().gauges.worker_critical_for(time, Instant::now())
    }
}

impl Record {
    fn state(&self) -> State {
        if self.is_draining { State::Draining } else { self.report.state }
    }

    fn admitting(&self) -> Result<Arc<Serving>, ApiError> {
        let serving = self.serving.clone().filter(|serving| !self.is_draining && !serving.link.is_closed());
        match (serving, self.gauges.level(Instant::now())) {
            (None, _) => Err(ApiError::NotReady(self.why_not_serving())),
            (_, (Pressure::Critical, Some(shortage))) => Err(ApiError::MemoryPressure(shortage.message)),
            (Some(serving), _) => Ok(serving),
        }
    }

    fn why_not_serving(&self) -> String {
        let Report { progress, failure, last_exit, .. } = &self.report;
        let failure = failure.as_ref().map(|failure| &failure.message);
        let (doing, cause) = match self.state() {
            State::Downloading => ("it is downloading", failure),
            State::Loading => ("it is loading", None),
            State::Recovering => ("the worker stopped, and is being restarted", last_exit.as_ref()),
            State::Draining => ("it is shutting down", None),
            State::Failed => ("it failed to start", failure),
            State::Starting | State::Serving => ("it is waiting for the worker", None),
        };
        let progress = progress.map(|progress| format!(" ({} of {})", progress.done_bytes, progress.total_bytes));
        let cause = cause.map(|cause| format!(": {cause}"));
        format!("{doing}{}{}", progress.unwrap_or_default(), cause.unwrap_or_default())
    }
}
