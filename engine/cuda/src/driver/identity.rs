//! How a failure names one GPU among several.

use std::cell::Cell;
use std::fmt;

thread_local! {
    /// The GPU of this thread's context, if it is one of several.
    pub(super) static CURRENT: Cell<Option<Identity>> = const { Cell::new(None) };
}

/// Its rank means something only inside the pod. Its UUID is the one that `nvidia-smi` shows on the node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    pub rank: usize,
    pub uuid: [u8; 16],
}

impl Identity {
    pub(crate) fn current() -> Option<Self> {
        CURRENT.get()
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} (GPU", self.rank)?;
        for (index, byte) in self.uuid.iter().enumerate() {
            write!(f, "{}{byte:02x}", if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" })?;
        }
        write!(f, ")")
    }
}
