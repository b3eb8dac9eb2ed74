//! The memory that a block can reach. Every access is checked, to the byte.

use super::{
    Chain, Launch,
    async_copies::Claims,
    races::Races,
    registers::{LANES, Lanes, Mask, Register, each, lanes, mask},
    requests::{Access, Request},
    warp::Warp,
};
use crate::{
    counts::Counts,
    error::{Code, Result, ensure},
    memory::{Memory, POISON, Region},
    ptx::Space,
    settings::SETTINGS,
};

/// Shared addresses start here, so that an underrun or a null pointer is out of range.
pub const SHARED_START: u64 = 1024;

/// Where a space appears among generic addresses: above the host's, and below the devices'.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Global => 0,
        Space::Shared => 0xf0 << 40,
        Space::Parameter => 0xf1 << 40,
        Space::Local => 0xf2 << 40,
    }
}

fn space_of_generic(address: u64) -> Space {
    let in_window = |space: &Space| address >> 40 == window(*space) >> 40;
    [Space::Shared, Space::Parameter].into_iter().find(in_window).unwrap_or(Space::Global)
}

#[derive(Clone, Copy)]
pub struct Address {
    pub access: Access,
    /// None for a generic address.
    pub space: Option<Space>,
    pub base: Register,
    pub offset: u64,
    /// The whole address, where it names a variable and so is the same in every lane.
    pub fixed: Option<u64>,
}

pub struct Spaces<'a> {
    memory: &'a Memory,
    device: usize,
    arguments: Vec<u8>,
    shared: Vec<u8>,
    pub races: Races,
    pub claims: Claims,
    pub counts: Counts,
    chain: &'a mut Chain,
    /// Whether accesses are counted, or checked against the chain.
    is_watched: bool,
}

impl<'a> Spaces<'a> {
    pub fn new(memory: &'a Memory, device: usize, launch: &Launch, chain: &'a mut Chain) -> Self {
        let shared_bytes = launch.kernel.dynamic_shared_offset + u64::from(launch.geometry.dynamic_shared);
        let shared = vec![POISON; shared_bytes as usize];
        Self {
            memory,
            device,
            arguments: launch.arguments.clone(),
            races: Races::new(&shared),
            claims: Claims::new(&shared),
            shared,
            counts: Counts::default(),
            is_watched: SETTINGS.count || launch.is_programmatic || chain.is_recording(),
            chain,
        }
    }

    pub fn poison_shared(&mut self) {
        self.shared.fill(POISON);
    }

    pub fn read_shared(&mut self, address: u64) -> Result<[u8; 16]> {
        self.region(Some(Space::Shared), address, 16, 0)?;
        Ok(*self.shared[(address - SHARED_START) as usize..].first_chunk().expect("the region holds it"))
    }

    /// Where each lane's `bytes` are on the host. Every pointer is valid: an idle lane gets that of an active one.
    pub fn locate(&mut self, warp: &Warp, at: Address, bytes: u64, active: Mask) -> Result<Lanes<*mut u8>> {
        let first = active.trailing_zeros() as usize;
        if let Some(address) = at.fixed {
            if self.is_watched && at.space != Some(Space::Parameter) {
                self.watch(warp, at, &[address; LANES], bytes, active)?;
            }
            return Ok([self.region(at.space, address, bytes, first)?.at(address); LANES]);
        }
        let bases = warp.registers.read::<u64>(at.base);
        let width = if at.base.is_wide() { u64::MAX } else { u32::MAX.into() };
        let mut addresses = lanes(|lane| bases[lane].wrapping_add(at.offset) & width);
        for lane in each(!active) {
            addresses[lane] = addresses[first];
        }

        // Nearly always one region serves all lanes. An address outside it is a negative distance from one of its ends.
        let region = self.region(at.space, addresses[first], bytes, first)?;
        let last = region.start + region.bytes - bytes;
        let (mut distances, mut all_bits) = (0, 0);
        for address in &addresses {
            distances |= address.wrapping_sub(region.start) | last.wrapping_sub(*address);
            all_bits |= address;
        }
        let mut pointers = lanes(|lane| region.at(addresses[lane]));
        if distances.cast_signed() < 0 || all_bits & (bytes - 1) != 0 {
            for (lane, (pointer, &address)) in pointers.iter_mut().zip(&addresses).enumerate() {
                *pointer = self.region(at.space, address, bytes, lane)?.at(address);
            }
        }
        if self.is_watched {
            self.watch(warp, at, &addresses, bytes, active)?;
        }
        Ok(pointers)
    }

    #[inline(never)]
    fn watch(&mut self, warp: &Warp, at: Address, addresses: &Lanes<u64>, bytes: u64, active: Mask) -> Result {
        let request = |space: Space| {
            let lanes = match at.space {
                Some(own) if own == space => active,
                Some(_) => 0,
                None => active & mask(|lane| space_of_generic(addresses[lane]) == space),
            };
            (lanes != 0).then_some(Request { access: at.access, addresses, bytes, lanes })
        };
        let global = request(Space::Global);
        if SETTINGS.count {
            global.inspect(|global| global.count_global(&mut self.counts));
            request(Space::Shared).inspect(|shared| shared.count_shared(&mut self.counts));
        }
        global.map_or(Ok(()), |global| self.chain.check(global, warp.early))
    }

    fn region(&mut self, space: Option<Space>, address: u64, bytes: u64, lane: usize) -> Result<Region> {
        ensure!(address & (bytes - 1) == 0, MisalignedAddress, "lane {lane}: {bytes} bytes at {address:#x}");
        let (space, window) = match space {
            Some(space) => (space, 0),
            None => (space_of_generic(address), window(space_of_generic(address))),
        };
        let (name, start, contents) = match space {
            Space::Shared => ("shared memory", window + SHARED_START, &mut self.shared),
            Space::Parameter => ("the arguments", window, &mut self.arguments),
            Space::Global | Space::Local => {
                let is_foreign = self.memory.owner(address).is_some_and(|owner| owner != self.device);
                ensure!(!is_foreign, IllegalAddress, "lane {lane}: {address:#x} is on another card");
                let blame = |why| Code::IllegalAddress.because(format!("lane {lane}: {why}"));
                return self.memory.region(address, bytes).map_err(|error| blame(error.why));
            }
        };
        let region = Region { start, bytes: contents.len() as u64, host: contents.as_mut_ptr() };
        let (offset, size) = (address.wrapping_sub(start) as i64, region.bytes);
        ensure!(
            region.holds(address, bytes),
            IllegalAddress,
            "lane {lane}: {bytes} bytes at offset {offset} of {name}, which has {size}"
        );
        Ok(region)
    }
}
