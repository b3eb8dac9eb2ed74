//! Creating, exporting and mapping physical allocations. Only file descriptors and whole mappings are simulated.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use super::{Out, Status, call};
use crate::driver::{Handle, PAGE};
use crate::error::{Code, ensure};

/// `CU_MEM_ALLOCATION_TYPE_PINNED`, `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR` and `CU_MEM_LOCATION_TYPE_DEVICE`.
const PINNED: i32 = 1;
const DESCRIPTOR: i32 = 1;
const ON_DEVICE: i32 = 1;
const READ_AND_WRITE: i32 = 3;

/// The start of a `CUmemAllocationProp`: its type, its handles' type and its location.
type Properties = [i32; 4];

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: Out<u64>, _properties: &Properties, _option: u32) -> Status {
    call(|_| bytes.set(PAGE))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<Handle>, bytes: u64, properties: &Properties, _flags: u64) -> Status {
    call(|driver| {
        ensure!(properties[..3] == [PINNED, DESCRIPTOR, ON_DEVICE], NotSupported, "the properties {properties:?}");
        handle.set(driver.create_physical(driver.device(properties[3])?, bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: Handle) -> Status {
    call(|driver| driver.release_physical(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(descriptor: Out<RawFd>, handle: Handle, kind: i32, _flags: u64) -> Status {
    call(|driver| {
        ensure!(kind == DESCRIPTOR, NotSupported, "handles of type {kind}");
        descriptor.set(driver.export_physical(handle)?.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(handle: Out<Handle>, descriptor: usize, kind: i32) -> Status {
    call(|driver| {
        ensure!(kind == DESCRIPTOR, NotSupported, "handles of type {kind}");
        // SAFETY: the caller gives one that is open, and keeps it.
        let own = unsafe { BorrowedFd::borrow_raw(descriptor as RawFd) }.try_clone_to_owned();
        handle.set(driver.import_physical(own.map_err(|error| Code::InvalidValue.because(error.to_string()))?.into())?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: Out<u64>, _bytes: u64, _alignment: u64, _hint: u64, _flags: u64) -> Status {
    call(|driver| address.set(driver.memory.reserve()))
}

/// Addresses are never used again.
#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, _bytes: u64) -> Status {
    call(|driver| {
        ensure!(driver.memory.owner(address).is_none(), InvalidValue, "{address:#x} is still mapped");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, bytes: u64, offset: u64, handle: Handle, _flags: u64) -> Status {
    call(|driver| {
        ensure!(offset == 0, NotSupported, "a mapping at an offset");
        driver.map_physical(address, bytes, handle)
    })
}

/// A `CUmemAccessDesc` is a location and flags.
#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, bytes: u64, &[kind, device, flags]: &[i32; 3], count: usize) -> Status {
    call(|driver| {
        ensure!((kind, flags, count) == (ON_DEVICE, READ_AND_WRITE, 1), NotSupported, "any access but a card's own");
        driver.memory.grant_access(address, bytes, driver.device(device)?)
    })
}

/// It does not wait for work that is queued.
#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, _bytes: u64) -> Status {
    call(|driver| {
        driver.memory.unmap(address).map(drop).ok_or_else(|| Code::InvalidValue.because("that is not mapped"))
    })
}
