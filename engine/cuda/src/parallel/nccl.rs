//! NCCL's functions. cudarc has bindings too, but never tries `libnccl.so.2`, the only name that NVIDIA's packages have.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;
use plimsoll_plan::Dtype;
use plimsoll_protocol::Failure;

use crate::driver::library::output;
use crate::driver::{Address, Stream};
use crate::error::{Error, Result, unavailable};

const FILE: &str = "libnccl.so.2";
/// 2.22.3, as `ncclGetVersion` gives it. Some earlier ones are reported to take gigabytes in graphs.
const OLDEST: c_int = 22_203;
const FLOAT_16: c_int = 6;
const FLOAT_32: c_int = 7;
const BFLOAT_16: c_int = 9;
const SUM: c_int = 0;
/// The names of `ncclResult_t`.
const RESULTS: [&str; 7] = [
    "ncclSuccess",
    "ncclUnhandledCudaError",
    "ncclSystemError",
    "ncclInternalError",
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "ncclRemoteError",
];

/// `ncclUniqueId`, by which the ranks find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId([u8; 128]);

/// `ncclComm_t`
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: a communicator belongs to no thread, and every function that takes one is unsafe.
unsafe impl Send for Handle {}
// SAFETY: the same.
unsafe impl Sync for Handle {}

pub(crate) struct Nccl {
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> c_int,
    async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Nccl {
    /// Loads the library for good, the first time.
    pub(crate) fn get() -> Result<&'static Self, Failure> {
        static NCCL: LazyLock<Result<Nccl, String>> = LazyLock::new(Nccl::load);
        NCCL.as_ref().map_err(unavailable)
    }

    fn load() -> Result<Self, String> {
        /// # Safety
        ///
        /// `F` must be the function's type.
        unsafe fn find<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
            // SAFETY: as promised.
            unsafe { library.get(name) }.map(|function| *function).map_err(|_| format!("{FILE} has no {name}"))
        }
        // SAFETY: this runs only the initialisers of one of NVIDIA's libraries.
        let library = unsafe { Library::new(FILE) }
            .map_err(|_| format!("NCCL was not found, and several GPUs need it: put {FILE} on the library path"))?;
        let library = &*Box::leak(Box::new(library));
        // SAFETY: the types are those of nccl.h, and the call writes only the version.
        unsafe {
            let mut version = 0;
            find::<unsafe extern "C" fn(*mut c_int) -> c_int>(library, "ncclGetVersion")?(&raw mut version);
            if version < OLDEST {
                return Err(format!("NCCL is too old: it is {}, and {} is needed", release(version), release(OLDEST)));
            }
            tracing::info!("using NCCL {}", release(version));
            Ok(Self {
                last_error: find(library, "ncclGetLastError")?,
                unique_id: find(library, "ncclGetUniqueId")?,
                init_rank: find(library, "ncclCommInitRank")?,
                all_reduce: find(library, "ncclAllReduce")?,
                all_gather: find(library, "ncclAllGather")?,
                async_error: find(library, "ncclCommGetAsyncError")?,
                abort: find(library, "ncclCommAbort")?,
                destroy: find(library, "ncclCommDestroy")?,
            })
        }
    }

    fn check(&self, call: &'static str, result: c_int) -> Result {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: it ignores the communicator, and gives a string that is always there.
        let warning = unsafe { CStr::from_ptr((self.last_error)(Handle(null_mut()))) }.to_string_lossy();
        Err(explain(call, result, warning.trim()))
    }

    pub(crate) fn unique_id(&self) -> Result<UniqueId> {
        // SAFETY: it writes only the id.
        output(UniqueId([0; 128]), |id| self.check("ncclGetUniqueId", unsafe { (self.unique_id)(id) }))
    }

    /// A communicator on the card of this thread's context. It returns when every rank has called it.
    pub(crate) fn connect(&self, id: UniqueId, rank: usize, ranks: usize) -> Result<Handle> {
        // SAFETY: it writes only the handle.
        let connect = |made| unsafe { (self.init_rank)(made, ranks as c_int, id, rank as c_int) };
        output(Handle(null_mut()), |made| self.check("ncclCommInitRank", connect(made)))
    }

    /// # Safety
    ///
    /// Here and below, the communicator must not have been freed.
    pub(crate) unsafe fn all_reduce(
        &self,
        on: (Handle, Stream),
        values: Address,
        count: usize,
        format: Dtype,
    ) -> Result {
        let format = match format {
            Dtype::F16 => FLOAT_16,
            Dtype::Bf16 => BFLOAT_16,
            Dtype::F32 => FLOAT_32,
            Dtype::Fp8 => unreachable!("only a KV cache is in fp8"),
        };
        // SAFETY: as promised, and the rest is device memory.
        self.check("ncclAllReduce", unsafe { (self.all_reduce)(values.0, values.0, count, format, SUM, on.0, on.1.0) })
    }

    pub(crate) unsafe fn all_gather(&self, on: (Handle, Stream), from: Address, to: Address, count: usize) -> Result {
        // SAFETY: as promised, and the rest is device memory.
        self.check("ncclAllGather", unsafe { (self.all_gather)(from.0, to.0, count, FLOAT_32, on.0, on.1.0) })
    }

    /// An error that NCCL's own threads have met.
    pub(crate) unsafe fn async_error(&self, communicator: Handle) -> Result {
        let call = "ncclCommGetAsyncError";
        // SAFETY: as promised, and it writes only the result.
        self.check(call, output(0, |result| self.check(call, unsafe { (self.async_error)(communicator, result) }))?)
    }

    /// Makes the communicator's kernels give up, and frees it when every rank's have. That may be never.
    pub(crate) unsafe fn abort(&self, communicator: Handle) -> Result {
        // SAFETY: as promised.
        self.check("ncclCommAbort", unsafe { (self.abort)(communicator) })
    }

    /// It waits for the graphs that use the communicator to be destroyed.
    pub(crate) unsafe fn destroy(&self, communicator: Handle) -> Result {
        // SAFETY: as promised.
        self.check("ncclCommDestroy", unsafe { (self.destroy)(communicator) })
    }
}

fn release(version: c_int) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

/// NCCL's results do not tell a full card from a full `/dev/shm`. Only its latest warning does.
fn explain(call: &'static str, result: c_int, warning: &str) -> Error {
    let name = RESULTS.get(result as usize).map_or_else(|| format!("the result {result}"), ToString::to_string);
    let says = |words: [&str; 2]| words.iter().any(|words| warning.contains(words));
    let status = if says(["shared memory", "/dev/shm"]) {
        format!("{name} ({warning}). See that /dev/shm has room for the plan's shared memory")
    } else if says(["out of memory", "Failed to CUDA"]) && !warning.contains("host") {
        return Error::OutOfMemory { call, requested: None };
    } else if warning.is_empty() {
        name
    } else {
        format!("{name} ({warning})")
    };
    Error::Call { call, status }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nccls_warnings_tell_a_full_card_from_a_full_host() {
        let words = |result, warning| match explain("call", result, warning) {
            Error::Call { status, .. } => Some(status),
            _ => None,
        };
        assert_eq!(words(1, "Cuda failure 2 'out of memory'"), None);
        assert_eq!(words(1, "Failed to CUDA calloc 6291456 bytes"), None);
        assert!(words(1, "Failed to CUDA host alloc 4 bytes").is_some());
        let full = words(2, "Error while creating shared memory segment /dev/shm/nccl-F9ffgB (size 9637888)");
        assert!(full.unwrap().ends_with("has room for the plan's shared memory"));
        assert_eq!(words(99, "").unwrap(), "the result 99");
    }
}
