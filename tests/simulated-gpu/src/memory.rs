//! The address space that kernels see.
//!
//! A device address is not a host address, so host code that follows one crashes, as it would on hardware. Each
//! allocation has a terabyte of addresses to itself, which are never used again: all but its own bytes are guard pages.

use std::{collections::BTreeMap, fs::File, io, io::Write, ptr, sync::LazyLock};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
};

use crate::error::{Code, Result, ensure};

/// A NaN in every floating-point type, and an absurd index.
pub const POISON: u8 = 0xff;

const SLOT_BITS: u32 = 40;
/// Above every host address.
const FIRST_SLOT: u64 = 256;
/// Allocations get the alignment that the driver promises, and no more.
const START_IN_SLOT: u64 = (1 << 32) + 256;

/// A range of addresses, and the host memory behind it.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub bytes: u64,
    /// Null when the arithmetic is skipped.
    pub host: *mut u8,
}

impl Region {
    pub fn holds(&self, address: u64, bytes: u64) -> bool {
        bytes <= self.bytes && address.wrapping_sub(self.start) <= self.bytes - bytes
    }

    pub fn at(&self, address: u64) -> *mut u8 {
        self.host.wrapping_add(address.wrapping_sub(self.start) as usize)
    }
}

pub struct Allocation {
    pub device: usize,
    pub bytes: u64,
    contents: Option<Mapping>,
}

#[derive(Default)]
pub struct Memory {
    slots: Vec<Option<Allocation>>,
    /// Those that are mapped, but that no card has been given access to.
    unreachable: BTreeMap<u64, Allocation>,
    pinned: BTreeMap<u64, Mapping>,
}

pub fn is_on_device(address: u64) -> bool {
    address >> SLOT_BITS >= FIRST_SLOT
}

fn slot_of(address: u64) -> usize {
    (address >> SLOT_BITS).wrapping_sub(FIRST_SLOT) as usize
}

fn start_of(slot: usize) -> u64 {
    ((FIRST_SLOT + slot as u64) << SLOT_BITS) + START_IN_SLOT
}

impl Memory {
    pub fn allocate(&mut self, device: usize, bytes: u64, with_contents: bool) -> Result<u64> {
        let contents = with_contents.then(|| Mapping::poisoned(bytes, MapFlags::empty())).transpose()?;
        self.slots.push(Some(Allocation { device, bytes, contents }));
        Ok(start_of(self.slots.len() - 1))
    }

    pub fn free(&mut self, address: u64) -> Option<Allocation> {
        let slot = slot_of(address);
        self.slots.get_mut(slot)?.take_if(|_| address == start_of(slot))
    }

    /// Addresses with no memory behind them.
    pub fn reserve(&mut self) -> u64 {
        self.slots.push(None);
        start_of(self.slots.len() - 1)
    }

    /// Puts `file` behind reserved addresses, with poison in it if it is fresh. No card has access yet.
    pub fn map(&mut self, address: u64, device: usize, bytes: u64, file: Option<(&File, bool)>) -> Result {
        let contents = file.map(|(file, is_fresh)| Mapping::shared(bytes, file, is_fresh)).transpose()?;
        let is_free = self.slots.get(slot_of(address)).is_some_and(Option::is_none);
        ensure!(is_free && address == start_of(slot_of(address)), InvalidValue, "{address:#x} is not reserved");
        self.unreachable.insert(address, Allocation { device, bytes, contents });
        Ok(())
    }

    pub fn grant_access(&mut self, address: u64, bytes: u64, device: usize) -> Result {
        let is_own = self.unreachable.get(&address).is_some_and(|it| (it.bytes, it.device) == (bytes, device));
        ensure!(is_own, InvalidValue, "{address:#x} is not a mapping of {bytes} bytes on card {device}");
        self.slots[slot_of(address)] = self.unreachable.remove(&address);
        Ok(())
    }

    pub fn unmap(&mut self, address: u64) -> Option<Allocation> {
        self.unreachable.remove(&address).or_else(|| self.free(address))
    }

