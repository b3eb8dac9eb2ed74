//! The settings that come from the environment.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;

use plimsoll_protocol::{Failure, Reason};

/// How the variant of each kernel is chosen. Whichever serves has passed the self-test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelMode {
    /// The fastest, as timed on the card.
    Tuned,
    /// The one that is likely to be fastest.
    Untuned,
    /// The plain one.
    Plain,
}

/// How the back end runs. None of it changes the plan, or the results by more than rounding.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether decode steps are replayed from graphs. `PLIMSOLL_CUDA_GRAPHS=0` turns them off.
    pub graphs: bool,
    /// Whether each matrix has an allocation of its own, so that a checker can see a kernel run past its end.
    /// `PLIMSOLL_CUDA_GUARD_BUFFERS=1` turns it on.
    pub guard_buffers: bool,
    /// `PLIMSOLL_CUDA_KERNELS`: `tuned`, which is the default, `untuned` or `plain`.
    pub kernels: KernelMode,
    /// The kernels that have failed on this card before, and must not serve. The environment names none.
    pub failed_kernels: BTreeSet<String>,
    /// Whether other models use the card, and so its free memory changes by itself. The environment does not say.
    pub is_shared: bool,
    /// Where compiled kernels and tuned choices are kept: `PLIMSOLL_KERNEL_CACHE`, or else in the user's cache folder.
    pub kernel_cache: Option<PathBuf>,
    /// A kernel cache that is only read: `PLIMSOLL_PRECOMPILED_KERNELS`, which the image sets.
    pub precompiled: Option<PathBuf>,
}

impl Settings {
    /// Reads the variables.
    pub fn from_env() -> Result<Self, Failure> {
        let is = |name, value| env::var_os(name).is_some_and(|given| given == value);
        let folder = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let users_cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
        let kernels = match &*env::var_os("PLIMSOLL_CUDA_KERNELS").unwrap_or_default().to_string_lossy() {
            "" | "tuned" => KernelMode::Tuned,
            "untuned" => KernelMode::Untuned,
            "plain" => KernelMode::Plain,
            other => {
                let problem = format!("PLIMSOLL_CUDA_KERNELS is {other:?}, but it must be tuned, untuned or plain");
                return Err(Failure::new(Reason::InvalidSizing, problem));
            }
        };
        Ok(Self {
            kernels,
            failed_kernels: BTreeSet::new(),
            is_shared: false,
            graphs: !is("PLIMSOLL_CUDA_GRAPHS", "0"),
            guard_buffers: is("PLIMSOLL_CUDA_GUARD_BUFFERS", "1"),
            precompiled: folder("PLIMSOLL_PRECOMPILED_KERNELS"),
            kernel_cache: folder("PLIMSOLL_KERNEL_CACHE").or_else(|| Some(users_cache?.join("plimsoll/kernels"))),
        })
    }
}
