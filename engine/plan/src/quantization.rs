//! Weights that are rounded as they load.

use std::fmt;

use plimsoll_model::{Projection, Role};
use serde::{Deserialize, Serialize};

use crate::Processor;

/// A format that a checkpoint's matrices are rounded to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// 8 bits a weight and a scale for each 64 of them, as [`plimsoll_packed::int8`] describes.
    Int8,
}

impl Quantization {
    /// The head is much of what a small model reads in a step, and small models are what a CPU serves.
    pub fn applies_to(self, role: Role, processor: Processor) -> bool {
        let is_table = matches!(role, Role::Embedding | Role::Matrix(Projection::Head));
        role.is_quantizable() || (is_table && processor == Processor::Cpu)
    }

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
