//! Weights that are rounded as they load.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A format that a checkpoint's matrices are rounded to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// 8 bits a weight and a scale for each 64 of them, as [`plimsoll_packed::int8`] describes.
    Int8,
}

impl Quantization {
    /// The words that one output of a matrix with `inputs` takes.
    pub(crate) fn words(self, inputs: usize) -> usize {
        match self {
            Self::Int8 => plimsoll_packed::int8::vectors(inputs),
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
        })
    }
}
