//! Calls NVIDIA's libraries by cudarc's declarations.
//!
//! cudarc's own wrappers panic when a library or a function is missing, and return Rust enums, for which a status from a
//! later release would be undefined behaviour. So each function is looked up here, and its status is taken as an integer.

use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::sync::LazyLock;

use cudarc::cublaslt::sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED;
use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use cudarc::{cublaslt, driver, nvrtc};

use crate::error::{Error, Result, unavailable};

/// GKE mounts the driver here, and does not tell the loader.
const MOUNTED_DRIVER: &str = "/usr/local/nvidia/lib64/libcuda.so.1";

/// Calls a function of `driver`, `cublaslt` or `nvrtc`, and makes a `Result` of its status. The call stays unsafe.
/// With `as`, it calls another function that has the same declaration.
macro_rules! call {
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        call!($library::$function as $function($($argument),*))
    };
    ($library:ident::$declared:ident as $function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::driver::library::{Declared, Library};
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let (library, name) = (Library::$library(), stringify!($function));
        let declared: unsafe fn($(call!(@inferred $argument)),*) -> _ = cudarc::$library::sys::$declared;
        match *ADDRESS.get_or_init(|| library.find(name)) {
            Some(address) => library.check(name, declared.at(address)($($argument),*)),
            None => Err(library.lacks(name)),
        }
    }};
    (@inferred $argument:expr) => { _ };
}
pub(crate) use call;

/// One of cudarc's wrappers, which gives the types of a function's parameters.
pub(crate) trait Declared: Sized {
    type Function: Copy;

    /// # Safety
    ///
    /// `address` must be that of a function with these parameters.
    unsafe fn at(self, address: usize) -> Self::Function {
        // SAFETY: as promised.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

macro_rules! declare {
    () => {
        impl<Status> Declared for unsafe fn() -> Status {
            type Function = unsafe extern "C" fn() -> c_int;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Declared for unsafe fn($first, $($rest),*) -> Status {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> c_int;
        }
        declare!($($rest)*);
    };
}
declare!(A B C D E F G H I J K L M N O P);

pub(crate) struct Library {
    name: &'static str,
    how_to_get: &'static str,
    loaded: Option<&'static libloading::Library>,
    /// The status that says that the device's memory has run out.
    out_of_memory: Option<c_int>,
    /// A status's name, or null.
    name_of: fn(&Self, c_int) -> Option<*const c_char>,
}

impl Library {
    pub(crate) fn driver() -> &'static Self {
        static DRIVER: LazyLock<Library> = LazyLock::new(|| Library {
            name: "the NVIDIA driver",
            how_to_get: "libcuda.so.1 is neither on the library path nor in /usr/local/nvidia/lib64",
            // Once it is loaded by its path, its name finds it.
            loaded: find("cuda", driver::sys::culib)
                .or_else(|| load(MOUNTED_DRIVER).then(|| find("cuda", driver::sys::culib))?),
            out_of_memory: Some(CUDA_ERROR_OUT_OF_MEMORY as c_int),
            name_of: |driver, status| {
                let mut name = std::ptr::null();
                type Function = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
                // SAFETY: that is its type, and it writes only the pointer.
                unsafe { driver.loaded?.get::<Function>("cuGetErrorName").ok()?(status, &raw mut name) };
                Some(name)
            },
        });
        &DRIVER
    }

    pub(crate) fn cublaslt() -> &'static Self {
        static CUBLASLT: LazyLock<Library> = LazyLock::new(|| Library {
            name: "cuBLASLt",
            how_to_get: "put libcublasLt.so.12 or libcublasLt.so.13 on the library path",
            loaded: find("cublasLt", cublaslt::sys::culib),
            out_of_memory: Some(CUBLAS_STATUS_ALLOC_FAILED as c_int),
            name_of: |library, status| library.ask("cublasLtGetStatusName", status),
        });
        &CUBLASLT
    }

    pub(crate) fn nvrtc() -> &'static Self {
        static NVRTC: LazyLock<Library> = LazyLock::new(|| Library {
            name: "NVRTC",
            how_to_get: "put libnvrtc.so.12 or libnvrtc.so.13 on the library path",
            loaded: find("nvrtc", nvrtc::sys::culib),
            out_of_memory: None,
            name_of: |library, status| library.ask("nvrtcGetErrorString", status),
        });
        &NVRTC
    }

