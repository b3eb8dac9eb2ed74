//! The conversation between the sidecar and the keeper, which is the worker's parent.
//!
//! ```text
//! keeper    Hello         Vitals…      Ended         Vitals…  ToldToStop
//! sidecar          Start          End         Start                       Dismiss
//! ```

use plimsoll_plan::Bytes;
use serde::{Deserialize, Serialize};

/// From the sidecar to the keeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToKeeper {
    /// Open a second socket, and start a worker on it. The last one has ended.
    Start,
    /// Kill the worker, if it is still there.
    End {
        /// Whether its socket has closed, so that something else has ended it.
        has_gone: bool,
    },
    /// The replica has drained: exit.
    Dismiss,
}

/// From the keeper to the sidecar.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromKeeper {
    /// The first frame. It stays the first variant, with `version` first, so that any release can read it.
    Hello {
        /// The keeper's [`VERSION`](crate::VERSION).
        version: u32,
    },
    /// Sent a few times a second, from the first start on.
    Vitals(Vitals),
    /// The worker has gone, and its memory is free.
    Ended(Exit),
    /// The keeper has had SIGTERM. It goes on until it is dismissed.
    ToldToStop,
}

/// What can be seen of a worker from outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vitals {
    /// Its cgroup, if that has a limit.
    pub memory: Option<HostMemory>,
    /// What it has read and allocated. While this rises, a load is making progress.
    pub activity: Bytes,
}

/// How full the worker's cgroup is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostMemory {
    /// The limit.
    pub limit: Bytes,
    /// What the kernel cannot take back without killing. The page cache is not in it.
    pub unreclaimable: Bytes,
    /// The worker's part of that.
    pub worker: Bytes,
    /// The part of processes that are not ours.
    pub neighbours: Bytes,
}

/// How a worker's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// In words.
    pub description: String,
    /// Whether the kernel killed it for want of memory.
    pub was_oom_killed: bool,
}

impl Exit {
    /// The words for an OOM kill. They end the engine's log, and so its termination message.
    pub const OOM_KILLED: &str = "the kernel killed the worker for want of memory";
}

/// The variable in which a keeper gives its worker the path of the shared memory that it holds for the weights.
/// If it is set, the worker's standard output is the socket that holds those on GPUs.
pub const KEPT_WEIGHTS: &str = "PLIMSOLL_KEPT_WEIGHTS";
