//! Compiled kernels, loaded and launched.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use cudarc::driver::sys::{CUfunction, CUlaunchAttribute, CUlaunchAttributeValue, CUlaunchConfig, CUmodule};

use super::{Address, Stream};
use crate::driver::library::{Owned, call, output};
use crate::error::Result;

const MAX_ARGUMENTS: usize = 24;

pub(crate) struct Module(Rc<Owned<CUmodule>>);

impl Module {
    /// # Safety
    ///
    /// `image` must be a whole cubin, or PTX that ends in NUL: the driver is not told its length.
    pub(crate) unsafe fn load(image: &[u8]) -> Result<Self> {
        // SAFETY: the caller vouches for the image, and the module is unloaded once.
        unsafe {
            let module = output(null_mut(), |module| call!(driver::cuModuleLoadData(module, image.as_ptr().cast())))?;
            Ok(Self(Owned::new(module, |module| call!(driver::cuModuleUnload(module))).into()))
        }
    }

    /// Even a driver that loads lazily has put the kernel on the device by the end of this.
    pub(crate) fn function(&self, name: &str) -> Result<Function> {
        let name = CString::new(name).expect("no kernel's name has a NUL");
        // SAFETY: the module is alive, and the call writes only the handle.
        let find = |found| unsafe { call!(driver::cuModuleGetFunction(found, self.0.handle, name.as_ptr())) };
        Ok(Function { handle: output(null_mut(), find)?, shared: 0, _module: Rc::clone(&self.0) })
    }
}

pub(crate) struct Function {
    handle: CUfunction,
    /// Its bytes of dynamic shared memory.
    shared: u32,
    _module: Rc<Owned<CUmodule>>,
}

/// A kernel's pointer, `int` or `float`. The driver reads as many of the low bytes as the parameter has.
pub(crate) trait Argument {
    fn bits(&self) -> u64;
}

impl Argument for Address {
    fn bits(&self) -> u64 {
        self.0
    }
}

impl Argument for usize {
    fn bits(&self) -> u64 {
        *self as u64
    }
}

impl Argument for f32 {
    fn bits(&self) -> u64 {
        self.to_bits().into()
    }
}

/// Where a kernel is launched, and how.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    pub stream: Stream,
    /// Whether it may start before the kernel ahead of it has ended. See `kernels/dependent.cuh`.
    pub is_programmatic: bool,
}

impl From<Stream> for Queue {
    fn from(stream: Stream) -> Self {
        Self { stream, is_programmatic: false }
    }
}

impl Function {
    /// Gives every launch `bytes` of dynamic shared memory.
    pub(crate) fn with_shared(self, bytes: usize) -> Result<Self> {
        let most = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is alive.
        unsafe { call!(driver::cuFuncSetAttribute(self.handle, most, bytes as i32)) }?;
        Ok(Self { shared: bytes as u32, ..self })
    }

    pub(crate) fn launch(&self, queue: Queue, grid: [usize; 3], threads: usize, arguments: &[&dyn Argument]) -> Result {
        let mut values = [0; MAX_ARGUMENTS];
        values[..arguments.len()].iter_mut().zip(arguments).for_each(|(value, argument)| *value = argument.bits());
        let mut pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let mut programmatic = CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared,
            hStream: queue.stream.0,
            attrs: &raw mut programmatic,
            numAttrs: queue.is_programmatic.into(),
        };
        // SAFETY: there is a value for every parameter, and the driver has copied them all when it returns.
        unsafe { call!(driver::cuLaunchKernelEx(&raw const config, self.handle, pointers.as_mut_ptr(), null_mut())) }
    }
}
