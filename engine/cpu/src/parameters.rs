//! The model's weights, in whichever form they are kept, and the products with them.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use plimsoll_plan::{BufferKind, Dtype, Layout, ModelShape, padded};

use crate::arena::{Arena, Prepare, Region};
use crate::element::Element;
use crate::kernels::Output;
use crate::kernels::int8::Int8;
use crate::kernels::int16::Int16;
use crate::kernels::integers::{Form, Integers};
use crate::kernels::matmul::matmul;
use crate::kernels::packed::Packed;
use crate::kernels::rounding::round_inputs;
use crate::matrix::{Panels, Rows};
use crate::pool::Pool;
use crate::simd::Simd;

pub(crate) struct Parameters {
    pub norms: Region<f32>,
    pub head_norms: Region<f32>,
    pub biases: Region<f32>,
    matrices: [(BufferKind, Matrices); 6],
    /// The table that serves as the output head.
    pub head: BufferKind,
}

/// A matrix of each layer, or one table, in panels.
pub(crate) enum Matrices {
    Bf16(Region<bf16>),
    F16(Region<f16>),
    Int16(Region<i16>),
    Int8(Region<u32>),
    /// In 4 bits, with the inputs of a group.
    Packed(Region<u32>, usize),
}

/// The first `width` values of the first `rows` rows of some activations.
pub(crate) struct Input<'a> {
    pub region: &'a mut Region<f32>,
    pub rows: usize,
    pub width: usize,
    /// Works each row out first, so that the same thread can round it.
    pub prepare: Option<Prepare<'a>>,
}

impl Parameters {
    /// Takes their buffers from `arena`, still empty. Matrices that stay floats are kept in `format`.
    pub(crate) fn take<S: Simd>(arena: &mut Arena, layout: &Layout, shape: &ModelShape, format: Dtype) -> Self {
        use BufferKind::*;
        let head = if shape.tied_embeddings { Embedding } else { Head };
        // Levels lose about as much as a cache of 16 bits does, so one of 32 turns them off.
        let takes_levels = |kind: BufferKind| {
            let is_multiplied = kind.is_projection() || kind == head;
            S::PREFERS_INTEGERS
                && layout.kv_dtype != Dtype::F32
                && is_multiplied
                && Int16::holds(layout.buffer(kind).width)
        };
        let matrices = [Embedding, Head, QkvWeights, OutWeights, GateUpWeights, DownWeights].map(|kind| {
            let matrices = match shape.quantization_group.filter(|_| kind.is_projection()) {
                Some(group) => Matrices::Packed(arena.take(kind), group),
                None if layout.quantize.is_some() => Matrices::Int8(arena.take(kind)),
                None if takes_levels(kind) => Matrices::Int16(arena.take(kind)),
                None if format == Dtype::Bf16 => Matrices::Bf16(arena.take(kind)),
                None => Matrices::F16(arena.take(kind)),
            };
            (kind, matrices)
        });
        let [norms, head_norms, biases] = [Norm, HeadNorm, QkvBias].map(|kind| arena.take(kind));
        Self { norms, head_norms, biases, matrices, head }
    }

    pub(crate) fn matrices_mut(&mut self, kind: BufferKind) -> &mut Matrices {
        &mut self.matrices[self.index(kind)].1
    }

    fn index(&self, kind: BufferKind) -> usize {
        self.matrices.iter().position(|(held, _)| *held == kind).expect("only matrices of weights are asked for")
    }

    /// Fills a row of `residual` with the embedding of each of `tokens`.
    pub(crate) fn embed(&self, pool: &mut Pool, tokens: &[u32], residual: &mut Region<f32>) {
        match &self.matrices[self.index(BufferKind::Embedding)].1 {
            Matrices::Bf16(table) => embed_plain(pool, tokens, residual, panels(table, 0)),
            Matrices::F16(table) => embed_plain(pool, tokens, residual, panels(table, 0)),
            Matrices::Int16(table) => embed_integers(pool, tokens, residual, integers::<Int16, _>(table, 0)),
            Matrices::Int8(table) => embed_integers(pool, tokens, residual, integers::<Int8, _>(table, 0)),
            Matrices::Packed(..) => unreachable!("only projections are in 4 bits"),
        }
    }

