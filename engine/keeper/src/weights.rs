//! Shared memory that a worker on the CPU keeps its weights in, so that the next need not read them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use plimsoll_plan::Bytes;

/// It is empty until a worker fills it, and is none where the system has no such thing.
pub struct KeptWeights(Option<File>);

impl Default for KeptWeights {
    #[cfg(target_os = "linux")]
    fn default() -> Self {
        Self(rustix::fs::memfd_create("weights", rustix::fs::MemfdFlags::CLOEXEC).ok().map(File::from))
    }

    #[cfg(not(target_os = "linux"))]
    fn default() -> Self {
        Self(None)
    }
}

impl KeptWeights {
    /// A worker opens it for itself, so that its own children do not inherit it.
    pub(crate) fn path(&self) -> Option<String> {
        // Our own id would be a stranger's, in the /proc of an outer namespace.
        let id = std::fs::read_link("/proc/self").ok()?;
        self.0.as_ref().map(|file| format!("/proc/{}/fd/{}", id.display(), file.as_raw_fd()))
    }

    /// The memory that it takes.
    pub(crate) fn size(&self) -> Bytes {
        Bytes(self.0.iter().flat_map(File::metadata).map(|it| it.blocks() * 512).sum())
    }

    /// Gives that back. No worker may be running.
    pub(crate) fn discard(&self) {
        self.0.iter().for_each(|file| _ = file.set_len(0));
    }
}
