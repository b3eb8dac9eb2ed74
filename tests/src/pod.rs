//! The two halves, as a pod runs them.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::program::plimsoll;
use crate::server::{Process, Server};

/// A sidecar, and the volume that it shares with its engine.
pub struct Pod {
    volume: TempDir,
    /// The sidecar.
    pub sidecar: Server,
}

impl Pod {
    /// Starts the sidecar alone.
    pub fn start(model: &Path, flags: &str) -> Self {
        let volume = tempfile::tempdir().unwrap();
        let socket = volume.path().join("socket");
        let sidecar = Server::start(plimsoll(&format!("sidecar {flags} --socket")).arg(socket).arg(model));
        Self { volume, sidecar }
    }

    /// The command of the engine's container.
    pub fn engine(&self) -> Command {
        let mut command = plimsoll("worker --socket");
        command.arg(self.volume.path().join("socket"));
        command
    }

    /// Starts the engine's container. Dropping it kills the keeper, and the worker with it.
    pub fn start_engine(&self) -> Process {
        Process::start(&mut self.engine())
    }

    /// Waits for a report with `state`.
    #[track_caller]
    pub fn await_state(&self, state: &str) -> Value {
        self.sidecar.await_report(state, |report| report["state"] == state)
    }
}