    pub fn free_all(&mut self, device: usize) {
        for slot in &mut self.slots {
            slot.take_if(|allocation| allocation.device == device);
        }
    }

    /// Resident from the start, as pinned memory is.
    pub fn pin(&mut self, bytes: u64) -> Result<u64> {
        let mapping = Mapping::poisoned(bytes, MapFlags::POPULATE)?;
        let address = mapping.start.expose_provenance() as u64;
        self.pinned.insert(address, mapping);
        Ok(address)
    }

    /// Gives the size of what it freed.
    pub fn unpin(&mut self, address: u64) -> Option<u64> {
        self.pinned.remove(&address).map(|mapping| mapping.bytes as u64)
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        !is_on_device(address) && self.region(address, 1).is_ok()
    }

    /// The card that an address is on.
    pub fn owner(&self, address: u64) -> Option<usize> {
        Some(self.slots.get(slot_of(address))?.as_ref()?.device)
    }

    /// The allocation, on a device or pinned, that holds all of these bytes.
    pub fn region(&self, address: u64, bytes: u64) -> Result<Region> {
        let nearest = self.nearest(address);
        nearest.filter(|region| region.holds(address, bytes)).ok_or_else(|| {
            Code::IllegalAddress.because(match nearest {
                Some(Region { start, bytes: size, .. }) => {
                    format!("{bytes} bytes at offset {} of an allocation of {size}", address.wrapping_sub(start) as i64)
                }
                None => format!("{bytes} bytes at {address:#x}, which is not allocated"),
            })
        })
    }

    fn nearest(&self, address: u64) -> Option<Region> {
        if is_on_device(address) {
            let allocation = self.slots.get(slot_of(address))?.as_ref()?;
            let host = allocation.contents.as_ref().map_or(ptr::null_mut(), |mapping| mapping.start);
            Some(Region { start: start_of(slot_of(address)), bytes: allocation.bytes, host })
        } else {
            let (&start, mapping) = self.pinned.range(..=address).next_back()?;
            Some(Region { start, bytes: mapping.bytes as u64, host: mapping.start })
        }
    }
}

struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Mapping {}

const POISON_FILE_BYTES: usize = 8 << 20;

static POISON_FILE: LazyLock<io::Result<File>> = LazyLock::new(|| {
    let mut file = File::from(memfd_create("poison", MemfdFlags::CLOEXEC)?);
    file.write_all(&vec![POISON; POISON_FILE_BYTES])?;
    Ok(file)
});

impl Mapping {
    fn shared(bytes: u64, file: &File, is_fresh: bool) -> Result<Self> {
        let (bytes, access) = (bytes as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0) };
        let start = start.map_err(|error| Code::OutOfMemory.because(error.to_string()))?.cast::<u8>();
        // SAFETY: the file is as long as the mapping.
        unsafe { start.write_bytes(POISON, if is_fresh { bytes } else { 0 }) };
        Ok(Self { start, bytes })
    }

    /// Copy-on-write views of one file of poison, so that a KV cache costs only the pages that are written.
    fn poisoned(bytes: u64, flags: MapFlags) -> Result<Self> {
        let failed = |error: &dyn std::fmt::Display| {
            Code::OutOfMemory.because(format!("the host could not map {bytes} bytes: {error}"))
        };
        let file = POISON_FILE.as_ref().map_err(|error| failed(error))?;
        let (bytes, private) = (bytes as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), private) };
        let mapping = Self { start: start.map_err(|error| failed(&error))?.cast(), bytes };

        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, private | flags | MapFlags::FIXED);
        for offset in (0..bytes).step_by(POISON_FILE_BYTES) {
            let length = POISON_FILE_BYTES.min(bytes - offset);
            // SAFETY: it replaces part of the range that was reserved above, which nothing uses yet.
            unsafe { mmap(mapping.start.add(offset).cast(), length, access, flags, file, 0) }
                .map_err(|error| failed(&error))?;
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and regions of it do not outlive the call that made them.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}
