//! A real cgroup to run a command in, on v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::program::wrapped;
use crate::server::Process;
use crate::{eventually, skip};

const ROOT: &str = "/sys/fs/cgroup";

/// A cgroup of one controller. Drop it after what runs in it.
pub struct Cgroup(PathBuf);

fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

impl Cgroup {
    /// A limit on memory. Without the right to make one, it says that the test is skipped.
    pub fn memory(mib: u64) -> Option<Self> {
        Self::new("memory").inspect(|cgroup| cgroup.limit_memory(mib))
    }

    /// A quota of one core.
    pub fn one_core() -> Option<Self> {
        Self::new("cpu").inspect(|cgroup| cgroup.set("cpu.cfs_quota_us", "cpu.max", 100_000))
    }

    /// A freezer of cgroup v1, in which a process outlasts SIGKILL as one that is stuck in a driver does.
    pub fn freezer() -> Option<Self> {
        if is_v2() {
            crate::announce_skip("on cgroup v2, SIGKILL ends a frozen process");
            return None;
        }
        Self::new("freezer")
    }

    /// Freezes a process that the test started, until the result is dropped.
    pub fn freeze(&self, pid: u32) -> impl Drop {
        struct Frozen(PathBuf);
        impl Drop for Frozen {
            fn drop(&mut self) {
                fs::write(&self.0, "THAWED").unwrap();
            }
        }
        let state = self.0.join("freezer.state");
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
        fs::write(&state, "FROZEN").unwrap();
        eventually("it is frozen", || (fs::read_to_string(&state).unwrap().trim() == "FROZEN").then_some(()));
        Frozen(state)
    }

    fn new(controller: &str) -> Option<Self> {
        let parent = Path::new(ROOT).join(if is_v2() { "" } else { controller });
        let folder = parent.join(format!("plimsoll-test-{:x}", fastrand::u64(..)));
        let made = fs::create_dir(&folder).inspect_err(|error| skip(&format!("it cannot make a cgroup: {error}")));
        made.ok().map(|()| Self(folder))
    }

    /// Changes the limit on memory.
    pub fn limit_memory(&self, mib: u64) {
        self.set("memory.limit_in_bytes", "memory.max", mib << 20);
    }

    fn set(&self, on_v1: &str, on_v2: &str, value: u64) {
        fs::write(self.0.join(if is_v2() { on_v2 } else { on_v1 }), value.to_string()).unwrap();
    }

    /// A process in this cgroup that takes `mib`, and holds it until it is dropped.
    pub fn neighbour(&self, mib: u64) -> Process {
        let mut dd = Command::new("dd");
        dd.args(["if=/dev/zero", "iflag=fullblock", "count=1", &format!("bs={mib}M")]);
        // It blocks on the pipe, which nobody reads.
        Process::start(self.wrap(&dd).stdout(Stdio::piped()))
    }

    /// `command`, to be run in this cgroup.
    pub fn wrap(&self, command: &Command) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo $$ >"$0" && exec "$@""#]).arg(self.0.join("cgroup.procs"));
        wrapped(shell, command)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        eventually("the cgroup is empty", || fs::remove_dir(&self.0).ok());
    }
}
