//! How short of memory the replica is, from the KV cache, the device's margin and the cgroups. It does no I/O.

mod cache;

use std::time::{Duration, Instant};

use plimsoll_plan::{Bytes, MARGIN};
use plimsoll_protocol::{HostMemory, Pressure, Shortage, ShortageReason};

use self::cache::CacheGauge;

/// An alarm lasts at least this long after the last reading that was not clearly good.
const CLEAR_AFTER: Duration = Duration::from_secs(3);

/// What a cgroup holds when it is near its limit.
pub(crate) fn alarm_level(limit: Bytes) -> Bytes {
    Bytes(limit.0 / 100 * 95)
}

/// What it must fall to again.
pub(crate) fn clear_level(limit: Bytes) -> Bytes {
    Bytes(limit.0 / 100 * 92)
}

#[derive(Debug, Default)]
pub(crate) struct Gauges {
    cache: CacheGauge,
    device: Alarm,
    worker: Alarm,
    sidecar: Alarm,
    /// What the worker had when it was told to shed. It will take that back, so it still counts.
    before_shedding: Bytes,
}

impl Gauges {
    pub(crate) fn observe_cache(&mut self, is_full: bool, now: Instant) {
        self.cache.observe(is_full, now);
    }

    pub(crate) fn observe_device(&mut self, free: Bytes, now: Instant) {
        let words = || format!("the GPU has {free} free, and the plan keeps {MARGIN} for its margin");
        self.device.observe((free.0 < MARGIN.0 / 4).then(words), free.0 >= MARGIN.0 / 2, now);
    }

    /// Returns whether the alarm has just gone off, so that the worker should shed its caches.
    pub(crate) fn observe_worker(&mut self, memory: HostMemory, planned: Bytes, now: Instant) -> bool {
        let used = memory.unreclaimable + (self.before_shedding - memory.worker);
        let was_raised = self.worker.0.is_some();
        self.worker.observe_cgroup("the engine", used, planned, memory.limit, now);
        let is_new = !was_raised && self.worker.0.is_some();
        if is_new {
            self.before_shedding = self.before_shedding.max(memory.worker);
        }
        is_new
    }

    pub(crate) fn observe_sidecar(&mut self, used: Bytes, planned: Bytes, limit: Bytes, now: Instant) {
        self.sidecar.observe_cgroup("the sidecar", used, planned, limit, now);
    }

    /// What was seen of a worker that has gone says nothing of the next.
    pub(crate) fn forget_worker(&mut self, now: Instant) {
        self.cache.observe(false, now);
        (self.device, self.worker, self.before_shedding) = Default::default();
    }

    pub(crate) fn level(&self, now: Instant) -> (Pressure, Option<Shortage>) {
        use ShortageReason::*;
        let alarms = [(&self.worker, HostMemoryLow), (&self.device, DeviceMemoryLow), (&self.sidecar, HostMemoryLow)];
        let raised = alarms.into_iter().find_map(|(alarm, reason)| Some((reason, alarm.0.as_ref()?.message.clone())));
        let (level, cause) = match (raised, self.cache.level(now)) {
            (Some(cause), _) => (Pressure::Critical, Some(cause)),
            (None, Pressure::Normal) => (Pressure::Normal, None),
            (None, level) => (level, Some((KvCacheFull, "the KV cache is full, and requests wait for it".into()))),
        };
        (level, cause.map(|(reason, message)| Shortage { reason, message }))
    }

    /// The shortage that another worker could mend, if it has lasted for `time`.
    pub(crate) fn worker_critical_for(&self, time: Duration, now: Instant) -> Option<String> {
        self.worker.lasting(time, now).or_else(|| self.device.lasting(time, now))
    }

    /// The shortage that only another sidecar could mend, if it has lasted for `time`.
    pub(crate) fn sidecar_critical_for(&self, time: Duration, now: Instant) -> Option<String> {
        self.sidecar.lasting(time, now)
    }
}

/// It goes off at one level and clears at a lower one, so that it does not flap.
#[derive(Debug, Default)]
struct Alarm(Option<Raised>);

#[derive(Debug)]
struct Raised {
    message: String,
    since: Instant,
    last_not_good: Instant,
}

impl Alarm {
    fn lasting(&self, time: Duration, now: Instant) -> Option<String> {
        self.0.as_ref().filter(|raised| now - raised.since >= time).map(|raised| raised.message.clone())
    }

    fn observe(&mut self, trouble: Option<String>, is_good: bool, now: Instant) {
        match &mut self.0 {
            None => self.0 = trouble.map(|message| Raised { message, since: now, last_not_good: now }),
            Some(raised) if !is_good => raised.last_not_good = now,
            Some(raised) if now - raised.last_not_good >= CLEAR_AFTER => self.0 = None,
            Some(_) => {}
        }
    }

    /// Use within the plan is never critical, however near the limit the plan is.
    fn observe_cgroup(&mut self, whose: &str, used: Bytes, planned: Bytes, limit: Bytes, now: Instant) {
        let words = || format!("{whose} holds {used} of its {limit} of host memory, and its plan is {planned}");
        let is_bad = used > planned && used >= alarm_level(limit);
        self.observe(is_bad.then(words), used <= planned.max(clear_level(limit)), now);
    }
}

#[cfg(test)]
mod tests {
    use Pressure::*;

    use super::*;

    /// The level after each reading, two seconds apart, of what a cgroup of 1,000 MiB and its worker hold.
    fn levels<const N: usize>(planned: u64, readings: [(u64, u64); N]) -> [Pressure; N] {
        let (mut now, mut gauges) = (Instant::now(), Gauges::default());
        readings.map(|(all, worker)| {
            now += Duration::from_secs(2);
            let [limit, unreclaimable, worker, neighbours] = [1000, all, worker, all - worker].map(Bytes::mib);
            gauges.observe_worker(HostMemory { limit, unreclaimable, worker, neighbours }, Bytes::mib(planned), now);
            gauges.level(now).0
        })
    }

    #[test]
    fn host_memory_is_critical_only_past_the_plan_and_near_the_limit() {
        assert_eq!(levels(1000, [(999, 999)]), [Normal]);
        let readings = [940, 960, 930, 930, 930, 900, 900].map(|all| (all, 800));
        assert_eq!(levels(800, readings), [Normal, Critical, Critical, Critical, Critical, Critical, Normal]);
    }

    #[test]
    fn shedding_does_not_clear_an_alarm_whose_cause_is_still_there() {
        let readings = [(960, 800), (660, 500), (660, 500), (660, 500), (500, 500), (500, 500)];
        assert_eq!(levels(800, readings), [Critical, Critical, Critical, Critical, Critical, Normal]);
    }

    #[test]
    fn a_device_without_its_margin_asks_for_a_new_plan_in_time() {
        let (start, mut gauges, minute) = (Instant::now(), Gauges::default(), Duration::from_secs(60));
        gauges.observe_device(Bytes(MARGIN.0 / 3), start);
        assert_eq!(gauges.level(start), (Normal, None));
        gauges.observe_device(Bytes::mib(1), start);
        assert_eq!(gauges.level(start).1.unwrap().reason, ShortageReason::DeviceMemoryLow);
        let is_due = [start + minute / 2, start + minute].map(|now| gauges.worker_critical_for(minute, now).is_some());
        assert_eq!(is_due, [false, true]);
    }
}
