//! A tensor that a program reads, and the pieces to read it in.

use std::ops::Range;

use plimsoll_model::{Bytes, Dtype, Place, Program, TensorSpec};
use plimsoll_packed::{PANEL, QUANTS, Scheme, Tile};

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
    /// How it is stored. If it is in 4 bits, this is the format of its scales.
    pub dtype: Dtype,
    /// If it is in 4 bits, the inputs that share a header in memory. It is then read by its [`Self::tiles`].
    pub group: Option<usize>,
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
}

impl Tensor {
    /// All of the tensor that `spec` takes a part of, in `dtype` and with no file yet.
    pub(crate) fn whole(spec: &TensorSpec, program: &Program, dtype: Dtype) -> Self {
        let TensorSpec { whole: [rows, width], place, affine, .. } = *spec;
        let group = program.int4_group.filter(|_| place.param.role.is_quantizable());
        Self {
            name: spec.name.clone(),
            place,
            rows,
            width,
            dtype,
            group,
            origin: (0, 0),
            source: Source::Noise,
            affine,
        }
    }

    /// Its size on disk.
    pub fn size(&self) -> Bytes {
        let whole = Tile { outputs: 0..self.rows, inputs: 0..self.width };
        match (self.source, self.group) {
            (Source::Packed { scheme, stored_group, quants, scales, zeros }, _) => {
                let parts = [Some(quants), Some(scales), zeros].into_iter().zip(scheme.windows(&whole, stored_group));
                parts.filter_map(|(extent, window)| Some(Bytes(extent?.size(&window) as u64))).sum()
            }
            (_, Some(_)) => Bytes(size_of::<u32>() as u64) * (self.rows * self.width / QUANTS),
            (_, None) => self.dtype.size() * self.rows * self.width,
        }
    }

    /// Some of its rows and columns, with the same place. In 4 bits, they must be whole panels and whole groups.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let is_whole = |range: &Range<usize>, unit| range.start.is_multiple_of(unit) && range.end.is_multiple_of(unit);
        assert!(rows.end <= self.rows && columns.end <= self.width, "{} has no such part", self.name);
        assert!(self.group.is_none_or(|group| is_whole(&rows, PANEL) && is_whole(&columns, group)));
        let origin = (self.origin.0 + rows.start, self.origin.1 + columns.start);
        Self { rows: rows.len(), width: columns.len(), origin, ..self.clone() }
    }

    /// The pieces in which to read a tensor that is in 4 bits.
    pub fn tiles(&self) -> impl Iterator<Item = Tile> + use<> {
        let (outputs, inputs) = match self.source {
            // Its rows on disk are inputs.
            Source::Packed { scheme: Scheme::Awq | Scheme::Gptq { .. }, .. } => (TILE_SIDE, TILE_WEIGHTS / TILE_SIDE),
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
