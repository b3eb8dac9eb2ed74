//! Finds the cards, and makes a context on each.

use std::ffi::CStr;
use std::fmt;
use std::ptr::null_mut;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice, CUuuid};
use plimsoll_plan::{Bytes, CONTEXT_ON_DEVICE, ComputeCapability, GpuInfo};
use plimsoll_protocol::{DevicePhase, Failure};

use super::Stream;
use super::identity::{CURRENT, Identity};
use crate::driver::library::{Library, Version, call, output};
use crate::error::{Error, Result, during, unavailable};

/// A visible card, as far as it is known without a context, which would take some of its memory.
#[derive(Clone, Debug)]
pub struct Probed {
    name: String,
    card: GpuInfo,
    multiprocessors: usize,
    driver: Version,
    device: CUdevice,
    /// Which it is, where there are several.
    identity: Option<Identity>,
}

impl Probed {
    /// The first. Fails if there is no driver or no card. One that is found may still be too old: see [`Self::usable`].
    pub fn find() -> Result<Self, Failure> {
        Self::find_at(0, false)
    }

    /// The first `count`, which must be usable and of one architecture: each samples the tokens, and all must agree.
    pub fn find_several(count: usize) -> Result<Vec<Self>, Failure> {
        let first = Self::find()?;
        first.usable()?;
        // SAFETY: it writes only the count.
        let visible = during(DevicePhase::Opening, || output(0, |it| unsafe { call!(driver::cuDeviceGetCount(it)) }))?;
        if count > visible as usize {
            let problem = format!("gpus is {count}, but the NVIDIA driver finds only {visible}");
            return Err(unavailable(format!("{problem}: lower gpus, or make more of them visible to this process")));
        }
        let all = (0..count.max(1)).map(|rank| Self::find_at(rank, count > 1)).collect::<Result<Vec<_>, _>>()?;
        match all.iter().position(|other| other.card.capability != first.card.capability) {
            Some(odd) => Err(unavailable(format!(
                "GPUs that share a model must be of one architecture, but GPU 0 is {first} and GPU {odd} is {}: \
                 choose them with CUDA_VISIBLE_DEVICES",
                all[odd]
            ))),
            None => Ok(all),
        }
    }

    fn find_at(rank: usize, has_peers: bool) -> Result<Self, Failure> {
        Self::query(rank, has_peers).map_err(|error| match error {
            Error::Call { status, .. } if status == "CUDA_ERROR_NO_DEVICE" => {
                unavailable("the NVIDIA driver finds no device: check that a GPU is visible to this process")
            }
            Error::Call { call, status } => {
                unavailable(format!("the NVIDIA driver cannot start: {call} gave {status}"))
            }
            other => other.during(DevicePhase::Opening),
        })
    }

    fn query(rank: usize, has_peers: bool) -> Result<Self> {
        // SAFETY: each call writes only the value that it is given, and the name within the length that it is told.
        unsafe {
            call!(driver::cuInit(0))?;
            let version = output(0, |version| call!(driver::cuDriverGetVersion(version)))?;
            let device = output(0, |device| call!(driver::cuDeviceGet(device, rank as i32)))?;
            let name = output([0u8; 256], |name| call!(driver::cuDeviceGetName(name.cast(), 255, device)))?;
            let memory = output(0, |size| call!(driver::cuDeviceTotalMem_v2(size, device)))?;
            let attribute = |which| output(0, |value| call!(driver::cuDeviceGetAttribute(value, which, device)));
            let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let capability = ComputeCapability((10 * major + minor) as u32);
            let uuid = || output(CUuuid { bytes: [0; 16] }, |uuid| call!(driver::cuDeviceGetUuid_v2(uuid, device)));
            let uuid = has_peers.then(uuid).transpose()?;
            Ok(Self {
                identity: uuid.map(|uuid| Identity { rank, uuid: bytemuck::cast(uuid.bytes) }),
                name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
                card: GpuInfo { capability, memory: Bytes(memory as u64), held_by_others: Bytes(0), runtime: None },
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                driver: Version { major: version / 1000, minor: version % 1000 / 10 },
                device,
            })
        }
    }

