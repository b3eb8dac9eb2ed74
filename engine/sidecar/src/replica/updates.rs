//! What the supervisor, the worker and the keeper tell the replica's record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plimsoll_host::MemoryCgroup;
use plimsoll_plan::{Bytes, Plan};
use plimsoll_protocol::{DeviceFailure, Failure, KernelReport, Oom, OomKind, Progress, SchedulerStats, State, Vitals};
use tokio::time::timeout;

use super::{Replica, Serving};
use crate::config::TICK;
use crate::error::ApiError;
use crate::link::{CrashOutcome, Link};
use crate::text::TextModel;

const OOMS_KEPT: usize = 10;
/// Long enough to write each open request its error.
const LAST_WORDS: Duration = Duration::from_secs(1);

impl Replica {
    /// A replica that has served is recovering until another worker does, whatever the new one is doing.
    pub(crate) fn enter(&self, state: State, progress: Option<Progress>) {
        let record = &mut *self.record();
        let report = &mut record.report;
        if state == State::Downloading && report.progress != progress {
            report.failure = None;
        }
        report.progress = progress;
        report.state = if state == State::Loading && record.serving.is_some() { State::Recovering } else { state };
    }

    /// Reports a trouble that does not yet stop what the replica is doing.
    pub(crate) fn note_failure(&self, failure: Failure) {
        self.record().report.failure = Some(failure);
    }

    pub(crate) fn note_keys(&self, count: usize) {
        self.record().report.has_no_keys = count == 0;
    }

    pub(crate) fn fail(&self, failure: Failure) {
        self.enter(State::Failed, None);
        self.note_failure(failure);
        // They were an earlier worker's, and none of them serves now.
        self.record().report.kernels = None;
    }

    pub(crate) fn set_beyond_repair(&self, why_and_until: Option<(String, Option<Instant>)>) {
        self.record().beyond_repair = why_and_until;
    }

    /// If only the engine's container was told to stop, the next one serves as usual.
    pub(crate) fn meet_keeper(&self) {
        let mut record = self.record();
        record.is_draining = record.is_stopping;
    }

    pub(crate) fn meet_worker(&self, pid: u32, steps_down: u32) {
        let mut record = self.record();
        record.workers += 1;
        (record.report.worker_pid, record.report.steps_down) = (pid, steps_down);
    }

    pub(crate) fn set_plan(&self, plan: Plan) {
        if plan.fits {
            self.enter(State::Loading, None);
        }
        self.record().report.plan = Some(plan);
    }

    /// A worker does not try the kernels that failed for those before it, so their warnings still hold.
    pub(crate) fn set_kernels(&self, kernels: KernelReport) {
        let mut record = self.record();
        record.kernels =
            KernelReport { warnings: [&record.kernels.warnings[..], &kernels.warnings].concat(), ..kernels };
        record.report.kernels = Some(record.kernels.clone());
    }

    /// A worker has answered its warm-up, `load_time` after it was started.
    pub(crate) fn serve(&self, plan: Plan, model: &Arc<TextModel>, load_time: Duration) -> Arc<Link> {
        self.enter(State::Serving, None);
        let mut record = self.record();
        (record.report.failure, record.holding_since, record.load_time) = (None, None, load_time);
        record.last_busy.get_or_insert_with(Instant::now);
        let serving = record.serving.get_or_insert_with(|| Serving::new(plan.clone(), Arc::clone(model)));
        serving.reopen(plan);
        Arc::clone(&serving.link)
    }

    pub(crate) fn set_stats(&self, stats: SchedulerStats) {
        let mut record = self.record();
        self.metrics.preemptions.inc_by(stats.preemptions.saturating_sub(record.stats.preemptions));
        self.metrics.drafted.inc_by(stats.drafted.saturating_sub(record.stats.drafted));
        self.metrics.accepted.inc_by(stats.accepted.saturating_sub(record.stats.accepted));
        record.gauges.observe_cache(stats.kv_full, Instant::now());
        record.stats = stats;
    }

    pub(crate) fn set_device_free(&self, free: Bytes) {
        self.record().gauges.observe_device(free, Instant::now());
    }

