//! The flags of recovery and of pressure.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
use plimsoll_plan::MAX_STEPS_DOWN;
use plimsoll_protocol::Pressure;
use plimsoll_sidecar::Recovery;

const MOST_SECONDS: u64 = 7 * 24 * 3600;

#[derive(Args)]
#[command(next_help_heading = "Recovery")]
pub struct RecoveryFlags {
    /// How long requests are held while there is no worker [default: 330, and twice the load time]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(0..=MOST_SECONDS))]
    hold_for: Option<u64>,
    /// The least silence after which a worker counts as stuck. A step gets more for its work
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=MOST_SECONDS))]
    #[arg(default_value_t = Recovery::default().stall_after.as_secs())]
    stall_after: u64,
    /// How long memory pressure may be critical before the worker restarts and plans again
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..=MOST_SECONDS))]
    #[arg(default_value_t = Recovery::default().critical_for.as_secs())]
    critical_for: u64,
    /// How long open requests may take to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(0..=MOST_SECONDS))]
    #[arg(default_value_t = Recovery::default().drain_for.as_secs())]
    drain_for: u64,
    /// The memory pressure at which readiness fails
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "critical", ignore_case = true)]
    unready_at: Level,
    /// Start this many steps below the plan that fits, as after so many OOMs
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(0..=MAX_STEPS_DOWN.into()))]
    step_down: u32,
    /// A file that may hold a larger --step-down. When that rises, the worker restarts
    #[arg(long, value_name = "PATH")]
    step_down_file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    High,
    Critical,
}

impl From<RecoveryFlags> for Recovery {
    fn from(flags: RecoveryFlags) -> Self {
        Self {
            hold_for: flags.hold_for.map(Duration::from_secs),
            stall_after: Duration::from_secs(flags.stall_after),
            critical_for: Duration::from_secs(flags.critical_for),
            drain_for: Duration::from_secs(flags.drain_for),
            unready_at: match flags.unready_at {
                Level::High => Pressure::High,
                Level::Critical => Pressure::Critical,
            },
            steps_down: flags.step_down,
            steps_down_file: flags.step_down_file,
        }
    }
}
