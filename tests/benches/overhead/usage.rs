//! What a process's threads have used. The kernel counts it, so other load on the machine changes it little.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

/// A process from a moment on.
pub struct Meter {
    pid: u32,
    start: HashMap<PathBuf, Usage>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub microseconds: f64,
    pub wake_ups: f64,
}

impl Meter {
    pub fn start(pid: u32) -> Self {
        Self { pid, start: threads(pid).collect() }
    }

    /// What has been used since the start, for each of `count` things. A thread that has ended is not counted.
    pub fn each(&self, count: usize) -> Usage {
        let mut each = Usage::default();
        for (thread, now) in threads(self.pid) {
            let start = self.start.get(&thread).copied().unwrap_or_default();
            each.microseconds += (now.microseconds - start.microseconds) / count as f64;
            each.wake_ups += (now.wake_ups - start.wake_ups) / count as f64;
        }
        each
    }
}

fn threads(pid: u32) -> impl Iterator<Item = (PathBuf, Usage)> {
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().filter_map(|thread| {
        let thread = thread.ok()?.path();
        let number = |file, after| {
            let text = fs::read_to_string(thread.join(file)).ok()?;
            text.split_once(after)?.1.split_whitespace().next()?.parse::<f64>().ok()
        };
        let (nanoseconds, wake_ups) = (number("schedstat", "")?, number("status", "\nvoluntary_ctxt_switches:")?);
        Some((thread, Usage { microseconds: nanoseconds / 1e3, wake_ups }))
    })
}
