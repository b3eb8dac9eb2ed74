//! Weights that are rounded as they load.

use std::fmt;

use plimsoll_model::{ParamSpec, Projection, Role, WeightFormat};
use serde::{Deserialize, Serialize};

use crate::Processor;

/// A format that a checkpoint's matrices are rounded to as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// 8 bits a weight and a scale for each 64 of them, as [`plimsoll_packed::int8`] describes.
    Int8,
}

/// The form that some weights have in memory, where `quantize` may round them.
/// The head is much of what a small model reads in a step, and small models are what a CPU serves.
pub fn format_of(spec: &ParamSpec, quantize: Option<Quantization>, processor: Processor) -> WeightFormat {
    let is_table = matches!(spec.kind.role, Role::Embedding | Role::LayerEmbedding | Role::Matrix(Projection::Head));
    match quantize.filter(|_| spec.kind.role.is_quantizable() || (is_table && processor == Processor::Cpu)) {
        Some(Quantization::Int8) => WeightFormat::Int8,
        None => spec.format,
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
        })
    }
}
