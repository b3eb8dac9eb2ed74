//! A tensor that a program reads, and the pieces to read it in.

use std::ops::Range;

use plimsoll_model::{Bytes, Dtype, ParamSpec, Place, Program, TensorSpec, WeightFormat};
use plimsoll_packed::{PANEL, Scheme, Tile};

use crate::floats::Floats;
use crate::shards::Extent;

/// The weights in a tile. With their scales and zeros they fit the staging buffer, whether as stored or as packed.
const TILE_WEIGHTS: usize = 4 << 20;
/// A tile is about square in bytes, so that neither its reads nor its copies are short.
const TILE_SIDE: usize = 4096;

/// A tensor that was found in the checkpoint, with the shape that the config implies, or a part of one.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name in the checkpoint.
    pub name: String,
    /// Where it goes.
    pub place: Place,
    /// Its rows: one for each output, or 1 for a norm.
    pub rows: usize,
    /// Values in one row.
    pub width: usize,
    /// What its rows are read in. If it is in 4-bit integers, this is the format of its scales.
    pub dtype: Dtype,
    /// Its form in memory. If that is quantised, it is read by its [`Self::tiles`].
    pub format: WeightFormat,
    /// The inputs of its place, which may be more than its own.
    pub pitch: usize,
    /// If it is stored transposed, the sizes of each matrix of the stack that it is. Long reads are then much faster.
    pub transposed: Option<[usize; 2]>,
    pub(crate) step: usize,
    /// Where it starts in the whole tensor.
    pub(crate) origin: (usize, usize),
    pub(crate) source: Source,
    pub(crate) affine: [f32; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Noise,
    Plain(Extent),
    Packed { scheme: Scheme, stored_group: usize, quants: Extent, scales: Extent, zeros: Option<Extent> },
    Floats(Floats),
}

impl Tensor {
    /// All of the tensor that `spec` takes a part of, in `dtype` and with no file yet.
    pub(crate) fn whole(spec: &TensorSpec, program: &Program, dtype: Dtype) -> Self {
        let TensorSpec { whole: [rows, width], place, affine, step, .. } = *spec;
        let &ParamSpec { format, width: pitch, .. } = program.spec(place.param.kind);
        Self {
            name: spec.name.clone(),
            place,
            rows,
            width,
            dtype,
            format,
            pitch,
            transposed: spec.transposed.filter(|_| !format.is_quantized()).map(|run| [run, width]),
            step,
            origin: (0, 0),
            source: Source::Noise,
            affine,
        }
    }

    /// Its size on disk.
    pub fn size(&self) -> Bytes {
        let whole = Tile { outputs: 0..self.rows, inputs: 0..self.width };
        match (self.source, self.format) {
            (Source::Packed { scheme, stored_group, quants, scales, zeros }, _) => {
                let parts = [Some(quants), Some(scales), zeros].into_iter().zip(scheme.windows(&whole, stored_group));
                parts.filter_map(|(extent, window)| Some(Bytes(extent?.size(&window) as u64))).sum()
            }
            (_, WeightFormat::Dense) => self.dtype.size() * self.rows * self.width,
            (_, format) => Bytes(size_of::<u32>() as u64) * self.rows * format.words(self.width),
        }
    }

    /// Some of its rows and columns, with the same place. If it is quantised, they must be whole panels and groups.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.width, "{} has no such part", self.name);
        let origin = (self.origin.0 + rows.start * self.step, self.origin.1 + columns.start);
        Self { rows: rows.len(), width: columns.len(), origin, ..self.clone() }
    }

    /// The index of the file that has most of it.
    pub(crate) fn shard(&self) -> usize {
        match self.source {
            Source::Noise => 0,
            Source::Plain(extent)
            | Source::Packed { quants: extent, .. }
            | Source::Floats(Floats { quants: extent, .. }) => extent.shard,
        }
    }

    /// The rows of the whole tensor from the first of its own `rows` to the last.
    pub(crate) fn span(&self, rows: &Range<usize>) -> Range<usize> {
        self.origin.0 + rows.start * self.step..self.origin.0 + (rows.end - 1) * self.step + 1
    }

    /// Which vectors of a panel some of its `inputs` take. Small floats have their scales at the end, so they take all.
    pub fn vectors(&self, inputs: &Range<usize>) -> Range<usize> {
        match self.format {
            WeightFormat::Float(float) => 0..float.vectors(self.pitch),
            format => format.words(inputs.start)..format.words(inputs.end),
        }
    }

    /// The pieces in which to read a tensor that is quantised.
    pub fn tiles(&self) -> impl Iterator<Item = Tile> + use<> {
        let (outputs, inputs) = match (self.source, self.format) {
            // Its rows on disk are inputs.
            (Source::Packed { scheme: Scheme::Awq | Scheme::Gptq { .. }, .. }, _) => {
                (TILE_SIDE, TILE_WEIGHTS / TILE_SIDE)
            }
            (_, WeightFormat::Float(_)) => (TILE_WEIGHTS / 2 / self.pitch / PANEL * PANEL, self.width),
            _ => {
                let inputs = self.width.clamp(1, TILE_WEIGHTS / PANEL);
                (TILE_WEIGHTS / inputs / PANEL * PANEL, inputs)
            }
        };
        self.tiles_of(outputs, inputs)
    }

    /// All of it, in pieces of at most so many `outputs` and `inputs`.
    pub fn tiles_of(&self, outputs: usize, inputs: usize) -> impl Iterator<Item = Tile> + use<> {
        let (rows, width) = (self.rows, self.width);
        let cut = |all: usize, size: usize| (0..all).step_by(size).map(move |first| first..all.min(first + size));
        cut(width, inputs)
            .flat_map(move |inputs| cut(rows, outputs).map(move |outputs| Tile { outputs, inputs: inputs.clone() }))
    }
}
