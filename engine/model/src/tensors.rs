//! Which part of which tensor of a checkpoint goes where.

use std::ops::Range;

use plimsoll_packed::float::{BLOCK, Float};
use plimsoll_packed::{PANEL, WeightFormat};

use crate::{Bytes, Experts, Param, Program, Role};

/// A panel of small floats is read at once, so it must fit the staging buffer.
const MOST_FLOAT_INPUTS: usize = 1 << 17;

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
    /// The first row that is read, and as many more.
    pub rows: Range<usize>,
    /// From one row that is read to the next.
    pub step: usize,
    /// If it is not quantised or its place is not, each run of this many rows is stored transposed.
    pub transposed: Option<usize>,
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
    pub stack: &'static str,
    pub layer: Option<usize>,
    pub whole: [usize; 2],
    pub rows: Range<usize>,
    pub step: usize,
    pub transposed: Option<usize>,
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

    /// That of the module, or of the tensor if it has none.
    pub(crate) fn module_name(&self, expert: usize) -> String {
        let layer = self.layer.map(|layer| format!("{}.{layer}.", self.stack)).unwrap_or_default();
        layer + &self.module.trim_end_matches('$').replace("{}", &expert.to_string())
    }

    fn tensor(&self, expert: usize) -> TensorSpec {
        let Self { module, whole: [rows, width], place, affine, step, transposed, .. } = *self;
        let (role, (count, pitch)) = (place.param.kind.role, self.experts.unwrap_or((1, 0)));
        let ending = match role {
            _ if module.ends_with('$') => "",
            Role::Bias => ".bias",
            _ => ".weight",
        };
        let one = match (role, transposed) {
            (Role::Convolution, _) => vec![rows, 1, width],
            (Role::Table, _) => vec![rows, width],
            _ if role.is_vector() => vec![rows * width],
            (_, Some(run)) => vec![rows / run * width, run],
            _ => vec![rows, width],
        };
        let stacked = (self.experts.is_some() && !module.contains("{}")).then_some(count);
        let skipped = stacked.map_or(0, |_| expert * rows);
        TensorSpec {
            name: self.module_name(expert) + ending,
            dimensions: stacked.into_iter().chain(one).collect(),
            whole: [stacked.unwrap_or(1) * rows, width],
            rows: skipped + self.rows.start..skipped + self.rows.end,
            step,
            transposed,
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

    /// How many of those are its experts'.
    pub fn expert_tensors(&self) -> usize {
        self.parts.iter().filter_map(|part| part.experts).map(|(count, _)| count).sum()
    }

    /// How many weights it has.
    pub fn weight_counts(&self) -> WeightCounts {
        let experts: usize = self.parts.iter().filter(|part| part.experts.is_some()).map(Part::weights).sum();
        let routed = self.experts().next().map(Experts::routed).map_or(0, |(count, top_k)| experts / count * top_k);
        WeightCounts { all: self.parts.iter().map(Part::weights).sum(), experts, routed }
    }

    /// Their size on disk.
    pub fn stored_size(&self) -> Bytes {
        let size = |part: &Part| {
            let (weights, format) = (part.weights(), self.spec(part.place.param.kind).format);
            let scales = match format {
                WeightFormat::Dense | WeightFormat::Int8 => return self.dtype.size() * weights,
                // Each group has a scale, and a zero point of 4 bits.
                WeightFormat::Int4 { group } => {
                    self.dtype.size() * (weights / group) + Bytes((weights / group / 2) as u64)
                }
                WeightFormat::Float(Float::Fp8) => Bytes(4) * (weights / part.whole[1]),
                WeightFormat::Float(Float::Fp8Block) => Bytes(4) * weights.div_ceil(BLOCK * BLOCK),
                WeightFormat::Float(Float::Mxfp4) => Bytes(weights as u64 / 32),
                WeightFormat::Float(Float::Nvfp4) => Bytes(weights as u64 / 16),
            };
            Bytes((weights * format.bits() / 8) as u64) + scales
        };
        self.parts.iter().map(size).sum()
    }

    /// Whether each part of a quantisable matrix begins at a multiple of `rows` in its place.
    pub fn is_aligned_to(&self, rows: usize) -> bool {
        let mut quantizable = self.parts.iter().filter(|part| part.place.param.kind.role.is_quantizable());
        quantizable.all(|part| part.place.first_row.is_multiple_of(rows))
    }

    /// Whether each part of a quantised matrix is whole panels of outputs, and whole groups of inputs.
    pub(crate) fn packs(&self) -> bool {
        self.parts.iter().filter(|part| part.weights() > 0).all(|part @ Part { rows, columns, step, place, .. }| {
            let format = self.spec(place.param.kind).format;
            let outputs = [place.first_row, rows.start / step, rows.len()];
            !format.is_quantized()
                || outputs.iter().all(|it| it.is_multiple_of(PANEL))
                    && columns.start.is_multiple_of(format.cut_unit())
                    && columns.len().is_multiple_of(format.input_unit())
                    && (matches!(format, WeightFormat::Int4 { .. }) || part.whole[1] <= MOST_FLOAT_INPUTS)
        })
    }
}

/// What a checkpoint may call the tensor `name`: with no head, with one, or as the decoder of a multimodal model.
pub fn spellings(name: &str) -> Vec<String> {
    let prefixes: &[&str] = match name.starts_with("model.") {
        true => &["model.", "", "model.language_model.", "language_model.model.", "backbone."],
        false => &["", "language_model.", "bert.", "roberta."],
    };
    let name = name.strip_prefix("model.").unwrap_or(name);
    // BERT's first checkpoints have TensorFlow's names.
    let older = [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")];
    let older = older.iter().find_map(|(now, then)| Some(format!("{}{then}", name.strip_suffix(now)?)));
    let names = [name].into_iter().chain(older.as_deref());
    names.flat_map(|name| prefixes.iter().map(move |prefix| format!("{prefix}{name}"))).collect()
}
