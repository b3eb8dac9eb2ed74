//! What can go wrong on the device, and how it is told.

use std::fmt::Display;

use plimsoll_plan::Bytes;
use plimsoll_protocol::{DeviceFailure, DevicePhase, Failure, Reason};

use crate::driver::{Identity, free_memory};

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) enum Error {
    OutOfMemory {
        call: &'static str,
        requested: Option<Bytes>,
    },
    Call {
        call: &'static str,
        status: String,
    },
    /// A kernel's result is not the known answer.
    WrongResult(String),
    /// It is not the device's doing, and is in words already.
    Other(Failure),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Other(failure)
    }
}

pub(crate) fn unavailable(problem: impl Display) -> Failure {
    Failure::new(Reason::DeviceUnavailable, problem)
}

/// Does `work`, and gives an error of the device its phase and its figures.
pub(crate) fn during<T>(phase: DevicePhase, work: impl FnOnce() -> Result<T>) -> Result<T, Failure> {
    work().map_err(|error| error.during(phase))
}

impl Error {
    pub(crate) fn during(self, phase: DevicePhase) -> Failure {
        let has_context = phase != DevicePhase::Opening && !matches!(self, Self::Other(_));
        let free_bytes = has_context.then(free_memory).and_then(Result::ok);
        let identity = Identity::current();
        let name = identity.map_or("the GPU".into(), |identity| identity.to_string());
        let (reason, message, requested_bytes) = match self {
            Self::Other(failure) => return failure,
            Self::OutOfMemory { call, requested } => {
                let asked = requested.map_or("needed more".into(), |size| format!("asked for {size}"));
                let free = free_bytes.map(|free| format!(", with {free} free")).unwrap_or_default();
                let message = format!("{name} ran out of memory while {phase}: {call} {asked}{free}");
                (Reason::DeviceOutOfMemory, message, requested)
            }
            Self::WrongResult(problem) => {
                (Reason::DeviceSelfTestFailed, format!("{name} failed its self-test: {problem}"), None)
            }
            Self::Call { call, status } => {
                let reason =
                    if phase == DevicePhase::Opening { Reason::DeviceUnavailable } else { Reason::DeviceFault };
                (reason, format!("{name} failed while {phase}: {call} gave {status}"), None)
            }
        };
        let gpu = identity.map(|identity| identity.rank as u32);
        Failure::new(reason, message).on(DeviceFailure { phase, requested_bytes, free_bytes, gpu })
    }
}
