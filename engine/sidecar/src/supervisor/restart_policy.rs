//! What has gone wrong with the workers so far, and what the next one does differently for it. It does no I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use plimsoll_plan::{Bytes, Limits, MAX_STEPS_DOWN, Plan, Sizing};
use plimsoll_protocol::{Failure, HostMemory, Reason};

use crate::replica::pressure::clear_level;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A worker that lasts this long shows that the stalls before it are over.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);
/// This many faults of the device within this time, and the GPU is not to be trusted.
const WORN_OUT_AT: usize = 5;
const WEAR_LASTS: Duration = Duration::from_secs(600);
/// Less than this is the kernel's bookkeeping, or a shell.
const NOTABLE_NEIGHBOURS: Bytes = Bytes::mib(16);

#[derive(Debug, Default)]
pub(super) struct RestartPolicy {
    /// Workers in a row that did not come to serve.
    pub failed_starts: u32,
    pub stalls_in_a_row: u32,
    /// The steps down that the sidecar has taken by itself.
    steps_down: u32,
    /// Whether host memory has run short, so that other processes in the cgroup must be reckoned with.
    is_crowded: bool,
    has_been_critical: bool,
    /// The latest faults of the device, and the last one's words.
    faults: VecDeque<Instant>,
    last_fault: String,
}

impl RestartPolicy {
    /// The steps down for the next worker, given those that were `asked` for.
    pub(super) fn steps_down(&self, asked: u32) -> u32 {
        asked.saturating_add(self.steps_down).min(MAX_STEPS_DOWN)
    }

    /// Steps down from `steps`, where the limits were `last`, to the first step that lowers any. Returns that step.
    pub(super) fn step_down(&mut self, steps: u32, sizing: &Sizing, last: Option<Limits>) -> Option<u32> {
        let lowers = |step: &u32| {
            last.is_none_or(|last| {
                let Sizing { kv_tokens, max_step_tokens, max_sequences, .. } = sizing.stepped_down(&last, *step);
                (kv_tokens.unwrap_or_default(), max_step_tokens, max_sequences)
                    != (last.kv_tokens, Some(last.max_step_tokens), Some(last.max_sequences))
            })
        };
        let next = (steps + 1..=MAX_STEPS_DOWN).find(lowers)?;
        self.steps_down += next - steps;
        Some(next)
    }

    /// Counts a worker that was ended for critical pressure, after it had `lasted` so long.
    pub(super) fn is_first_shortage_lately(&mut self, lasted: Duration) -> bool {
        !std::mem::replace(&mut self.has_been_critical, true) || lasted > WEAR_LASTS
    }

    pub(super) fn note_crowding(&mut self) {
        self.is_crowded = true;
    }

    /// What the next worker may take, if other processes leave less than the `first` plan gave it.
    pub(super) fn memory_cap(&self, memory: Option<HostMemory>, first: &Plan, is_in_pod: bool) -> Option<Bytes> {
        let memory = memory.filter(|memory| self.is_crowded && memory.neighbours > NOTABLE_NEIGHBOURS)?;
        let sidecar = if is_in_pod { Bytes(0) } else { first.sidecar_bytes() };
        Some(clear_level(memory.limit) - memory.neighbours - sidecar)
            .filter(|&memory_cap| memory_cap < first.worker_bytes())
    }

    pub(super) fn note_run(&mut self, lasted: Duration, reason: Reason) {
        let earlier = if lasted < HEALTHY_AFTER { self.stalls_in_a_row } else { 0 };
        self.stalls_in_a_row = if reason == Reason::WorkerStalled { earlier + 1 } else { 0 };
    }

    pub(super) fn note_device_fault(&mut self, failure: &Failure, now: Instant) {
        self.faults.push_back(now);
        self.faults.drain(..self.faults.len().saturating_sub(WORN_OUT_AT));
        self.last_fault.clone_from(&failure.message);
    }

    /// The faults were a request's doing, not the device's.
    pub(super) fn forgive_device(&mut self) {
        self.faults.clear();
    }

    /// Why the pod should be replaced, if it should, and until when that holds.
    pub(super) fn wear(&self, now: Instant) -> Option<(String, Option<Instant>)> {
        let recent = self.faults.iter().filter(|&&time| now - time < WEAR_LASTS).count();
        let minutes = WEAR_LASTS.as_secs() / 60;
        let why = format!("the GPU has failed {recent} times in {minutes} minutes; last, {}", self.last_fault);
        (recent >= WORN_OUT_AT).then_some((why, Some(now + WEAR_LASTS)))
    }

    /// Counts a failure to start, and gives the pause before the next try.
    pub(super) fn pause(&mut self) -> Duration {
        self.failed_starts += 1;
        FIRST_PAUSE.saturating_mul(2u32.saturating_pow(self.failed_starts - 1)).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_plan::Tokens;

    use super::*;

    #[test]
    fn a_device_is_worn_out_only_by_faults_that_are_close_together_and_its_own() {
        let (start, mut policy) = (Instant::now(), RestartPolicy::default());
        let is_worn_after = |policy: &mut RestartPolicy, minute: u64| {
            let now = start + Duration::from_secs(60 * minute);
            policy.note_device_fault(&Failure::new(Reason::DeviceFault, "it broke"), now);
            policy.wear(now).is_some()
        };
        let worn = [0, 3, 6, 9, 12, 13, 14].map(|minute| is_worn_after(&mut policy, minute));
        assert_eq!(worn, [false, false, false, false, false, false, true]);
        policy.forgive_device();
        assert!(!is_worn_after(&mut policy, 15));
    }

    #[test]
    fn stepping_down_adds_to_what_was_asked_passes_over_idle_steps_and_is_bounded() {
        let tokens = Tokens(4096);
        let last = Limits::paged(tokens, 8, tokens, tokens);
        let ladder = |asked, sizing: Sizing| {
            let mut policy = RestartPolicy::default();
            Vec::from_iter(std::iter::from_fn(|| policy.step_down(policy.steps_down(asked), &sizing, Some(last))))
        };
        let cache = Sizing { kv_tokens: Some(tokens), ..Sizing::default() };
        assert_eq!((ladder(0, Sizing::default()), ladder(2, Sizing::default())), (vec![1, 2, 3, 4], vec![3, 4]));
        assert_eq!(ladder(0, cache), [2, 3, 4]);
        assert!(ladder(0, Sizing { max_step_tokens: Some(tokens), max_sequences: Some(8), ..cache }).is_empty());
    }
}
