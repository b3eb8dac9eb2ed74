//! How one worker fared, from what it said and what its keeper saw.

use std::time::Duration;

use plimsoll_protocol::{Exit, Failure, OomKind, Reason, State};

use super::worker::End;

pub(super) struct WorkerRun {
    pub end: End,
    /// `None` if its keeper went with it.
    pub exit: Option<Exit>,
    /// What the replica was doing at the end.
    pub phase: State,
    pub steps: u32,
    pub lasted: Duration,
}

impl WorkerRun {
    pub(super) fn oom(&self) -> Option<OomKind> {
        match (&self.end, &self.exit) {
            (_, Some(Exit { was_oom_killed: true, .. })) => Some(OomKind::Host),
            (End::Failed(Failure { reason: Reason::DeviceOutOfMemory, .. }), _) => Some(OomKind::Device),
            _ => None,
        }
    }

    pub(super) fn failure(&self) -> Failure {
        match (&self.end, &self.exit) {
            (_, Some(exit)) if exit.was_oom_killed => Failure::new(Reason::HostMemoryTooSmall, &exit.description),
            (End::Failed(failure), _) => failure.clone(),
            (End::Critical(shortage), _) => {
                Failure::new(Reason::EngineError, format!("the worker was ended, to plan again: {shortage}"))
            }
            (End::SteppingDown, _) => Failure::new(Reason::EngineError, "the worker was ended, to step its plan down"),
            (End::Gone, Some(exit)) => Failure::new(Reason::EngineError, &exit.description),
            (End::Gone, None) => Failure::new(Reason::EngineError, "the engine's container ended"),
        }
    }
}
