//! The GPU that a test runs on: the simulated one, or with `PLIMSOLL_TEST_GPU=real` the machine's own.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::program::{plimsoll, root, wrapped};
use crate::server::Server;

/// Whether tests run on a real card. Those that need the simulator's controls must then be filtered out.
pub fn is_real() -> bool {
    std::env::var("PLIMSOLL_TEST_GPU").is_ok_and(|which| which == "real")
}

/// Whether work must be small enough for the simulator. `scripts/gpu-check` says so if its "real" card is that.
pub fn is_small() -> bool {
    !is_real() || std::env::var_os("PLIMSOLL_TEST_SMALL").is_some()
}

/// One GPU, and the folder that controls it.
pub struct Gpu {
    flags: String,
    state: TempDir,
}

impl Gpu {
    /// A GPU with these flags of `scripts/with-simulated-gpu`.
    pub fn new(flags: &str) -> Self {
        Self { flags: flags.into(), state: tempfile::tempdir().unwrap() }
    }

    /// `command`, to be run on this GPU.
    pub fn wrap(&self, command: &Command) -> Command {
        if is_real() {
            return wrapped(Command::new("env"), command);
        }
        let mut simulator = Command::new(root().join("scripts/with-simulated-gpu"));
        simulator.args(self.flags.split_whitespace()).arg("--state").arg(self.state.path());
        // Tuning there is slow, and means nothing. A value in `command` takes the place of this one.
        simulator.env("PLIMSOLL_CUDA_KERNELS", "untuned");
        wrapped(simulator, command)
    }

    /// `plimsoll serve --device cuda` on this GPU.
    pub fn command(&self, model: &Path, flags: &str) -> Command {
        self.wrap(plimsoll(&format!("serve --device cuda {flags}")).arg(model))
    }

    /// Serves `model` on this GPU, and returns when it is ready.
    pub fn serve(&self, model: &Path, flags: &str) -> Server {
        Server::start(&mut self.command(model, flags)).ready()
    }

    /// One of the simulated driver's counts.
    pub fn count(&self, name: &str) -> u64 {
        let statistics: Value = fs::read_to_string(self.state.path().join("statistics.json")).unwrap().parse().unwrap();
        statistics[name].as_u64().unwrap()
    }

    /// The files in which the simulator has the contents of exported allocations.
    pub fn exported(&self) -> Vec<std::path::PathBuf> {
        let paths = fs::read_dir(self.state.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("exported-")).collect()
    }

    /// Lets another process hold `size` of the card from now on.
    pub fn share_with(&self, size: &str) {
        fs::write(self.state.path().join("neighbour"), size).unwrap();
    }

    /// Makes a fault strike once.
    pub fn inject(&self, fault: &str) {
        fs::write(self.state.path().join("fault"), fault).unwrap();
    }
}
