//! Compiles a unit with NVRTC.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;

use cudarc::nvrtc::sys::nvrtcProgram;
use plimsoll_plan::ComputeCapability;

use super::unit::{HEADERS, Unit};
use crate::driver::library::{Library, Owned, Version, call, output};
use crate::error::{Result, unavailable};

pub(crate) struct Compiled {
    /// A cubin, or PTX for a card that is newer than NVRTC.
    pub image: Vec<u8>,
    /// With each kernel's registers, spills and shared memory.
    pub log: String,
}

/// Compiles `unit`, unless the `driver` would be unable to load it.
pub(crate) fn compile(unit: &Unit, driver: Option<Version>) -> Result<Compiled> {
    let version = version()?;
    Library::nvrtc().check_version(version, driver)?;
    let is_known = knows(unit.capability)?;
    let target = match unit.capability {
        known if known.has_wgmma() => format!("-arch={known}a"),
        known if is_known => format!("-arch={known}"),
        // Its launches may be programmatic, so its kernels must have the instruction that waits.
        ComputeCapability(90..) => "-arch=compute_90".into(),
        _ => "-arch=compute_80".into(),
    };
    // Its own cache would start the driver, and keep a second copy of what ours has.
    let no_cache = (version >= Version { major: 12, minor: 9 }).then_some("--no-cache");
    let options = Strings::new(unit.options.iter().chain([&target]).map(String::as_str).chain(no_cache));

    let files = || [unit.source].into_iter().chain(HEADERS);
    let (names, texts) = (Strings::new(files().map(|file| file.0)), Strings::new(files().map(|file| file.1)));
    // SAFETY: it is dropped before the strings are.
    let created = unsafe { create(&names.pointers, &texts.pointers) }?;
    let handle = created.handle;
    // SAFETY: the program and the options are alive, and each text is read into as many bytes as NVRTC says it has.
    unsafe {
        let outcome =
            call!(nvrtc::nvrtcCompileProgram(handle, options.pointers.len() as i32, options.pointers.as_ptr()));
        let log = text(
            |size| call!(nvrtc::nvrtcGetProgramLogSize(handle, size)),
            |to| call!(nvrtc::nvrtcGetProgramLog(handle, to)),
        )?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        outcome.map_err(|_| unavailable(format!("NVRTC cannot compile {unit}: {log}")))?;
        let image = if is_known {
            text(|size| call!(nvrtc::nvrtcGetCUBINSize(handle, size)), |to| call!(nvrtc::nvrtcGetCUBIN(handle, to)))
        } else {
            text(|size| call!(nvrtc::nvrtcGetPTXSize(handle, size)), |to| call!(nvrtc::nvrtcGetPTX(handle, to)))
        };
        Ok(Compiled { image: image?, log })
    }
}

pub(crate) fn version() -> Result<Version> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes only the two numbers.
    unsafe { call!(nvrtc::nvrtcVersion(&raw mut major, &raw mut minor)) }?;
    Ok(Version { major, minor })
}

fn knows(capability: ComputeCapability) -> Result<bool> {
    // SAFETY: the list has room for as many as NVRTC says it has.
    unsafe {
        let mut known = vec![0; output(0, |count| call!(nvrtc::nvrtcGetNumSupportedArchs(count)))? as usize];
        call!(nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
        Ok(known.contains(&(capability.0 as i32)))
    }
}

/// A program of the first file, which may include the others.
///
/// # Safety
///
/// Each file must have a name and a text, as C strings that outlive the program.
unsafe fn create(names: &[*const c_char], texts: &[*const c_char]) -> Result<Owned<nvrtcProgram>> {
    let (count, headers, header_names) = (names.len() as i32 - 1, texts[1..].as_ptr(), names[1..].as_ptr());
    // SAFETY: the caller vouches for the strings, and the program is destroyed once.
    unsafe {
        let create = |made| call!(nvrtc::nvrtcCreateProgram(made, texts[0], names[0], count, headers, header_names));
        Ok(Owned::new(output(null_mut(), create)?, |mut made| call!(nvrtc::nvrtcDestroyProgram(&raw mut made))))
    }
}

fn text(size: impl FnOnce(*mut usize) -> Result, read: impl FnOnce(*mut c_char) -> Result) -> Result<Vec<u8>> {
    let mut bytes = vec![0u8; output(0, size)?];
    read(bytes.as_mut_ptr().cast())?;
    Ok(bytes)
}

/// An array of C strings.
struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Strings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let owned: Vec<_> = texts.into_iter().map(|text| CString::new(text).expect("no source has a NUL")).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }
}
