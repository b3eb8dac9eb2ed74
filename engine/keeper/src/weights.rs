//! What holds a worker's weights, so that the next need not read them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use plimsoll_plan::Bytes;
use plimsoll_protocol::KEPT_WEIGHTS;

/// It is empty until a worker fills it, and is none where the system has no such things.
pub struct KeptWeights(Option<Holders>);

struct Holders {
    /// For weights on the CPU.
    memory: File,
    /// For those on GPUs. It sends to itself, and the descriptors in a message that waits there keep their allocations.
    socket: UnixDatagram,
}

impl Holders {
    #[cfg(target_os = "linux")]
    fn new() -> io::Result<Self> {
        use rustix::net::{SocketAddrUnix, bind, connect, getsockname};
        let socket = UnixDatagram::unbound()?;
        bind(&socket, &SocketAddrUnix::new_unnamed())?;
        connect(&socket, &getsockname(&socket)?)?;
        // From now on no other socket can send to it, but one may have done so already.
        socket.set_nonblocking(true)?;
        while socket.recv(&mut []).is_ok() {}
        Ok(Self { memory: rustix::fs::memfd_create("weights", rustix::fs::MemfdFlags::CLOEXEC)?.into(), socket })
    }

    #[cfg(not(target_os = "linux"))]
    fn new() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Default for KeptWeights {
    fn default() -> Self {
        Self(Holders::new().ok())
    }
}

impl KeptWeights {
    /// A worker opens the memory for itself, and moves the socket from its standard output, so that its own children
    /// inherit neither.
    pub(crate) fn lend_to(&self, worker: &mut Command) -> Option<()> {
        // Our own id would be a stranger's, in the /proc of an outer namespace.
        let (Holders { memory, socket }, id) = (self.0.as_ref()?, std::fs::read_link("/proc/self").ok()?);
        worker.stdout(std::os::fd::OwnedFd::from(socket.try_clone().ok()?));
        worker.env(KEPT_WEIGHTS, format!("/proc/{}/fd/{}", id.display(), memory.as_raw_fd()));
        Some(())
    }

    /// The host's memory that it takes.
    pub(crate) fn size(&self) -> Bytes {
        Bytes(self.0.iter().flat_map(|it| it.memory.metadata()).map(|it| it.blocks() * 512).sum())
    }

    /// Gives that back. No worker may be running.
    pub(crate) fn discard(&self) {
        self.0.iter().for_each(|it| _ = it.memory.set_len(0));
    }
}
