//! The `plimsoll` command.

mod args;
mod commands;
mod progress;
mod table;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use plimsoll_protocol::Reason;
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let command = args::Command::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    commands::run(command).unwrap_or_else(|failure| {
        eprintln!("error: {failure}");
        exit_code(failure.reason)
    })
}

/// 3 for a model that does not fit, 2 for bad input, and 1 for anything else.
fn exit_code(reason: Reason) -> ExitCode {
    use Reason::*;
    ExitCode::from(match reason {
        DeviceMemoryTooSmall | HostMemoryTooSmall | DiskTooSmall => 3,
        ModelNotFound | ModelAccessDenied | InvalidModel | UnsupportedModel | InvalidSizing => 2,
        HubUnavailable | DeviceUnavailable | DeviceOutOfMemory | DeviceFault | WorkerStalled | EngineError => 1,
    })
}
