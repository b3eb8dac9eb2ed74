//! Which part of which tensor of a checkpoint goes where.

use std::ops::Range;

use crate::model::STACKED_EXPERTS;
use crate::{Bytes, Experts, Param, Program, Role};

/// Where some rows of a tensor go: several tensors share one matrix where projections are merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The matrix.
    pub param: Param,
    /// Its row that takes the first of them.
    pub first_row: usize,
}

/// A rectangle of one tensor, which is seen as a matrix: a norm or a bias is one row or column, and stacked experts
/// are a matrix after a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    /// Its name in the checkpoint.
    pub name: String,
    /// The dimensions that it must have there.
    pub dimensions: Vec<usize>,
    /// The rows and the width of all of it.
    pub whole: [usize; 2],
    /// The rows that are read.
    pub rows: Range<usize>,
    /// The columns that are read.
    pub columns: Range<usize>,
    /// Where they go.
    pub place: Place,
    /// What is added to each value of a norm, and what the sum is then multiplied by.
    pub affine: [f32; 2],
}

/// The same, for all of a layer's experts at once and with no name spelt out, so that planning stays quick.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Part {
    pub module: &'static str,
    pub layer: Option<usize>,
    pub whole: [usize; 2],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub place: Place,
    pub affine: [f32; 2],
    /// How many experts there are, and the rows from one to the next in their place.
    pub experts: Option<(usize, usize)>,
}

/// How many weights a shard has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WeightCounts {
    /// All of them.
    pub all: usize,
    /// Those of all the experts that are chosen among.
    pub experts: usize,
    /// Those of the experts that one token goes to.
    pub routed: usize,
}

impl WeightCounts {
    /// Those that one token meets.
    pub fn active(self) -> usize {
        self.all - self.experts + self.routed
    }
}

impl Part {
    fn weights(&self) -> usize {
        self.rows.len() * self.columns.len() * self.experts.map_or(1, |(count, _)| count)
    }

    fn tensor(&self, expert: usize) -> TensorSpec {
        let Self { module, layer, whole: [rows, width], place, affine, .. } = *self;
        let layer = layer.map(|layer| format!("model.layers.{layer}.")).unwrap_or_default();
        let ending = match place.param.role {
            Role::QkvBias => ".bias",
            role if role == Role::Decay || STACKED_EXPERTS.contains(&module) => "",
            _ => ".weight",
        };
        let (count, pitch) = self.experts.unwrap_or((1, 0));
        let (dimensions, stacked, skipped) = match self.experts {
            Some(_) if !module.contains("{}") => (vec![count, rows, width], count, expert * rows),
            _ if place.param.role == Role::Convolution => (vec![rows, 1, width], 1, 0),
            _ if place.param.role.is_vector() => (vec![rows * width], 1, 0),
            _ => (vec![rows, width], 1, 0),
        };
        TensorSpec {
            name: format!("{layer}{}{ending}", module.replace("{}", &expert.to_string())),
            dimensions,
            whole: [stacked * rows, width],
            rows: skipped + self.rows.start..skipped + self.rows.end,
            columns: self.columns.clone(),
            place: Place { first_row: place.first_row + expert * pitch, ..place },
            affine,
        }
    }
}

impl Program {
    /// All that it reads of a checkpoint. The embedding table comes first.
    pub fn tensors(&self) -> impl Iterator<Item = TensorSpec> {
        let parts = self.parts.iter().filter(|part| part.weights() > 0);
        parts.flat_map(|part| (0..part.experts.map_or(1, |(count, _)| count)).map(|expert| part.tensor(expert)))
    }

    /// How many weights that is.
    pub fn weight_counts(&self) -> WeightCounts {
        let experts: usize = self.parts.iter().filter(|part| part.experts.is_some()).map(Part::weights).sum();
        let routed = self.experts().next().map(Experts::routed).map_or(0, |(count, top_k)| experts / count * top_k);
        WeightCounts { all: self.parts.iter().map(Part::weights).sum(), experts, routed }
    }

    /// Their size on disk.
    pub fn stored_size(&self) -> Bytes {
        let size = |part: &Part| match self.int4_group.filter(|_| part.place.param.role.is_quantizable()) {
            // Each group has a scale, and a zero point of 4 bits.
            Some(group) => {
                let groups = part.weights() / group;
                Bytes((part.weights() + groups) as u64 / 2) + self.dtype.size() * groups
            }
            None => self.dtype.size() * part.weights(),
        };
        self.parts.iter().map(size).sum()
    }

    /// Whether each part of a quantisable matrix begins at a multiple of `rows` in its place.
    pub fn is_aligned_to(&self, rows: usize) -> bool {
        let mut quantizable = self.parts.iter().filter(|part| part.place.param.role.is_quantizable());
        quantizable.all(|part| part.place.first_row.is_multiple_of(rows))
    }
}

/// What a checkpoint may call the tensor `name`: with no head, or as the decoder of a multimodal model.
pub fn spellings(name: &str) -> Vec<String> {
    let prefixes: &[&str] = match name.starts_with("model.") {
        true => &["model.", "", "model.language_model.", "language_model.model."],
        false => &["", "language_model."],
    };
    prefixes.iter().map(|prefix| format!("{prefix}{}", name.strip_prefix("model.").unwrap_or(name))).collect()
}
