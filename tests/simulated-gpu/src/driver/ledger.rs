//! Who holds each card's memory.

use super::{Driver, Handle};
use crate::{
    error::{Code, Result, ensure},
    exported,
    faults::{self, Chance},
    settings::{MIB, SETTINGS},
    sharing,
};

/// Memory that the driver or a library takes for itself.
pub struct Charge {
    device: usize,
    bytes: u64,
}

/// What an allocation takes from the card.
fn footprint(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(if bytes < MIB { 512 } else { 2 * MIB }).unwrap_or(u64::MAX)
}

impl Driver {
    pub fn free_bytes(&self, device: usize) -> u64 {
        let (own, others) =
            (self.statistics.devices[device], faults::neighbour(device) + sharing::held_by_others(device));
        SETTINGS.memory.saturating_sub(own.bytes - own.exportable + exported::held(device) + others)
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<u64> {
        let device = self.current()?;
        ensure!(bytes > 0, InvalidValue, "an allocation of no bytes");
        self.forbid_implicit_wait(device, "allocating")?;
        self.take(device, footprint(bytes))?;
        let address = self.memory.allocate(device, bytes, !SETTINGS.skip_arithmetic);
        address.inspect_err(|_| self.give_back(device, footprint(bytes)))
    }

    pub fn free(&mut self, address: u64) -> Result {
        let device = self.current()?;
        self.forbid_implicit_wait(device, "freeing")?;
        let allocation = self.memory.free(address);
        let allocation = allocation.ok_or_else(|| Code::InvalidValue.because("freeing what is not an allocation"))?;
        self.give_back(allocation.device, footprint(allocation.bytes));
        Ok(())
    }

    pub fn pin(&mut self, bytes: u64) -> Result<u64> {
        let device = self.current()?;
        ensure!(bytes > 0, InvalidValue, "a pinned allocation of no bytes");
        self.forbid_implicit_wait(device, "pinning memory")?;
        let address = self.memory.pin(bytes)?;
        self.statistics.pinned_bytes += bytes;
        self.publish();
        Ok(address)
    }

    pub fn unpin(&mut self, address: u64) -> Result {
        let device = self.current()?;
        self.forbid_implicit_wait(device, "freeing pinned memory")?;
        let bytes =
            self.memory.unpin(address).ok_or_else(|| Code::InvalidValue.because("freeing what is not pinned"))?;
        self.statistics.pinned_bytes -= bytes;
        self.publish();
        Ok(())
    }

    pub(super) fn forbid_implicit_wait(&mut self, device: usize, deed: &str) -> Result {
        self.forbid_during_capture(deed)?;
        self.forbid_while_awaited(device, deed)
    }

    /// Takes memory until `owner` is refunded.
    pub fn charge(&mut self, device: usize, owner: Handle, bytes: u64) -> Result {
        self.take(device, bytes)?;
        self.charges.entry(owner).or_insert(Charge { device, bytes: 0 }).bytes += bytes;
        Ok(())
    }

    pub fn refund(&mut self, owner: Handle) {
        if let Some(Charge { device, bytes }) = self.charges.remove(&owner) {
            self.give_back(device, bytes);
        }
    }

    pub(super) fn refund_all(&mut self, device: usize) {
        self.charges.retain(|_, charge| charge.device != device);
        self.memory.free_all(device);
        self.physical.0.retain(|_, physical| physical.device != device);
        self.statistics.devices[device].exportable = 0;
        self.give_back(device, self.statistics.devices[device].bytes);
    }

    fn take(&mut self, device: usize, bytes: u64) -> Result {
        let _turn = self.find_room(device, bytes)?;
        self.record(device, bytes);
        Ok(())
    }

    /// It lasts for as long as the result is held.
    pub(super) fn find_room(&mut self, device: usize, bytes: u64) -> Result<Option<std::fs::File>> {
        if let Some(fault) = self.faults.strike(Chance::Allocation, device) {
            fault.check_call(&format!("{bytes} bytes"))?;
        }
        let turn = sharing::turn();
        let free = self.free_bytes(device);
        ensure!(bytes <= free, OutOfMemory, "{bytes} bytes are wanted, and {free} are free");
        Ok(turn)
    }

    pub(super) fn record(&mut self, device: usize, bytes: u64) {
        let usage = &mut self.statistics.devices[device];
        usage.bytes += bytes;
        usage.peak = usage.peak.max(usage.bytes);
        sharing::publish(device, usage.bytes - usage.exportable);
        self.statistics.allocations += 1;
        self.publish();
    }

    pub(super) fn give_back(&mut self, device: usize, bytes: u64) {
        let usage = &mut self.statistics.devices[device];
        usage.bytes -= bytes;
        sharing::publish(device, usage.bytes - usage.exportable);
        self.statistics.frees += 1;
        self.publish();
    }
}
