//! Allocations that are made apart from their addresses, and can be passed to another process.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use super::{Driver, Handle};
use crate::error::{Code, Error, Result, ensure};
use crate::exported;
use crate::settings::{MIB, SETTINGS};

pub const PAGE: u64 = 2 * MIB;

pub struct Physical {
    pub device: usize,
    bytes: u64,
    file: File,
    /// Whether nothing has been mapped to write to it.
    is_fresh: bool,
}

fn failed(error: io::Error) -> Error {
    Code::InvalidValue.because(error.to_string())
}

impl Driver {
    pub fn create_physical(&mut self, device: usize, bytes: u64) -> Result<Handle> {
        self.current()?;
        let folder = exported::folder().ok_or_else(|| Code::NotSupported.because("exporting memory needs --state"))?;
        ensure!(bytes > 0 && bytes.is_multiple_of(PAGE), InvalidValue, "{bytes} bytes are not whole pages");
        self.forbid_implicit_wait(device, "allocating")?;
        let _turn = self.find_room(device, bytes)?;
        let file = exported::create(folder, device, bytes).map_err(failed)?;
        Ok(self.hold_physical(Physical { device, bytes, file, is_fresh: true }))
    }

    pub fn import_physical(&mut self, file: File) -> Result<Handle> {
        self.current()?;
        let device = exported::device_of(&file).ok_or_else(|| Code::InvalidValue.because("that is no allocation"))?;
        let bytes = file.metadata().map_err(failed)?.len();
        Ok(self.hold_physical(Physical { device, bytes, file, is_fresh: false }))
    }

    fn hold_physical(&mut self, physical: Physical) -> Handle {
        self.statistics.devices[physical.device].exportable += physical.bytes;
        self.record(physical.device, physical.bytes);
        self.physical.add(physical)
    }

    pub fn export_physical(&mut self, handle: Handle) -> Result<OwnedFd> {
        Ok(self.physical.get(handle)?.file.try_clone().map_err(failed)?.into())
    }

    pub fn release_physical(&mut self, handle: Handle) -> Result {
        let Physical { device, bytes, .. } = self.physical.remove(handle)?;
        self.statistics.devices[device].exportable -= bytes;
        self.give_back(device, bytes);
        Ok(())
    }

    pub fn map_physical(&mut self, address: u64, length: u64, handle: Handle) -> Result {
        let Physical { device, bytes, file, is_fresh } = self.physical.get(handle)?;
        ensure!(length == *bytes, NotSupported, "mapping {length} bytes of an allocation of {bytes}");
        let contents = (!SETTINGS.skip_arithmetic).then_some((&*file, std::mem::take(is_fresh)));
        self.memory.map(address, *device, length, contents)
    }
}
