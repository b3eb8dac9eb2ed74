//! The forms that a matrix can have in memory.

use std::fmt;

use crate::{Vector, float, int8};

/// How a matrix is kept. All but the first are in panels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WeightFormat {
    /// In 16 bits.
    Dense,
    /// As the [crate] describes.
    Int4 {
        /// The inputs that share a scale and a zero point.
        group: usize,
    },
    /// As [`int8`] describes.
    Int8,
    /// As [`float`] describes.
    Float(float::Float),
}

impl WeightFormat {
    /// Whether it is in panels.
    pub fn is_quantized(self) -> bool {
        self != Self::Dense
    }

    /// Of a weight, without its scale.
    pub fn bits(self) -> usize {
        match self {
            Self::Dense => 16,
            Self::Int4 { .. } => 4,
            Self::Int8 => 8,
            Self::Float(float) => float.bits(),
        }
    }

    /// The words that `inputs` of one output take with their scales, which are also the vectors of a panel.
    pub fn words(self, inputs: usize) -> usize {
        match self {
            Self::Dense => inputs.div_ceil(2),
            Self::Int4 { group } => crate::vectors(inputs, group),
            Self::Int8 => int8::vectors(inputs),
            Self::Float(float) => float.vectors(inputs),
        }
    }

    /// A matrix that is stored so has a multiple of this many inputs.
    pub fn input_unit(self) -> usize {
        match self {
            Self::Dense | Self::Int8 => 1,
            Self::Int4 { group } => group,
            Self::Float(_) => float::INPUT_UNIT,
        }
    }

    /// It can be cut at any multiple of this many inputs.
    pub fn cut_unit(self) -> usize {
        if self == Self::Float(float::Float::Fp8Block) { float::BLOCK } else { self.input_unit() }
    }

    /// One weight of a panel that has `inputs`, the slow way.
    pub fn weight(self, panel: &[Vector], inputs: usize, output: usize, input: usize) -> f32 {
        match self {
            Self::Dense => unreachable!("it has no panels"),
            Self::Int4 { group } => crate::weight(panel, group, output, input),
            Self::Int8 => int8::weight(panel, output, input),
            Self::Float(float) => float.weight(panel, inputs, output, input),
        }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Dense => "dense",
            Self::Int4 { .. } => "int4",
            Self::Int8 => "int8",
            Self::Float(float::Float::Fp8) => "fp8",
            Self::Float(float::Float::Fp8Block) => "fp8_block",
            Self::Float(float::Float::Mxfp4) => "mxfp4",
            Self::Float(float::Float::Nvfp4) => "nvfp4",
        })
    }
}
