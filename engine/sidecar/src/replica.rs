//! The replica's record: what it is doing, which worker it has, and how many requests are open.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use plimsoll_protocol::{DeviceFailure, Failure, KvUse, Load, Oom, OomKind, Progress, Report, RequestCounts, State};
use tokio::sync::watch;

use crate::allowance::Holdings;
use crate::answer::Usage;
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::pressure::PressureGauge;
use crate::worker::Link;

const OOMS_KEPT: usize = 10;

pub(crate) struct Replica {
    pub names: Vec<String>,
    pub started: jiff::Timestamp,
    pub metrics: Metrics,
    record: Mutex<Record>,
    /// Requests from their first byte until their last has been written.
    open: watch::Sender<usize>,
}

#[derive(Default)]
struct Record {
    /// But for the parts that [`Replica::report`] derives.
    report: Report,
    link: Option<Arc<Link>>,
    load: Load,
    pressure: PressureGauge,
    workers: u32,
    is_stopping: bool,
}

impl Replica {
    pub(crate) fn new(names: Vec<String>) -> prometheus::Result<Self> {
        Ok(Self {
            names,
            started: jiff::Timestamp::now(),
            metrics: Metrics::new()?,
            record: Mutex::default(),
            open: watch::Sender::new(0),
        })
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn report(&self) -> Report {
        let record = self.record();
        let total_tokens = record.report.plan.as_ref().map(|plan| plan.limits.kv_tokens).unwrap_or_default();
        let unfinished = record.link.as_ref().map_or(0, |link| link.unfinished());
        let running = record.load.running.min(unfinished);
        Report {
            state: record.state(),
            pressure: record.pressure.level(Instant::now()),
            restarts: record.workers.saturating_sub(1),
            kv: KvUse { used_tokens: record.load.kv_used, total_tokens },
            requests: RequestCounts { running, waiting: unfinished - running },
            ..record.report.clone()
        }
    }

    /// The worker to send new requests to, or in words why there is none.
    pub(crate) fn readiness(&self) -> Result<Arc<Link>, String> {
        let record = self.record();
        let Report { progress, failure, .. } = &record.report;
        let doing = match (record.state(), &record.link) {
            (State::Serving, Some(link)) => return Ok(Arc::clone(link)),
            (State::Downloading, _) => "it is downloading",
            (State::Loading, _) => "it is loading",
            (State::Recovering, _) => "the worker stopped, and is being restarted",
            (State::Draining, _) => "it is shutting down",
            (State::Failed, _) => "it failed to start",
            (State::Starting | State::Serving, _) => "it is waiting for the worker",
        };
        Err(match (progress, failure) {
            (Some(progress), _) => format!("{doing} ({} of {})", progress.done_bytes, progress.total_bytes),
            (None, Some(failure)) => format!("{doing}: {failure}"),
            (None, None) => doing.into(),
        })
    }

    /// The name to answer by: the one asked for, or else the first.
    pub(crate) fn resolve_name(&self, asked: Option<&str>) -> Result<String, ApiError> {
        let known = self.names.iter().find(|name| asked.is_none_or(|asked| asked == *name));
        let unknown = || ApiError::UnknownModel { asked: asked.unwrap_or_default().into(), served: self.names.clone() };
        known.cloned().ok_or_else(unknown)
    }

    pub(crate) fn open_request(self: &Arc<Self>) -> Result<(Arc<Link>, Ticket), ApiError> {
        let link = self.readiness().map_err(ApiError::NotReady)?;
        let most = link.plan.requests.max_open;
        if !self.open.send_if_modified(|open| (*open < most).then(|| *open += 1).is_some()) {
            return Err(ApiError::Overloaded(format!("{most} requests are open, which is the limit")));
        }
        Ok((link, Ticket { replica: Arc::clone(self), is_recorded: false, output: None }))
    }

    /// Returns when no request is open.
    pub(crate) async fn idle(&self) {
        _ = self.open.subscribe().wait_for(|open| *open == 0).await;
    }

    /// How many connections the plan has room for, once there is a plan.
    pub(crate) fn max_connections(&self) -> Option<usize> {
        self.record().report.plan.as_ref().map(|plan| plan.requests.max_connections())
    }

    /// A replica that has lost a worker is recovering until another serves, whatever the new one is doing.
    pub(crate) fn enter(&self, state: State, progress: Option<Progress>) {
        let report = &mut self.record().report;
        report.progress = progress;
        if (report.state, state) != (State::Recovering, State::Loading) {
            report.state = state;
        }
    }

    pub(crate) fn fail(&self, failure: Failure) {
        self.enter(State::Failed, None);
        self.record().report.failure = Some(failure);
    }

    pub(crate) fn stop_for_good(&self) {
        self.record().is_stopping = true;
    }

    pub(crate) fn meet_worker(&self, pid: u32) {
        let mut record = self.record();
        record.workers += 1;
        record.report.worker_pid = pid;
    }

    pub(crate) fn set_plan(&self, plan: plimsoll_plan::Plan) {
        self.record().report.plan = Some(plan);
    }

    pub(crate) fn serve_with(&self, link: Arc<Link>) {
        self.enter(State::Serving, None);
        let mut record = self.record();
        record.report.failure = None;
        record.link = Some(link);
    }

    pub(crate) fn set_load(&self, load: Load) {
        let mut record = self.record();
        self.metrics.preemptions.inc_by(load.preemptions.saturating_sub(record.load.preemptions));
        record.pressure.observe(load.kv_full, Instant::now());
        record.load = load;
    }

    /// Ends every open request with an error. Returns what the replica was doing.
    pub(crate) fn lose_worker(&self) -> State {
        self.set_load(Load::default());
        let mut record = self.record();
        record.link.take().inspect(|link| link.close());
        (record.report.worker_pid, record.report.progress) = (0, None);
        std::mem::replace(&mut record.report.state, State::Recovering)
    }

    pub(crate) fn record_oom(&self, kind: OomKind, phase: State, device: Option<DeviceFailure>) {
        let ooms = &mut self.record().report.ooms;
        ooms.push(Oom {
            number: ooms.last().map_or(1, |last| last.number + 1),
            action: "Restarted the worker".into(),
            time: format!("{:.0}", jiff::Timestamp::now()),
            kind,
            phase,
            requested_bytes: device.and_then(|device| device.requested_bytes),
            free_bytes: device.and_then(|device| device.free_bytes),
        });
        ooms.drain(..ooms.len().saturating_sub(OOMS_KEPT));
    }
}

impl Record {
    fn state(&self) -> State {
        if self.is_stopping { State::Draining } else { self.report.state }
    }
}

/// One open request's place, and its share of the output budget once it has one.
pub(crate) struct Ticket {
    replica: Arc<Replica>,
    is_recorded: bool,
    output: Option<Holdings>,
}

impl Ticket {
    pub(crate) fn holding(mut self, output: Holdings) -> Self {
        self.output = Some(output);
        self
    }

    /// Counts the end of a request that reached the worker.
    pub(crate) fn record(&mut self, usage: Usage, error: Option<&ApiError>) {
        self.is_recorded = true;
        self.replica.metrics.count_generation(usage, error.map_or("ok", |error| error.class().1));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.output.is_some() && !self.is_recorded {
            self.replica.metrics.count_generation(Usage::default(), "cancelled");
        }
        self.replica.open.send_modify(|open| *open -= 1);
    }
}