    /// Multiplies `input` by one layer's matrix of `kind`, which may leave the input spoilt.
    pub(crate) fn multiply(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        input: Input,
        (kind, layer): (BufferKind, usize),
        output: &mut [f32],
        mode: Output,
    ) {
        let matrices = &self.matrices[self.index(kind)].1;
        let input = match matrices {
            Matrices::Int16(_) => input.rounded::<Int16>(simd, pool),
            Matrices::Int8(_) => input.rounded::<Int8>(simd, pool),
            Matrices::Bf16(_) | Matrices::F16(_) | Matrices::Packed(..) => input.plain(pool),
        };
        match matrices {
            Matrices::Bf16(all) => matmul(simd, pool, input, panels(all, layer), output, mode),
            Matrices::F16(all) => matmul(simd, pool, input, panels(all, layer), output, mode),
            Matrices::Int16(all) => matmul(simd, pool, input, integers::<Int16, _>(all, layer), output, mode),
            Matrices::Int8(all) => matmul(simd, pool, input, integers::<Int8, _>(all, layer), output, mode),
            Matrices::Packed(all, group) => {
                matmul(simd, pool, input, Packed::new(&all[layer], all.width(), *group), output, mode);
            }
        }
    }
}

impl<'a> Input<'a> {
    fn plain(self, pool: &mut Pool) -> Rows<'a> {
        if let Some(prepare) = self.prepare {
            self.region.for_rows(pool, self.rows, prepare);
        }
        self.region.input(self.rows, self.width)
    }

    fn rounded<F: Form>(self, simd: impl Simd, pool: &mut Pool) -> Rows<'a> {
        let Self { region, rows, width, prepare } = self;
        region.for_rows(pool, rows, |index, row| {
            if let Some(prepare) = prepare {
                prepare(index, row);
            }
            round_inputs::<F>(simd, row, width);
        });
        region.input(rows, padded(width))
    }
}

fn integers<F: Form, T: Pod>(all: &Region<T>, copy: usize) -> Integers<'_, F> {
    Integers::new(cast_slice(&all[copy]), all.width() * size_of::<T>() / size_of::<u32>())
}

fn embed_integers(pool: &mut Pool, tokens: &[u32], residual: &mut Region<f32>, table: Integers<impl Form>) {
    residual.for_rows(pool, tokens.len(), |row, values| fill(values, table.output(tokens[row] as usize)));
}

fn panels<E: Element>(all: &Region<E>, copy: usize) -> Panels<'_, E> {
    Panels::new(&all[copy], all.width())
}

fn embed_plain<E: Element>(pool: &mut Pool, tokens: &[u32], residual: &mut Region<f32>, table: Panels<E>) {
    residual
        .for_rows(pool, tokens.len(), |row, values| fill(values, table.output(tokens[row] as usize).map(E::to_f32)));
}

/// The padding is cleared too, or a NaN from one step would stay in it.
fn fill(row: &mut [f32], embedding: impl Iterator<Item = f32>) {
    row.fill(0.0);
    row.iter_mut().zip(embedding).for_each(|(value, stored)| *value = stored);
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use std::path::Path;

    use plimsoll_checkpoint::ModelConfig;
    use plimsoll_plan::{HostLimit, Sizing};

    use super::*;
    use crate::simd::{Avx2, Portable};

    fn in_levels<S: Simd>(model: &str, kv_dtype: Dtype) -> Vec<BufferKind> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny").join(model);
        let (shape, sizing) =
            (ModelConfig::read(&folder).unwrap().shape, Sizing { kv_dtype: Some(kv_dtype), ..Sizing::default() });
        let layout = plimsoll_plan::plan(&shape, &sizing, HostLimit::Unknown).unwrap().layout;
        let arena = &mut Arena::new(&layout, &mut Pool::new(1).unwrap()).unwrap();
        let all = Parameters::take::<S>(arena, &layout, &shape, Dtype::Bf16).matrices;
        all.iter().filter(|(_, matrices)| matches!(matrices, Matrices::Int16(_))).map(|(kind, _)| *kind).collect()
    }

    #[test]
    fn only_matrices_that_gain_by_it_become_levels() {
        use BufferKind::*;
        let model = "mistral-window";
        assert_eq!(in_levels::<Avx2>(model, Dtype::F16), [Head, QkvWeights, OutWeights, GateUpWeights, DownWeights]);
        assert_eq!(in_levels::<Avx2>("ragged-f32-sharded", Dtype::F16), [OutWeights], "only its width is whole quads");
        assert_eq!(in_levels::<Avx2>(model, Dtype::F32), []);
        assert_eq!(in_levels::<Portable>(model, Dtype::F16), []);
    }
}
