//! The model's weights, in whichever form they are kept, and the GEMMs with them.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use plimsoll_model::{Param, Program, Role};
use plimsoll_plan::{Dtype, Layout, Processor, padded};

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
    vectors: Vec<(Role, Region<f32>)>,
    matrices: Vec<(Role, Matrices)>,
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
    pub(crate) fn take<S: Simd>(arena: &mut Arena, layout: &Layout, program: &Program, format: Dtype) -> Self {
        // A router stays in floats, since a small error there chooses another expert.
        let takes_quants = |role: Role| {
            let is_multiplied = role.is_quantizable() || role == program.output_layer.head.weights.role;
            S::PREFERS_INTEGERS && !layout.float_matmuls && is_multiplied && Int16::holds(layout.buffer(role).width)
        };
        let (vectors, matrices): (Vec<_>, Vec<_>) =
            program.params.iter().map(|it| it.role).partition(|it| it.is_vector());
        let mut take = |role: Role| match program.int4_group.filter(|_| role.is_quantizable()) {
            Some(group) => Matrices::Packed(arena.take(role), group),
            None if layout.quantize.is_some_and(|it| it.applies_to(role, Processor::Cpu)) => {
                Matrices::Int8(arena.take(role))
            }
            None if takes_quants(role) => Matrices::Int16(arena.take(role)),
            None if format == Dtype::Bf16 => Matrices::Bf16(arena.take(role)),
            None => Matrices::F16(arena.take(role)),
        };
        let matrices = matrices.into_iter().map(|role| (role, take(role))).collect();
        Self { matrices, vectors: vectors.into_iter().map(|role| (role, arena.take(role))).collect() }
    }

    pub(crate) fn vector(&self, Param { role, copy }: Param) -> &[f32] {
        &self.vectors[index(&self.vectors, role)].1[copy]
    }

    pub(crate) fn vectors_mut(&mut self, role: Role) -> &mut Region<f32> {
        let index = index(&self.vectors, role);
        &mut self.vectors[index].1
    }

    pub(crate) fn matrices_mut(&mut self, role: Role) -> &mut Matrices {
        let index = index(&self.matrices, role);
        &mut self.matrices[index].1
    }

    /// Fills a row of `residual` with the embedding of each of `tokens`, times `scale`.
    pub(crate) fn embed(&self, pool: &mut Pool, tokens: &[u32], scale: f32, residual: &mut Region<f32>) {
        let (mut rows, all) = (Embedded { pool, tokens, scale, residual }, (0, None));
        match &self.matrices[index(&self.matrices, Role::Embedding)].1 {
            Matrices::Bf16(table) => rows.plain(panels(table, all)),
            Matrices::F16(table) => rows.plain(panels(table, all)),
            Matrices::Int16(table) => rows.integers(integers::<Int16, _>(table, all)),
            Matrices::Int8(table) => rows.integers(integers::<Int8, _>(table, all)),
            Matrices::Packed(..) => unreachable!("only the layers' matrices are in 4 bits"),
        }
    }

    /// Multiplies `input` by a matrix, or by one expert's part of it. That may leave the input spoilt.
    pub(crate) fn multiply(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        input: Input,
        (Param { role, copy }, expert): (Param, Expert),
        output: &mut [f32],
        mode: Output,
    ) {
        let (matrices, which) = (&self.matrices[index(&self.matrices, role)].1, (copy, expert));
        let input = match matrices {
            Matrices::Int16(_) => input.rounded::<Int16>(simd, pool),
            Matrices::Int8(_) => input.rounded::<Int8>(simd, pool),
            Matrices::Bf16(_) | Matrices::F16(_) | Matrices::Packed(..) => input.plain(pool),
        };
        match matrices {
            Matrices::Bf16(all) => matmul(simd, pool, input, panels(all, which), output, mode),
            Matrices::F16(all) => matmul(simd, pool, input, panels(all, which), output, mode),
            Matrices::Int16(all) => matmul(simd, pool, input, integers::<Int16, _>(all, which), output, mode),
            Matrices::Int8(all) => matmul(simd, pool, input, integers::<Int8, _>(all, which), output, mode),
            Matrices::Packed(all, group) => {
                matmul(simd, pool, input, Packed::new(part(all, which), all.width(), *group), output, mode);
            }
        }
    }
}

