//! The floating-point formats of weights and caches.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE single precision.
    F32,
    /// E4M3: 4 bits of exponent and 3 of fraction, up to 448. Only a KV cache is kept in it.
    Fp8,
}

impl Dtype {
    /// The size of one value.
    pub const fn size(self) -> Bytes {
        match self {
            Self::Fp8 => Bytes(1),
            Self::F16 | Self::Bf16 => Bytes(2),
            Self::F32 => Bytes(4),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::Fp8 => "fp8",
        })
    }
}
