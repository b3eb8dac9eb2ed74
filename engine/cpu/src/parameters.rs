//! The model's weights, in whichever form they are kept, and the products with them.

use half::{bf16, f16};
use plimsoll_plan::{BufferKind, Dtype, Layout, ModelShape, padded};

use crate::arena::{Arena, Region};
use crate::element::Element;
use crate::kernels::Output;
use crate::kernels::int8::{Int8, round_inputs};
use crate::kernels::matmul::matmul;
use crate::kernels::packed::Packed;
use crate::matrix::Panels;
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
    Int8(Region<u32>),
    /// In 4 bits, with the inputs of a group.
    Packed(Region<u32>, usize),
}

/// The first `width` values of the first `rows` rows of some activations.
pub(crate) struct Input<'a> {
    pub region: &'a mut Region<f32>,
    pub rows: usize,
    pub width: usize,
}

impl Parameters {
    /// Takes their buffers from `arena`, still empty. Matrices that are not quantised are kept in `format`.
    pub(crate) fn take(arena: &mut Arena, layout: &Layout, shape: &ModelShape, format: Dtype) -> Self {
        use BufferKind::*;
        let matrices = [Embedding, Head, QkvWeights, OutWeights, GateUpWeights, DownWeights].map(|kind| {
            let matrices = match shape.quantization_group.filter(|_| kind.is_projection()) {
                Some(group) => Matrices::Packed(arena.take(kind), group),
                None if layout.quantize.is_some() => Matrices::Int8(arena.take(kind)),
                None if format == Dtype::Bf16 => Matrices::Bf16(arena.take(kind)),
                None => Matrices::F16(arena.take(kind)),
            };
            (kind, matrices)
        });
        let [norms, head_norms, biases] = [Norm, HeadNorm, QkvBias].map(|kind| arena.take(kind));
        Self { norms, head_norms, biases, matrices, head: if shape.tied_embeddings { Embedding } else { Head } }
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
            Matrices::Int8(table) => {
                let table = Int8::new(&table[0], table.width());
                residual.for_rows(pool, tokens.len(), |row, values| fill(values, table.output(tokens[row] as usize)));
            }
            Matrices::Packed(..) => unreachable!("only projections are in 4 bits"),
        }
    }

    /// Multiplies `input` by one layer's matrix of `kind`, which may leave the input spoilt.
    pub(crate) fn multiply(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        Input { region, rows, width }: Input,
        (kind, layer): (BufferKind, usize),
        output: &mut [f32],
        mode: Output,
    ) {
        let input = region.input(rows, width);
        match &self.matrices[self.index(kind)].1 {
            Matrices::Bf16(all) => matmul(simd, pool, input, panels(all, layer), output, mode),
            Matrices::F16(all) => matmul(simd, pool, input, panels(all, layer), output, mode),
            Matrices::Packed(all, group) => {
                matmul(simd, pool, input, Packed::new(&all[layer], all.width(), *group), output, mode);
            }
            Matrices::Int8(all) => {
                region.for_rows(pool, rows, |_, row| round_inputs(simd, row, width));
                matmul(
                    simd,
                    pool,
                    region.input(rows, padded(width)),
                    Int8::new(&all[layer], all.width()),
                    output,
                    mode,
                );
            }
        }
    }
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
