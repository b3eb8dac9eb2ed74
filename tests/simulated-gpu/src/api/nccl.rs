//! NCCL, for a thread to each rank. There are no groups, so one thread that takes two ranks blocks for ever.

use std::{
    ffi::{CStr, CString, c_char},
    sync::{Mutex, PoisonError},
};

use super::{Out, Status, blocking};
use crate::{
    driver::{Driver, Format, Handle, Health, Operation},
    error::{Code, Result, describe, ensure},
    settings::SETTINGS,
};

const UNHANDLED_CUDA_ERROR: Status = 1;
const SYSTEM_ERROR: Status = 2;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;
const SUM: u32 = 0;

/// Of the whole process, as in NCCL.
static LAST_ERROR: Mutex<&CStr> = Mutex::new(c"");

/// `ncclUniqueId`
#[repr(C)]
struct UniqueId {
    clique: Handle,
    rest: [u64; 15],
}

const SIGNATURE: [u64; 15] = [0x5eed; 15];

fn warn(text: &str) {
    let text = Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str());
    *LAST_ERROR.lock().unwrap_or_else(PoisonError::into_inner) = text;
}

/// As `ncclResult_t`, which has no code for a card that is full: only the last error tells.
fn status(outcome: Result) -> Status {
    let Err(error) = outcome else { return 0 };
    error.explain();
    let (status, text) = match error.code {
        Code::InvalidValue | Code::InvalidHandle | Code::NotSupported => (INVALID_ARGUMENT, error.why),
        Code::IllegalState => (INVALID_USAGE, error.why),
        code => {
            let text = describe(code as u32).unwrap_or_default().1.to_string_lossy();
            (UNHANDLED_CUDA_ERROR, format!("Cuda failure {} '{text}'", code as u32))
        }
    };
    warn(&text);
    status
}

/// From `ncclDataType_t`.
fn format_of(number: u32) -> Result<Format> {
    match number {
        6 => Ok(Format::F16),
        7 => Ok(Format::F32),
        9 => Ok(Format::Bf16),
        _ => Err(Code::NotSupported.because(format!("the data type {number} is not simulated"))),
    }
}

fn call(body: impl FnOnce(&mut Driver) -> Result) -> Status {
    status(blocking(body))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<u32>) -> Status {
    status(version.set(SETTINGS.nccl_version))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    LAST_ERROR.lock().unwrap_or_else(PoisonError::into_inner).as_ptr()
}

/// The caller's `ncclUniqueId` is of bytes, so it has no alignment.
#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<[u8; size_of::<UniqueId>()]>) -> Status {
    let made = UniqueId { clique: Handle::fresh(), rest: SIGNATURE };
    // SAFETY: it is all integers, with no padding.
    status(id.set(unsafe { std::mem::transmute::<UniqueId, [u8; size_of::<UniqueId>()]>(made) }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, size: u32, id: UniqueId, rank: u32) -> Status {
    call(|driver| {
        ensure!(id.rest == SIGNATURE, InvalidValue, "the id is not from ncclGetUniqueId");
        let made = driver.create_communicator(id.clique, rank as usize, size as usize)?;
        communicator.set(made)?;
        driver.await_clique(made)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> Status {
    let idle = blocking(|driver| driver.await_communicator(communicator));
    status(idle.and_then(|()| blocking(|driver| driver.destroy_communicator(communicator))))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Handle) -> Status {
    call(|driver| driver.abort_communicator(communicator))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: Handle, error: Out<Status>) -> Status {
    call(|driver| {
        if driver.communicator(communicator)?.health == Health::Sound {
            return error.set(0);
        }
        warn("the link is broken, as a test asked");
        error.set(SYSTEM_ERROR)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: u64,
    format: u32,
    reduction: u32,
    communicator: Handle,
    stream: Handle,
) -> Status {
    call(|driver| {
        ensure!(reduction == SUM, NotSupported, "only sums are simulated");
        driver.enqueue_collective(communicator, Operation::AllReduce, [from, to], (count, format_of(format)?), stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: u64,
    format: u32,
    communicator: Handle,
    stream: Handle,
) -> Status {
    call(|driver| {
        driver.enqueue_collective(communicator, Operation::AllGather, [from, to], (count, format_of(format)?), stream)
    })
}
