//! Tells an OOM kill by the last readings of the engine's memory.
//!
//! On cgroup v2 the kernel kills the keeper with its worker, so nothing is left there to say why.

use plimsoll_plan::Bytes;
use plimsoll_protocol::HostMemory;

use crate::replica::pressure::alarm_level;

/// The latest reading of a worker's cgroup, and its growth since the one before.
#[derive(Default)]
pub(super) struct MemoryTrend(Option<(HostMemory, Bytes)>);

impl MemoryTrend {
    pub(super) fn observe(&mut self, reading: Option<HostMemory>) {
        let growth = |now: HostMemory| self.0.map_or(Bytes(0), |(last, _)| now.unreclaimable - last.unreclaimable);
        self.0 = reading.map(|now| (now, growth(now)));
    }

    /// Whether it was past its plan and at its limit, or would be within two more readings.
    pub(super) fn was_running_out(&self, planned: Bytes) -> bool {
        self.0.is_some_and(|(last, growth)| {
            let projected = last.unreclaimable + growth * 2;
            projected > planned && projected >= alarm_level(last.limit)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn was_running_out(planned: u64, readings: &[u64]) -> bool {
        let mut trend = MemoryTrend::default();
        for &used in readings {
            let [limit, unreclaimable, worker, neighbours] = [1000, used, used, 0].map(Bytes::mib);
            trend.observe(Some(HostMemory { limit, unreclaimable, worker, neighbours }));
        }
        trend.was_running_out(Bytes::mib(planned))
    }

    #[test]
    fn only_a_worker_at_its_limit_or_racing_to_it_was_running_out() {
        assert!(was_running_out(800, &[960, 960]) && was_running_out(0, &[400, 700]));
        assert!(!was_running_out(800, &[800, 810]) && !was_running_out(800, &[960, 800]));
        assert!(!was_running_out(990, &[980, 980]) && !was_running_out(0, &[700]) && !was_running_out(0, &[]));
    }
}