    /// The address of `function`.
    pub(crate) fn find(&self, function: &str) -> Option<usize> {
        // SAFETY: the address is only looked up.
        unsafe { self.loaded?.get::<usize>(function) }.ok().map(|address| *address)
    }

    fn ask(&self, function: &str, status: c_int) -> Option<*const c_char> {
        // SAFETY: both of the functions that are asked have this type, and take any status.
        unsafe { Some(self.loaded?.get::<unsafe extern "C" fn(c_int) -> *const c_char>(function).ok()?(status)) }
    }

    pub(crate) fn check(&self, call: &'static str, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        } else if Some(status) == self.out_of_memory {
            return Err(Error::OutOfMemory { call, requested: None });
        }
        let status = match (self.name_of)(self, status).filter(|name| !name.is_null()) {
            // SAFETY: the name is a constant of the library, which is never unloaded.
            Some(name) => unsafe { CStr::from_ptr(name) }.to_string_lossy().into(),
            None => format!("status {status}"),
        };
        Err(Error::Call { call, status })
    }

    pub(crate) fn lacks(&self, function: &str) -> Error {
        let Self { name, how_to_get, loaded, .. } = self;
        Error::Other(unavailable(match loaded {
            None => format!("{name} was not found: {how_to_get}"),
            Some(_) => format!("{name} has no {function}: it must be for CUDA {} or later", Version::OLDEST),
        }))
    }

    /// Refuses a `version` of this library that is too old for the kernels, or too new for the `driver`.
    pub(crate) fn check_version(&self, version: Version, driver: Option<Version>) -> Result {
        let (name, oldest) = (self.name, Version::OLDEST);
        let problem = match driver {
            _ if version < oldest => format!("{name} is too old: it is for CUDA {version}, and {oldest} is needed"),
            Some(driver) if driver.major < version.major => format!(
                "the NVIDIA driver is too old: it is for CUDA {driver}, and {name} is for CUDA {version}. \
                 Upgrade the driver, or leave only the libraries of CUDA {} on the library path",
                driver.major
            ),
            _ => return Ok(()),
        };
        Err(unavailable(problem).into())
    }
}

/// cudarc's handle on a library, if one of the file names that it tries will load.
/// Its own `is_culib_present` would unload the library again, and these are large.
fn find(stem: &str, culib: unsafe fn() -> &'static libloading::Library) -> Option<&'static libloading::Library> {
    // SAFETY: it loads what is loaded already.
    cudarc::get_lib_name_candidates(stem).iter().any(|file| load(file)).then(|| unsafe { culib() })
}

/// Loads a library for good.
fn load(file: &str) -> bool {
    // SAFETY: this runs only the initialisers of one of NVIDIA's libraries.
    unsafe { libloading::Library::new(file) }.map(std::mem::forget).is_ok()
}

/// A release of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub major: i32,
    pub minor: i32,
}

impl Version {
    const OLDEST: Self = Self { major: 12, minor: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The value that `call` writes through its argument.
pub(crate) fn output<T>(mut value: T, call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    call(&raw mut value)?;
    Ok(value)
}

/// A library's handle, which is given back when this is dropped.
pub(crate) struct Owned<T: Copy> {
    pub handle: T,
    release: fn(T) -> Result,
}

impl<T: Copy> Owned<T> {
    /// `release` is called once, with `handle`.
    pub(crate) fn new(handle: T, release: fn(T) -> Result) -> Self {
        Self { handle, release }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // After a sticky error every call fails, and that error has been reported already.
        _ = (self.release)(self.handle);
    }
}
