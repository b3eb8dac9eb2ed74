//! Device memory that a file descriptor keeps alive, so that it can outlive this process.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
use cudarc::driver::sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
use cudarc::driver::sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
use cudarc::driver::sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
use cudarc::driver::sys::{
    CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemGenericAllocationHandle, CUmemLocation,
};
use plimsoll_plan::Bytes;

use super::{Address, Gpu};
use crate::driver::library::{Owned, call, output};
use crate::error::Result;

const BY_DESCRIPTOR: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The fields are released in their order.
pub(crate) struct Exportable {
    mapping: Owned<(u64, usize)>,
    _addresses: Owned<(u64, usize)>,
    memory: Owned<CUmemGenericAllocationHandle>,
}

fn location(gpu: &Gpu) -> CUmemLocation {
    CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: gpu.ordinal() }
}

impl Exportable {
    /// At least `size`, in whole pages.
    pub(crate) fn new(gpu: &Gpu, size: Bytes) -> Result<Self> {
        let properties = &CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: BY_DESCRIPTOR,
            location: location(gpu),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        };
        // SAFETY: each call reads the properties, and writes one value.
        unsafe {
            let least = CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let page = output(0, |page| call!(driver::cuMemGetAllocationGranularity(page, properties, least)))?;
            let length = size.as_usize().next_multiple_of(page);
            Self::map(gpu, output(0, |made| call!(driver::cuMemCreate(made, length, properties, 0)))?, length)
        }
    }

    /// What another process has exported, which had this `size`.
    pub(crate) fn import(gpu: &Gpu, descriptor: BorrowedFd, size: Bytes) -> Result<Self> {
        let number = std::ptr::without_provenance_mut::<c_void>(descriptor.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and is passed by value in place of a pointer.
        let import = |made| unsafe { call!(driver::cuMemImportFromShareableHandle(made, number, BY_DESCRIPTOR)) };
        Self::map(gpu, output(0, import)?, size.as_usize())
    }

    fn map(gpu: &Gpu, memory: CUmemGenericAllocationHandle, length: usize) -> Result<Self> {
        let access = CUmemAccessDesc { location: location(gpu), flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
        // SAFETY: they touch only the device's memory and addresses, and each thing is released once.
        unsafe {
            let memory = Owned::new(memory, |memory| call!(driver::cuMemRelease(memory)));
            let start = output(0, |start| call!(driver::cuMemAddressReserve(start, length, 0, 0, 0)))?;
            let _addresses = Owned::new((start, length), |(at, length)| call!(driver::cuMemAddressFree(at, length)));
            call!(driver::cuMemMap(start, length, 0, memory.handle, 0))?;
            // Unlike freeing, unmapping does not wait for the work that is queued.
            let mapping = Owned::new((start, length), |(at, length)| {
                _ = call!(driver::cuCtxSynchronize());
                call!(driver::cuMemUnmap(at, length))
            });
            call!(driver::cuMemSetAccess(start, length, &raw const access, 1))?;
            Ok(Self { mapping, _addresses, memory })
        }
    }

    pub(crate) fn export(&self) -> Result<OwnedFd> {
        // SAFETY: it writes a descriptor, which is then ours to close.
        unsafe {
            let export = |to: *mut c_int| {
                call!(driver::cuMemExportToShareableHandle(to.cast(), self.memory.handle, BY_DESCRIPTOR, 0))
            };
            Ok(OwnedFd::from_raw_fd(output(-1, export)?))
        }
    }

    pub(crate) fn address(&self) -> Address {
        Address(self.mapping.handle.0)
    }

    pub(crate) fn size(&self) -> Bytes {
        Bytes(self.mapping.handle.1 as u64)
    }
}
