//! What one process uses.

use std::fs;

use plimsoll_plan::Bytes;

/// The bit of SIGKILL in a mask of signals.
const SIGKILL: u64 = 1 << 8;

/// What a process uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessUsage {
    /// Its resident memory that no file backs, or all of it if the kernel does not tell the two apart.
    pub anonymous: Bytes,
    /// The part of that which is shared memory, or likewise all of it.
    pub shared: Bytes,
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
        let anonymous = size("RssAnon:").map(|private| private + size("RssShmem:").unwrap_or_default());
        // gVisor has only the total, which it gives as zero for a process that has ended.
        let resident = || size("VmRSS:").filter(|&total| total > Bytes(0));
        // Some of its releases also misspell this key.
        let read = field(io, "rchar:").or_else(|| field(io, "char:"));
        Some(Self {
            anonymous: anonymous.or_else(resident)?,
            shared: size("RssShmem:").or_else(resident).unwrap_or_default(),
            read: Bytes(read.and_then(|count| count.parse().ok()).unwrap_or(0)),
            is_being_killed: pending.is_some_and(|mask| mask & SIGKILL != 0),
        })
    }
}

/// The word after `key`, in a file of /proc.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn anonymous(status: &str) -> Option<Bytes> {
        ProcessUsage::parse(status, "").map(|usage| usage.anonymous)
    }

    #[test]
    fn on_linux_mapped_files_do_not_count() {
        let status = "VmRSS:\t 900 kB\nRssAnon:\t 500 kB\nRssFile:\t 380 kB\nRssShmem:\t 20 kB\n";
        assert_eq!(anonymous(status), Some(Bytes::kib(520)));
        assert_eq!(anonymous("State:\tZ (zombie)\n"), None);
    }

    #[test]
    fn what_was_read_is_found_under_either_key() {
        let read = |io| ProcessUsage::parse("VmRSS:\t1 kB\n", io).unwrap().read;
        assert_eq!(["rchar: 7\nwchar: 9\n", "char: 7\nwchar: 9\n", "wchar: 9\n"].map(read), [7, 7, 0].map(Bytes));
    }

    #[test]
    fn on_gvisor_the_total_stands_in() {
        assert_eq!(anonymous("VmSize:\t4000 kB\nVmRSS:\t900 kB\nVmData:\t700 kB\n"), Some(Bytes::kib(900)));
        assert_eq!(anonymous("State:\tZ (zombie)\nVmSize:\t0 kB\nVmRSS:\t0 kB\n"), None);
    }
}
