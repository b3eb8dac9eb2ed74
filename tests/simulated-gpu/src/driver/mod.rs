//! The driver's state and rules, after the documentation of its API. Each card has one context: the primary one.

mod capture;
mod clock;
mod collectives;
mod communicators;
mod copies;
mod events;
mod ledger;
mod modules;
mod streams;
mod virtual_memory;
mod waiting;
mod work;

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

pub use self::{
    capture::CaptureMode,
    collectives::{Collective, Format, Operation},
    communicators::Health,
    modules::Function,
    virtual_memory::PAGE,
    work::Work,
};
use self::{
    capture::{Capture, Executable},
    communicators::Communicator,
    events::Event,
    ledger::Charge,
    modules::Module,
    streams::Stream,
};
use crate::{
    error::{Code, Result, ensure},
    faults::Faults,
    memory::Memory,
    settings::SETTINGS,
    statistics::{Statistics, Usage},
};

/// What the caller holds as a pointer. No number is given out twice, so a stale handle is always caught.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }
}

pub struct Table<T>(BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, item: T) -> Handle {
        let handle = Handle::fresh();
        self.0.insert(handle, item);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(Self::unknown)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(Self::unknown)
    }

    fn handles(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.0.iter().filter(|(_, item)| wanted(item)).map(|(&handle, _)| handle).collect()
    }

    fn unknown() -> crate::error::Error {
        let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        Code::InvalidHandle.because(format!("no such {kind}"))
    }
}

thread_local! {
    /// The card whose context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Context {
    references: usize,
    legacy_stream: Handle,
}

#[derive(Default)]
struct Device {
    context: Option<Context>,
    /// The sticky error. Only the end of the process clears it.
    failure: Option<Code>,
    /// The modelled time of all the work that it has done.
    clock: Duration,
}

#[derive(Default)]
pub struct Driver {
    devices: Vec<Device>,
    pub memory: Memory,
    faults: Faults,
    statistics: Statistics,
    charges: BTreeMap<Handle, Charge>,
    physical: Table<virtual_memory::Physical>,
    streams: Table<Stream>,
    pub events: Table<Event>,
    captures: Table<Capture>,
    pub graphs: Table<capture::Graph>,
    executables: Table<Executable>,
    modules: Table<Module>,
    pub functions: Table<Function>,
    pub blas_handles: Table<crate::blas::Library>,
    communicators: Table<Communicator>,
    /// Whether something has happened that may let a waiting thread go on.
    pub has_news: bool,
}

impl Driver {
    pub fn new() -> Self {
        Self {
            devices: (0..SETTINGS.gpus).map(|_| Device::default()).collect(),
            statistics: Statistics { devices: vec![Usage::default(); SETTINGS.gpus], ..Statistics::default() },
            ..Self::default()
        }
    }

    pub fn device(&self, ordinal: i32) -> Result<usize> {
        let device = usize::try_from(ordinal).ok().filter(|&device| device < self.devices.len());
        device.ok_or_else(|| Code::InvalidDevice.into())
    }

    /// The card of the thread's context, if that can still be used.
    pub fn current(&self) -> Result<usize> {
        let device = CURRENT.get().filter(|&device| self.devices[device].context.is_some());
        let device = device.ok_or_else(|| Code::InvalidContext.because("this thread has no current context"))?;
        self.check_health(device).map(|()| device)
    }

    fn check_health(&self, device: usize) -> Result {
        self.devices[device].failure.map_or(Ok(()), |code| Err(code.into()))
    }

    pub fn retain_context(&mut self, device: usize) -> Result {
        if let Some(context) = &mut self.devices[device].context {
            context.references += 1;
            return Ok(());
        }
        self.charge(device, Handle::fresh(), SETTINGS.context_charge)?;
        let legacy_stream = self.streams.add(Stream::new(device, true));
        self.devices[device].context = Some(Context { references: 1, legacy_stream });
        Ok(())
    }

    /// The last reference takes all of the context's memory with it.
    pub fn release_context(&mut self, device: usize) -> Result {
        let context = self.devices[device].context.as_mut().ok_or(Code::InvalidContext)?;
        context.references -= 1;
        if context.references == 0 {
            self.devices[device].context = None;
            self.streams.0.retain(|_, stream| stream.device != device);
            self.functions.0.retain(|_, function| function.device != device);
            self.refund_all(device);
        }
        Ok(())
    }

    fn check_same_device(&self, what: &str, owner: usize, device: usize) -> Result {
        ensure!(owner == device, InvalidHandle, "{what} belongs to card {owner}, and is used on card {device}");
        Ok(())
    }

    fn publish(&self) {
        if let Some(folder) = &SETTINGS.state
            && let Err(error) = self.statistics.publish(folder)
        {
            eprintln!("simulated GPU: cannot write the statistics in {}: {error}", folder.display());
        }
    }
}
