//! The queue of work, and graphs that replay a part of it.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::{CUgraphExec, CUstream};
use plimsoll_plan::Bytes;

use super::Address;
use crate::driver::library::{Owned, call, output};
use crate::error::Result;

/// It is never destroyed, so every copy of the handle stays good.
#[derive(Clone, Copy)]
pub(crate) struct Stream(pub CUstream);

impl Stream {
    pub(super) fn new() -> Result<Self> {
        let flags = CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes only the handle.
        output(null_mut(), |stream| unsafe { call!(driver::cuStreamCreate(stream, flags)) }).map(Self)
    }

    pub(crate) fn wait(self) -> Result {
        // SAFETY: the stream is alive.
        unsafe { call!(driver::cuStreamSynchronize(self.0)) }
    }

    pub(crate) fn zero(self, start: Address, size: Bytes) -> Result {
        self.fill(start, size, 0)
    }

    pub(crate) fn fill(self, start: Address, size: Bytes, byte: u8) -> Result {
        // SAFETY: it touches only device memory.
        unsafe { call!(driver::cuMemsetD8Async(start.0, byte, size.as_usize(), self.0)) }
    }

    pub(crate) fn copy(self, to: Address, from: Address, size: Bytes) -> Result {
        // SAFETY: it touches only device memory.
        unsafe { call!(driver::cuMemcpyDtoDAsync_v2(to.0, from.0, size.as_usize(), self.0)) }
    }

    /// Copies from ordinary memory, and waits.
    pub(crate) fn write<T: bytemuck::Pod>(self, to: Address, values: &[T]) -> Result {
        // SAFETY: the values are borrowed until the copy is done.
        unsafe { call!(driver::cuMemcpyHtoDAsync_v2(to.0, values.as_ptr().cast(), size_of_val(values), self.0)) }?;
        self.wait()
    }

    /// Copies `count` values to ordinary memory, once the work that is queued has ended.
    pub(crate) fn read<T: bytemuck::Pod>(self, from: Address, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let size = size_of_val(&values[..]);
        // SAFETY: the values have that size, and are not touched until the copy is done.
        unsafe { call!(driver::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, size, self.0)) }?;
        self.wait().map(|()| values)
    }

    /// The seconds that the device takes over the work that `enqueue` puts on the stream.
    pub(crate) fn time(self, enqueue: impl FnOnce() -> Result) -> Result<f64> {
        // SAFETY: each event is written by the call that makes it, and released once.
        unsafe {
            let event = || -> Result<_> {
                let made = output(null_mut(), |made| call!(driver::cuEventCreate(made, 0)))?;
                Ok(Owned::new(made, |made| call!(driver::cuEventDestroy_v2(made))))
            };
            let (start, end) = (event()?, event()?);
            call!(driver::cuEventRecord(start.handle, self.0))?;
            enqueue()?;
            call!(driver::cuEventRecord(end.handle, self.0))?;
            self.wait()?;
            // Drivers before CUDA 12.8 have only the first version.
            let elapsed = |to| call!(driver::cuEventElapsedTime_v2 as cuEventElapsedTime(to, start.handle, end.handle));
            output(0f32, elapsed).map(|milliseconds| f64::from(milliseconds) / 1e3)
        }
    }

    /// Records the work that `enqueue` puts on the stream, without running it.
    pub(crate) fn capture(self, enqueue: impl FnOnce() -> Result) -> Result<Graph> {
        // SAFETY: each handle is written by the call that makes it, and released once.
        unsafe {
            call!(driver::cuStreamBeginCapture_v2(self.0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let enqueued = enqueue();
            let recorded = output(null_mut(), |graph| call!(driver::cuStreamEndCapture(self.0, graph)))
                .map(|graph| Owned::new(graph, |graph| call!(driver::cuGraphDestroy(graph))));
            let recorded = enqueued.and(recorded)?;
            let made = output(null_mut(), |made| call!(driver::cuGraphInstantiateWithFlags(made, recorded.handle, 0)))?;
            let executable = Owned::new(made, |made| call!(driver::cuGraphExecDestroy(made)));
            // Or its first launch would take the memory.
            call!(driver::cuGraphUpload(executable.handle, self.0))?;
            Ok(Graph { executable, stream: self })
        }
    }
}

pub(crate) struct Graph {
    executable: Owned<CUgraphExec>,
    stream: Stream,
}

impl Graph {
    pub(crate) fn launch(&self) -> Result {
        // SAFETY: the graph is alive, and its work touches only device memory.
        unsafe { call!(driver::cuGraphLaunch(self.executable.handle, self.stream.0)) }
    }
}
