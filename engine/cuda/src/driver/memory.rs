//! Memory on the device, and pinned memory on the host.

use std::ffi::c_void;
use std::ops::{Add, Range};
use std::ptr::null_mut;

use cudarc::driver::sys::CUevent;
use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason};

use super::Stream;
use crate::driver::library::{Owned, call, output};
use crate::error::{Error, Result};

/// A place in device memory. Using a wrong one is a fault on the device, and cannot touch the host's own memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address(pub u64);

impl Address {
    pub(crate) const NULL: Self = Self(0);
}

impl Add<Bytes> for Address {
    type Output = Self;
    fn add(self, offset: Bytes) -> Self {
        Self(self.0 + offset.0)
    }
}

/// Device memory, from the driver itself: a pool would keep more than it was asked for.
pub(crate) struct Allocation(Owned<u64>);

impl Allocation {
    pub(crate) fn new(size: Bytes) -> Result<Self> {
        // SAFETY: it writes only the address.
        match output(0, |address| unsafe { call!(driver::cuMemAlloc_v2(address, size.as_usize())) }) {
            // SAFETY: the address is freed once, and the driver first waits for the work that is queued.
            Ok(address) => Ok(Self(Owned::new(address, |address| unsafe { call!(driver::cuMemFree_v2(address)) }))),
            Err(Error::OutOfMemory { call, .. }) => Err(Error::OutOfMemory { call, requested: Some(size) }),
            Err(other) => Err(other),
        }
    }

    pub(crate) fn address(&self) -> Address {
        Address(self.0.handle)
    }
}

/// Host memory that the device copies from and to while the host works on. Its bytes are lent only between copies.
pub(crate) struct Pinned {
    memory: Owned<*mut c_void>,
    length: usize,
    stream: Stream,
    copied: Owned<CUevent>,
    copies: Copies,
}

#[derive(PartialEq)]
enum Copies {
    Done,
    Queued,
    Marked,
}

impl Pinned {
    pub(crate) fn new(stream: Stream, size: Bytes) -> Result<Self> {
        let length = size.as_usize();
        // The thread sleeps while it waits: the next step is queued already, so the device is not kept waiting.
        let flags = CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: each handle is written by the call that makes it, and released once. The memory has `length` bytes.
        unsafe {
            let event = output(null_mut(), |event| call!(driver::cuEventCreate(event, flags)))?;
            let copied = Owned::new(event, |event| call!(driver::cuEventDestroy_v2(event)));
            let memory = match output(null_mut(), |memory| call!(driver::cuMemHostAlloc(memory, length, 0))) {
                Err(Error::OutOfMemory { .. }) => {
                    let problem = format!("the driver cannot pin {size} of host memory");
                    return Err(Failure::new(Reason::HostMemoryTooSmall, problem).into());
                }
                other => Owned::new(other?, |memory| call!(driver::cuMemFreeHost(memory))),
            };
            memory.handle.cast::<u8>().write_bytes(0, length);
            Ok(Self { memory, length, stream, copied, copies: Copies::Done })
        }
    }

    /// Waits for the copies that are queued.
    pub(crate) fn bytes(&mut self) -> Result<&mut [u8]> {
        if self.copies == Copies::Queued {
            self.mark()?;
        }
        if self.copies == Copies::Marked {
            // SAFETY: the event is alive.
            unsafe { call!(driver::cuEventSynchronize(self.copied.handle)) }?;
            self.copies = Copies::Done;
        }
        // SAFETY: the memory is initialised, no copy is under way, and none can start while it is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast(), self.length) })
    }

    /// Marks the end of its copies, so that [`Self::bytes`] does not wait for work that is queued later.
    pub(crate) fn mark(&mut self) -> Result {
        // SAFETY: the event and the stream are alive.
        unsafe { call!(driver::cuEventRecord(self.copied.handle, self.stream.0)) }?;
        self.copies = Copies::Marked;
        Ok(())
    }

    pub(crate) fn upload(&mut self, part: Range<usize>, to: Address) -> Result {
        let from = self.lend(&part);
        // SAFETY: the part is within the memory, which is neither touched nor freed until the copy is done.
        unsafe { call!(driver::cuMemcpyHtoDAsync_v2(to.0, from, part.len(), self.stream.0)) }
    }

    pub(crate) fn download(&mut self, part: Range<usize>, from: Address) -> Result {
        let to = self.lend(&part);
        // SAFETY: as for an upload.
        unsafe { call!(driver::cuMemcpyDtoHAsync_v2(to, from.0, part.len(), self.stream.0)) }
    }

    fn lend(&mut self, part: &Range<usize>) -> *mut c_void {
        assert!(part.end <= self.length, "{part:?} is past the end of {} pinned bytes", self.length);
        self.copies = Copies::Queued;
        self.memory.handle.wrapping_byte_add(part.start)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // If the wait fails, the context is dead, and copies nothing more.
        _ = self.bytes();
    }
}