    pub(crate) fn set_vitals(&self, vitals: Vitals) {
        let record = &mut *self.record();
        record.vitals = vitals;
        let (Some(memory), Some(serving), State::Serving) = (vitals.memory, &record.serving, record.report.state)
        else {
            return;
        };
        let plan = serving.plan();
        let planned = if self.is_in_pod { plan.worker_bytes() } else { plan.host.total_bytes };
        if record.gauges.observe_worker(memory, planned, Instant::now()) {
            tracing::warn!("host memory is critical, at {} of {}: shedding caches", memory.unreclaimable, memory.limit);
            serving.link.shed();
        }
    }

    /// The worker is gone, or is about to be. Returns what the replica was doing.
    pub(crate) fn begin_recovery(&self) -> State {
        let (now, mut record) = (Instant::now(), self.record());
        record.gauges.forget_worker(now);
        record.stats = SchedulerStats::default();
        (record.report.worker_pid, record.report.progress) = (0, None);
        if record.serving.is_some() {
            record.holding_since.get_or_insert(now);
        }
        std::mem::replace(&mut record.report.state, State::Recovering)
    }

    /// Once recovery has begun, sets the worker's requests aside for the next. One of them may have caused a sudden end.
    pub(crate) fn lose_worker(&self, cause: &str, is_sudden: bool) -> CrashOutcome {
        let mut record = self.record();
        record.report.last_exit = Some(cause.into());
        let outcome = record
            .serving
            .as_ref()
            .map(|serving| serving.link.lose_worker(is_sudden.then_some(cause)))
            .unwrap_or_default();
        self.metrics.resumes.inc_by(outcome.resumed as u64);
        outcome
    }

    pub(crate) fn record_oom(&self, kind: OomKind, phase: State, device: Option<DeviceFailure>, action: String) {
        self.metrics.count_oom(kind);
        let ooms = &mut self.record().report.ooms;
        ooms.push(Oom {
            number: ooms.last().map_or(1, |last| last.number + 1),
            time: format!("{:.0}", jiff::Timestamp::now()),
            kind,
            phase,
            requested_bytes: device.and_then(|device| device.requested_bytes),
            free_bytes: device.and_then(|device| device.free_bytes),
            gpu: device.and_then(|device| device.gpu),
            action,
        });
        ooms.drain(..ooms.len().saturating_sub(OOMS_KEPT));
    }

    /// Ends the held requests, and refuses new ones until a worker serves.
    pub(crate) fn give_up(&self, why: &str) {
        self.end_requests(ApiError::WorkerDied(why.into()));
    }

    fn end_requests(&self, error: ApiError) {
        self.record().serving.iter().for_each(|serving| serving.link.close(error.clone()));
    }

    /// Ends every open request with `error`, and gives it time to be written.
    pub(crate) async fn abandon(&self, error: ApiError) {
        self.end_requests(error);
        _ = timeout(LAST_WORDS, self.idle()).await;
    }

    /// Turns unready, and returns when every open request has finished or has been told that it will not.
    pub(crate) async fn drain(&self) {
        self.record().is_draining = true;
        if timeout(self.recovery.drain_for, self.idle()).await.is_err() {
            self.abandon(ApiError::ShutDown).await;
        }
    }

    /// The sidecar itself has been told to stop. In a pod, that comes after the engine's container has ended for good.
    pub(crate) fn stop_for_good(&self) {
        self.record().is_stopping = true;
        if self.is_in_pod && !self.has_worker() {
            self.end_requests(ApiError::ShutDown);
        }
    }

    /// Keeps the deadline of held requests, and in a pod watches the sidecar's own cgroup.
    pub(crate) async fn keep_time(&self) -> ! {
        let own_cgroup = MemoryCgroup::own().filter(|_| self.is_in_pod);
        loop {
            tokio::time::sleep(TICK).await;
            let (now, fill) = (Instant::now(), own_cgroup.as_ref().and_then(MemoryCgroup::fill));
            let record = &mut *self.record();
            let Some(serving) = &record.serving else { continue };
            if let Some(fill) = fill {
                record.gauges.observe_sidecar(fill.unreclaimable, serving.plan().sidecar_bytes(), fill.limit, now);
            }
            let deadline = self.recovery.hold_for(record.load_time);
            if record.holding_since.is_some_and(|since| now - since >= deadline) && !serving.link.is_closed() {
                let why = format!("none has served for {} s, and {}", deadline.as_secs(), record.why_not_serving());
                serving.link.close(ApiError::WorkerDied(why));
            }
        }
    }
}
