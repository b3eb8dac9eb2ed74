//! Times each operation's candidates on the card, and keeps the fastest.

pub(crate) mod benchmark;
mod cache;
pub(crate) mod rig;
pub(crate) mod speed;
pub(crate) mod variants;

use std::time::{Duration, Instant};

use plimsoll_plan::Bytes;
use plimsoll_protocol::KernelReport;

use self::cache::Cache;
use crate::driver::free_memory;
use crate::error::Result;
use crate::self_test::fill_with_noise;
use crate::tuning::rig::{Rig, Span};
use crate::tuning::variants::{Choices, Operation, Variant};
use crate::{KernelMode, Settings};

/// No candidate is begun after this, which leaves the slowest of them time to end within 20 s.
const MOST_TIME: Duration = Duration::from_secs(18);
/// The code of each further algorithm of cuBLASLt that is tried stays on the card, and comes out of the KV cache.
const MOST_MEMORY: Bytes = Bytes::mib(96);
/// A smaller gain on the default may be noise.
const LEAST_GAIN: f64 = 0.02;
/// The keys that a sequence has already, where attention is timed.
const CONTEXT: usize = 1024;

/// The variant for each operation and number of rows, as `settings` ask.
pub(crate) fn choose(rig: &Rig, settings: &Settings, report: &mut KernelReport) -> Result<Choices> {
    choose_within(rig, settings, report, MOST_TIME)
}

pub(crate) fn choose_within(
    rig: &Rig,
    settings: &Settings,
    report: &mut KernelReport,
    most_time: Duration,
) -> Result<Choices> {
    let (decoder, start, is_plain) = (rig.decoder, Instant::now(), settings.kernels == KernelMode::Plain);
    let mut choices = Choices::new(decoder, |candidates| if is_plain { Variant::Plain } else { candidates[0] });
    let has_choice = |&(operation, rows): &(Operation, usize)| decoder.candidates(operation, rows).len() > 1;
    let mut open: Vec<_> = choices.0.keys().copied().filter(has_choice).collect();
    report.tuning.untimed = open.len();
    if settings.kernels != KernelMode::Tuned {
        return Ok(choices);
    }

    let mut cache = Cache::open(decoder, settings.kernel_cache.as_deref())?;
    if open.iter().any(|&(operation, rows)| cache.get(operation, rows).is_none()) {
        decoder
            .operations()
            .into_iter()
            .filter(|it| matches!(it, Operation::Launch | Operation::Experts(_) | Operation::Gemm(_)))
            .try_for_each(|it| fill_with_noise(rig, it))?;
    }
    // Small steps are the quickest to time, and gain the most.
    open.sort_by_key(|&(operation, rows)| (rows, operation));
    let mut tuner = Tuner { rig, report, deadline: start + most_time, code: Bytes(0) };
    for (operation, rows) in open {
        let kept = cache.get(operation, rows);
        let fastest = kept.map_or_else(|| tuner.fastest(&choices, operation, rows), Ok)?;
        cache.set(operation, rows, fastest);
        if let Some(variant) = fastest {
            choices.0.insert((operation, rows), variant);
            let tuning = &mut tuner.report.tuning;
            *if kept.is_some() { &mut tuning.cached } else { &mut tuning.timed } += 1;
            tuning.untimed -= 1;
        }
    }
    // Layers that share their matrices find them in L2, which would mislead every later start.
    if !decoder.arena.has_stand_ins() {
        cache.save();
    }
    if tuner.code > MOST_MEMORY {
        tracing::warn!("cuBLASLt's further algorithms took {} of the card, so not all were timed", tuner.code);
    }
    report.tuning.milliseconds = start.elapsed().as_millis() as u64;
    let plimsoll_protocol::Tuning { timed, cached, untimed, milliseconds } = report.tuning;
    tracing::info!(timed, cached, untimed, milliseconds, "chose the kernels");
    Ok(choices)
}

struct Tuner<'a> {
    rig: &'a Rig<'a>,
    report: &'a mut KernelReport,
    deadline: Instant,
    /// What cuBLASLt's further algorithms have taken of the card.
    code: Bytes,
}

impl Tuner<'_> {
    /// `None` if there was no time left to try any.
    fn fastest(&mut self, choices: &Choices, operation: Operation, rows: usize) -> Result<Option<Variant>> {
        let (rig, mut fastest, mut to_beat) = (self.rig, None, f64::INFINITY);
        let spans: Vec<Span> = match operation {
            Operation::Decode | Operation::Launch => vec![(CONTEXT, 1); rows],
            _ => vec![(CONTEXT, rows)],
        };
        for variant in rig.decoder.candidates(operation, rows) {
            let is_further = matches!(variant, Variant::Cublaslt(_));
            let has_failed = self.report.failed.contains(&rig.decoder.kernel(operation, variant));
            if Instant::now() >= self.deadline || has_failed || is_further && self.code > MOST_MEMORY {
                continue;
            }
            let free = is_further.then(free_memory).transpose()?;
            match rig.stage(choices, operation, variant, &spans)?.seconds(to_beat) {
                Ok(seconds) if seconds < to_beat => {
                    to_beat = if fastest.is_none() { seconds * (1.0 - LEAST_GAIN) } else { seconds };
                    fastest = Some(variant);
                }
                Ok(_) => {}
                // The heuristic may offer an algorithm that then turns out not to run, which is no fault of the card.
                Err(error) if is_further => {
                    tracing::info!("passing over an algorithm: {}", rig.survive(operation, variant, error)?)
                }
                Err(error) => {
                    rig.decoder.rule_out(self.report, operation, variant, &rig.survive(operation, variant, error)?)
                }
            }
            if let Some(free) = free {
                self.code = self.code + (free - free_memory()?);
            }
        }
        Ok(fastest)
    }
}
