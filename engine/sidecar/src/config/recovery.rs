//! The settings of recovery and of pressure.

use std::path::PathBuf;
use std::time::Duration;

use plimsoll_protocol::Pressure;

/// The kubelet's longest back-off, and some time for it to notice and to start a container.
const KUBELET_DELAY: Duration = Duration::from_secs(330);

/// How a replica deals with a worker that dies, stalls or runs short of memory.
#[derive(Clone, Debug)]
pub struct Recovery {
    /// How long requests are held while there is no worker. By default, the kubelet's back-off and two loads.
    pub hold_for: Option<Duration>,
    /// The least silence that counts as a stall. A step gets more for its work, and a load twelve times this.
    pub stall_after: Duration,
    /// How long pressure may be critical before the worker restarts and plans again.
    pub critical_for: Duration,
    /// How long open requests may take to finish after SIGTERM.
    pub drain_for: Duration,
    /// The pressure at which readiness fails.
    pub unready_at: Pressure,
    /// How many steps below what fits the plan starts.
    pub steps_down: u32,
    /// A file that may hold a larger number of steps. When that rises, the worker restarts.
    pub steps_down_file: Option<PathBuf>,
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            hold_for: None,
            stall_after: Duration::from_secs(10),
            critical_for: Duration::from_secs(60),
            drain_for: Duration::from_secs(30),
            unready_at: Pressure::Critical,
            steps_down: 0,
            steps_down_file: None,
        }
    }
}

impl Recovery {
    /// How long to hold requests, given how long the last worker took to load.
    pub(crate) fn hold_for(&self, load_time: Duration) -> Duration {
        self.hold_for.unwrap_or(KUBELET_DELAY + 2 * load_time)
    }

    /// How long a worker may outlast SIGKILL. Giving back many gigabytes takes some seconds.
    pub(crate) fn die_within(&self) -> Duration {
        3 * self.stall_after
    }

    /// The steps down that have been asked for from outside.
    pub(crate) fn steps_asked(&self) -> u32 {
        let text = self.steps_down_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        let in_file = text.and_then(|text| text.trim_start_matches('\u{feff}').trim().parse().ok());
        self.steps_down.max(in_file.unwrap_or(0))
    }
}