fn index<T>(held: &[(Role, T)], role: Role) -> usize {
    held.iter().position(|(own, _)| *own == role).expect("an operation names only its program's weights")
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

/// Which expert, and of how many, if the matrix has experts.
type Expert = Option<(usize, usize)>;

/// Each expert has whole panels, and those lie end to end.
fn part<T: Pod>(all: &Region<T>, (copy, expert): (usize, Expert)) -> &[T] {
    let (expert, count) = expert.unwrap_or((0, 1));
    let size = all[copy].len() / count;
    &all[copy][expert * size..][..size]
}

fn integers<F: Form, T: Pod>(all: &Region<T>, which: (usize, Expert)) -> Integers<'_, F> {
    Integers::new(cast_slice(part(all, which)), all.width() * size_of::<T>() / size_of::<u32>())
}

fn panels<E: Element>(all: &Region<E>, which: (usize, Expert)) -> Panels<'_, E> {
    Panels::new(part(all, which), all.width())
}

/// The rows that take embeddings.
struct Embedded<'a> {
    pool: &'a mut Pool,
    tokens: &'a [u32],
    scale: f32,
    residual: &'a mut Region<f32>,
}

impl Embedded<'_> {
    fn integers(&mut self, table: Integers<impl Form>) {
        self.fill(|token| table.output(token));
    }

    fn plain<E: Element>(&mut self, table: Panels<E>) {
        self.fill(|token| table.output(token).map(E::to_f32));
    }

    /// The padding is cleared too, or a NaN from one step would stay in it.
    fn fill<I: Iterator<Item = f32>>(&mut self, embedding: impl Fn(usize) -> I + Sync) {
        let &mut Self { tokens, scale, .. } = self;
        self.residual.for_rows(self.pool, tokens.len(), |row, values| {
            values.fill(0.0);
            values.iter_mut().zip(embedding(tokens[row] as usize)).for_each(|(value, stored)| *value = stored * scale);
        });
    }
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use std::path::Path;

    use plimsoll_model::Projection;
    use plimsoll_plan::{HostLimit, Sizing};

    use super::*;
    use crate::simd::{Avx2, Portable};

    fn in_quants<S: Simd>(model: &str, kv_dtype: Dtype) -> Vec<Role> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny").join(model);
        let (model, sizing) = (
            plimsoll_checkpoint::read_model(&folder).unwrap(),
            Sizing { kv_dtype: Some(kv_dtype), ..Sizing::default() },
        );
        let layout = plimsoll_plan::plan(&model, &sizing, HostLimit::Unknown).unwrap().layout;
        let arena = &mut Arena::new(&layout, &mut Pool::new(1).unwrap()).unwrap();
        let all = Parameters::take::<S>(arena, &layout, &model.program(), Dtype::Bf16).matrices;
        all.iter().filter(|(_, matrices)| matches!(matrices, Matrices::Int16(_))).map(|(kind, _)| *kind).collect()
    }

    #[test]
    fn only_matrices_that_gain_by_it_become_quants() {
        use Projection::*;
        let model = "mistral-window";
        assert_eq!(in_quants::<Avx2>(model, Dtype::F16), [Qkv, Out, GateUp, Down, Head].map(Role::Matrix));
        assert_eq!(
            in_quants::<Avx2>("ragged-f32-sharded", Dtype::F16),
            [Role::Matrix(Out)],
            "only its width is whole quads"
        );
        assert_eq!(in_quants::<Avx2>(model, Dtype::F32), []);
        assert_eq!(in_quants::<Portable>(model, Dtype::F16), []);
    }
}
