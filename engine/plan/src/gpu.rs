//! The cards that can be planned for: by name, or as they are found.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Dtype, RuntimeMemory, SizingError};

/// A card's compute capability, as in its name: 86 for `sm_86`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ComputeCapability(pub u32);

impl ComputeCapability {
    /// Those that a kernel cache is filled for: the known cards', and Blackwell's two.
    pub const PRECOMPILED: [Self; 7] = [Self(75), Self(80), Self(86), Self(89), Self(90), Self(100), Self(120)];

    /// The oldest that has the tensor core instructions that the kernels use.
    pub const OLDEST: Self = Self(75);

    /// Whether its tensor cores multiply bf16.
    pub fn has_bf16(self) -> bool {
        self.0 >= 80
    }

    /// Whether it has the warpgroup MMA, which later cards do not.
    pub fn has_wgmma(self) -> bool {
        self.0 == 90
    }

    /// The shared memory of one multiprocessor. A card that is not known is taken to have as little as its peers.
    pub fn shared_memory(self) -> Bytes {
        Bytes::kib(match self.0 {
            ..80 => 64,
            80 | 87 => 164,
            90 | 100 | 103 => 228,
            _ => 100,
        })
    }

    /// The 16-bit format in which it runs values that are stored as `dtype`.
    pub fn format_for(self, dtype: Dtype) -> Dtype {
        if dtype == Dtype::Bf16 && self.has_bf16() { Dtype::Bf16 } else { Dtype::F16 }
    }
}

impl fmt::Display for ComputeCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

/// The card that is really there. A plan for it pays no heed to `gpu_type`, and takes `device_memory` as a cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuInfo {
    /// Its architecture.
    pub capability: ComputeCapability,
    /// All of its memory.
    pub memory: Bytes,
    /// What other processes hold of that.
    pub held_by_others: Bytes,
    /// What the driver, its libraries and the graphs take, once that has been measured.
    pub runtime: Option<RuntimeMemory>,
}

impl GpuInfo {
    /// The one with the least room. Every GPU that shares a model holds the same, so the plan is for that one.
    pub fn tightest(cards: impl IntoIterator<Item = Self>) -> Option<Self> {
        cards.into_iter().min_by_key(|card| card.memory - card.held_by_others)
    }
}

/// A known card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub struct GpuType {
    // Or serde would try to borrow it from the input. `into` and `try_from` do the work.
    #[serde(skip)]
    name: &'static str,
    usable: Bytes,
    capability: ComputeCapability,
}

const fn card(name: &'static str, usable_mib: u64, capability: u32) -> GpuType {
    GpuType { name, usable: Bytes::mib(usable_mib), capability: ComputeCapability(capability) }
}

impl GpuType {
    /// Every known card, smallest first, with the memory that CUDA reports for it: less than the figure on the box.
    pub const ALL: [Self; 10] = [
        card("t4", 14_912, 75),
        card("a10g", 22_502, 86),
        card("l4", 22_589, 89),
        card("rtx-4090", 24_080, 89),
        card("rtx-3090", 24_248, 86),
        card("a100-40gb", 40_326, 80),
        card("l40s", 45_373, 89),
        card("h100", 80_998, 90),
        card("a100-80gb", 81_037, 80),
        card("h200", 143_072, 90),
    ];

    /// The card with the most memory.
    pub const LARGEST: Self = Self::ALL[Self::ALL.len() - 1];

    /// Its name, in lower case.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The memory that a CUDA process can use.
    pub fn usable(self) -> Bytes {
        self.usable
    }

    /// Its architecture.
    pub fn capability(self) -> ComputeCapability {
        self.capability
    }
}

impl FromStr for GpuType {
    type Err = SizingError;

    fn from_str(name: &str) -> Result<Self, SizingError> {
        let known = Self::ALL.into_iter().find(|card| card.name.eq_ignore_ascii_case(name));
        known.ok_or_else(|| SizingError::UnknownGpu(name.into()))
    }
}

impl TryFrom<String> for GpuType {
    type Error = SizingError;

    fn try_from(name: String) -> Result<Self, SizingError> {
        name.parse()
    }
}

impl From<GpuType> for &str {
    fn from(card: GpuType) -> Self {
        card.name
    }
}

impl fmt::Display for GpuType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