    /// The card to plan for, unless it or its driver is too old.
    pub fn usable(&self) -> Result<GpuInfo, Failure> {
        during(DevicePhase::Opening, || Library::driver().check_version(self.driver, None))?;
        let (found, oldest) = (self.card.capability, ComputeCapability::OLDEST);
        if found < oldest {
            return Err(unavailable(format!("{} is {found}, but the kernels need {oldest} or later", self.name)));
        }
        Ok(self.card)
    }
}

impl fmt::Display for Probed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, card, driver, .. } = self;
        write!(f, "{name} ({}, {}, driver for CUDA {driver})", card.capability, card.memory)
    }
}

/// A context on a card. The context and its stream last as long as the process.
#[derive(Clone)]
pub struct Gpu {
    probed: Probed,
    context: CUcontext,
    pub(crate) stream: Stream,
}

// SAFETY: the driver lets any thread use a context and a stream, and neither is ever destroyed.
unsafe impl Send for Gpu {}
// SAFETY: the same.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// Makes a context on the first visible card, for this thread.
    pub fn open() -> Result<Self, Failure> {
        let probed = Probed::find()?;
        probed.usable()?;
        Self::on(probed)
    }

    /// Makes one on each of the first `count`.
    pub fn open_several(count: usize) -> Result<Vec<Self>, Failure> {
        Probed::find_several(count)?.into_iter().map(Self::on).collect()
    }

    fn on(mut probed: Probed) -> Result<Self, Failure> {
        CURRENT.set(probed.identity);
        during(DevicePhase::Opening, || {
            // SAFETY: the device is the driver's own, and so is the context.
            let context = unsafe {
                let context = output(null_mut(), |made| call!(driver::cuDevicePrimaryCtxRetain(made, probed.device)))?;
                call!(driver::cuCtxSetCurrent(context)).map(|()| context)?
            };
            let stream = Stream::new()?;
            probed.card.held_by_others = probed.card.memory - free_memory()? - CONTEXT_ON_DEVICE;
            Ok(Self { probed, context, stream })
        })
    }

    /// Makes its context this thread's.
    pub(crate) fn enter(&self) -> Result {
        CURRENT.set(self.probed.identity);
        // SAFETY: the context is alive.
        unsafe { call!(driver::cuCtxSetCurrent(self.context)) }
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        self.probed.identity
    }

    pub(crate) fn rank(&self) -> usize {
        self.identity().map_or(0, |identity| identity.rank)
    }

    /// The card, with what other processes held of it when the context was made.
    pub fn card(&self) -> GpuInfo {
        self.probed.card
    }

    /// Counts `size` of what others hold as this process's own: it will take that over, or free it.
    pub(crate) fn claim(&mut self, size: Bytes) {
        self.probed.card.held_by_others = self.probed.card.held_by_others - size;
    }

    pub(crate) fn ordinal(&self) -> i32 {
        self.probed.device
    }

    pub(crate) fn driver(&self) -> Version {
        self.probed.driver
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.probed.multiprocessors
    }

    /// Whether its kernels can overlap, in a graph too.
    pub(crate) fn has_programmatic_launch(&self) -> bool {
        self.card().capability >= ComputeCapability(90) && self.driver() >= Version { major: 12, minor: 3 }
    }

    /// The simulated GPU can skip its arithmetic, and then says so in its name.
    pub(crate) fn computes(&self) -> bool {
        !self.probed.name.ends_with(" without arithmetic")
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.probed.fmt(f)
    }
}

/// What is free on the card of this thread's context.
pub(crate) fn free_memory() -> Result<Bytes> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes only the two sizes.
    unsafe { call!(driver::cuMemGetInfo_v2(&raw mut free, &raw mut total)) }?;
    Ok(Bytes(free as u64))
}
