//! Decides how long a worker may be silent.

use std::time::Duration;

use plimsoll_protocol::OpCount;

/// A step may take this many times as long as the steps before it suggest.
const STEP_MARGIN: f64 = 10.0;
/// Compiling kernels and capturing graphs show no progress, so a load gets this many times the least.
const LOAD_MARGIN: f64 = 12.0;
/// The weight that the steps before keep at each step.
const MEMORY: f64 = 0.9;
const MOST_DOUBLINGS: u32 = 3;

/// Counts silence in ticks, so that a time in which the sidecar itself did not run is not held against the worker.
#[derive(Debug)]
pub(super) struct Watchdog {
    least: Duration,
    /// It doubles with each worker in a row that stalled, in case they were only slow.
    patience: f64,
    /// The recent steps' time and operations. There are none during a load.
    pace: Option<(Duration, OpCount)>,
    /// The step that has begun, and the one before it, which a GPU may still be running.
    under_way: [OpCount; 2],
    silence: Duration,
}

impl Watchdog {
    pub(super) fn new(least: Duration, stalls_in_a_row: u32) -> Self {
        let patience = f64::from(1 << stalls_in_a_row.min(MOST_DOUBLINGS));
        Self { least, patience, pace: None, under_way: [OpCount(0.0); 2], silence: Duration::ZERO }
    }

    /// A load has made progress.
    pub(super) fn reset(&mut self) {
        self.silence = Duration::ZERO;
    }

    /// The load is over, and its warm-up gives the first pace.
    pub(super) fn begin_serving(&mut self, ops: OpCount, took: Duration) {
        self.pace = Some((took, ops));
        self.reset();
    }

    /// A heartbeat has come, `after` the one before.
    pub(super) fn beat(&mut self, after: Duration, next: Option<OpCount>) {
        let [OpCount(done), _] = self.under_way;
        if let Some((time, OpCount(ops))) = self.pace.as_mut().filter(|_| done > 0.0) {
            (*time, *ops) = (time.mul_f64(MEMORY) + after, *ops * MEMORY + done);
        }
        self.under_way = [next.unwrap_or_default(), OpCount(done)];
        self.reset();
    }

    /// Counts `tick` of silence. Returns all of the silence, once it is too long.
    pub(super) fn tick(&mut self, tick: Duration) -> Option<Duration> {
        self.silence += tick;
        let (least, [OpCount(now), OpCount(before)]) = (self.least.as_secs_f64(), self.under_way);
        let allowed = match self.pace {
            None => least * LOAD_MARGIN,
            Some((time, OpCount(ops))) => least + time.as_secs_f64() * (now + before) / ops.max(1.0) * STEP_MARGIN,
        };
        (self.silence.as_secs_f64() > allowed * self.patience).then_some(self.silence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn barks_after(watchdog: &mut Watchdog) -> u64 {
        std::iter::repeat_with(|| watchdog.tick(SECOND)).flatten().next().unwrap().as_secs()
    }

    #[test]
    fn the_time_allowed_follows_the_steps_work_and_the_machines_pace() {
        let mut watchdog = Watchdog::new(10 * SECOND, 0);
        watchdog.begin_serving(OpCount(100.0), SECOND);
        assert_eq!(barks_after(&mut watchdog), 11, "when idle");
        watchdog.beat(SECOND, Some(OpCount(3000.0)));
        assert_eq!(barks_after(&mut watchdog), 311);
        (0..200).for_each(|_| watchdog.beat(SECOND, Some(OpCount(3000.0))));
        assert!((30..=31).contains(&barks_after(&mut watchdog)));
    }

    #[test]
    fn after_a_stall_even_a_small_step_gets_longer() {
        let mut watchdog = Watchdog::new(10 * SECOND, 1);
        watchdog.begin_serving(OpCount(100.0), SECOND);
        assert_eq!(barks_after(&mut watchdog), 21);
    }

    #[test]
    fn a_load_is_never_too_slow_while_it_makes_progress() {
        let mut watchdog = Watchdog::new(10 * SECOND, 0);
        for _ in 0..100 {
            assert_eq!(watchdog.tick(100 * SECOND), None);
            watchdog.reset();
        }
        assert_eq!(barks_after(&mut watchdog), 121);
        assert_eq!([1, 9].map(|stalls| barks_after(&mut Watchdog::new(10 * SECOND, stalls))), [241, 961]);
    }
}
