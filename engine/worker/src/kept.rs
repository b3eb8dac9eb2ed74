//! A worker's side of what its keeper holds, so that the weights outlive it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use plimsoll_cuda::{Exported, Seal};
use plimsoll_model::GPU_COUNTS;
use plimsoll_plan::Bytes;
use plimsoll_protocol::KEPT_WEIGHTS;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use rustix::process::{Resource, getrlimit};

const MOST_GPUS: usize = GPU_COUNTS[GPU_COUNTS.len() - 1];
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_GPUS));

fn do_without(cause: impl std::fmt::Display) {
    tracing::warn!("the weights will not outlive this worker: {cause}");
}

/// The shared memory for weights on the CPU, of which there are at `most` so many bytes.
pub(crate) fn shared_memory(most: Bytes) -> Option<File> {
    // The limit on a file's size holds for it too, and passing that is fatal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| Bytes(limit) < most + Bytes::mib(1)) {
        do_without("there is a limit on a file's size");
        return None;
    }
    File::options().read(true).write(true).open(std::env::var_os(KEPT_WEIGHTS)?).map_err(do_without).ok()
}

/// The socket for weights on GPUs. It has at most one message: a descriptor and a seal for each rank.
pub(crate) struct Socket(OwnedFd);

impl Socket {
    /// Takes it from the standard output, which from then on goes to the log.
    pub(crate) fn take() -> Option<Self> {
        std::env::var_os(KEPT_WEIGHTS)?;
        let socket = io::stdout().as_fd().try_clone_to_owned();
        rustix::stdio::dup2_stdout(io::stderr()).map_err(io::Error::from).and(socket).map(Self).map_err(do_without).ok()
    }

    /// They are this worker's until it sends them back, so one that dies as it starts leaves none to the next.
    pub(crate) fn receive(&self) -> Vec<Exported> {
        let (mut seals, mut room) = ([Seal::zeroed(); MOST_GPUS], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut room);
        _ = recvmsg(&self.0, &mut [IoSliceMut::new(cast_slice_mut(&mut seals))], &mut control, RecvFlags::DONTWAIT);
        let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() else { return Vec::new() };
        let descriptors = descriptors.inspect(|descriptor| _ = fcntl_setfd(descriptor, FdFlags::CLOEXEC));
        descriptors.zip(seals).map(|(descriptor, seal)| Exported { descriptor, seal }).collect()
    }

    pub(crate) fn send(&self, all: &[Exported]) {
        let (descriptors, seals): (Vec<_>, Vec<_>) = all.iter().map(|it| (it.descriptor.as_fd(), it.seal)).unzip();
        let mut room = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut room);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)), "there is room for every rank's");
        _ = sendmsg(&self.0, &[IoSlice::new(cast_slice(&seals))], &mut control, SendFlags::DONTWAIT)
            .map_err(do_without);
    }
}
