//! What one process uses.

use std::fs;

use plimsoll_plan::Bytes;

/// The bit of SIGKILL in a mask of signals.
const SIGKILL: u64 = 1 << 8;

/// What a process uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessUsage {
    /// Its resident memory that no file backs.
    pub anonymous: Bytes,
    /// All that it has ever read, or zero if the kernel keeps no count.
    pub read: Bytes,
    /// Whether SIGKILL has been sent to it.
    pub is_being_killed: bool,
}

/// What the process `pid` uses, or `None` once it has given up its memory.
pub fn process_usage(pid: u32) -> Option<ProcessUsage> {
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    ProcessUsage::parse(&read("status"), &read("io"))
}

impl ProcessUsage {
    /// Reads a process's `status` and `io` files.
    pub fn parse(status: &str, io: &str) -> Option<Self> {
        let size = |key| field(status, key)?.parse().ok().map(Bytes::kib);
        let pending = field(status, "ShdPnd:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        Some(Self {
            anonymous: size("RssAnon:")? + size("RssShmem:").unwrap_or_default(),
            read: Bytes(field(io, "rchar:").and_then(|count| count.parse().ok()).unwrap_or(0)),
            is_being_killed: pending.is_some_and(|mask| mask & SIGKILL != 0),
        })
    }
}

/// The word after `key`, in a file of /proc.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
}
