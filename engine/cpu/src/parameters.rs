//! The model's weights, in whichever form they are kept, and the GEMMs with them.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use plimsoll_model::{Param, ParamKind, ParamSpec, Program, ProjectHeads, Role, WeightFormat};
use plimsoll_packed::float::Float;
use plimsoll_plan::{Dtype, Layout, Processor, format_of, padded};

use crate::arena::{Arena, Prepare, Region};
use crate::element::Element;
use crate::kernels::Output;
use crate::kernels::int4::Nibbles;
use crate::kernels::int8::Int8;
use crate::kernels::int16::Int16;
use crate::kernels::integers::{Form, Integers};
use crate::kernels::matmul::{Multiplier, matmul};
use crate::kernels::packed::{Floats, Int4, Packed, Quants};
use crate::kernels::rounding::round_inputs;
use crate::matrix::{Panels, Rows, RowsMut};
use crate::pool::Pool;
use crate::simd::Simd;

pub(crate) struct Parameters {
    vectors: Vec<(ParamKind, Region<f32>)>,
    matrices: Vec<(ParamKind, Matrices)>,
    float_matmuls: bool,
}

/// A matrix of each layer, or one table, in panels.
pub(crate) enum Matrices {
    Bf16(Region<bf16>),
    F16(Region<f16>),
    Int16(Region<i16>),
    Int8(Region<u32>),
    /// In 4 bits, with the inputs of a group.
    Int4(Region<u32>, usize),
    /// With the inputs of the matrix.
    Float(Region<u32>, Float, usize),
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
        let takes_quants = |kind: ParamKind| {
            let is_multiplied =
                kind.role.is_quantizable() || program.linears().last().is_some_and(|it| it.weights.kind == kind);
            S::PREFERS_INTEGERS && !layout.float_matmuls && is_multiplied && Int16::holds(layout.buffer(kind).width)
        };
        let (vectors, matrices): (Vec<&ParamSpec>, Vec<_>) =
            program.params.iter().partition(|it| it.kind.role.is_vector());
        let mut take = |spec @ &ParamSpec { kind, width, .. }: &ParamSpec| match format_of(
            spec,
            layout.quantize,
            Processor::Cpu,
        ) {
            WeightFormat::Int4 { group } => Matrices::Int4(arena.take(kind), group),
            WeightFormat::Float(float) => Matrices::Float(arena.take(kind), float, width),
            WeightFormat::Int8 => Matrices::Int8(arena.take(kind)),
            WeightFormat::Dense if takes_quants(kind) => Matrices::Int16(arena.take(kind)),
            WeightFormat::Dense if format == Dtype::Bf16 => Matrices::Bf16(arena.take(kind)),
            WeightFormat::Dense => Matrices::F16(arena.take(kind)),
        };
        let matrices = matrices.into_iter().map(|spec| (spec.kind, take(spec))).collect();
        let vectors = vectors.into_iter().map(|spec| (spec.kind, arena.take(spec.kind))).collect();
        Self { matrices, vectors, float_matmuls: layout.float_matmuls }
    }

    /// Empty for none.
    pub(crate) fn optional(&self, param: Option<Param>) -> &[f32] {
        param.map_or(&[], |param| self.vector(param))
    }

    pub(crate) fn vector(&self, Param { kind, copy }: Param) -> &[f32] {
        &self.vectors[index(&self.vectors, kind)].1[copy]
    }

    pub(crate) fn vectors_mut(&mut self, kind: ParamKind) -> &mut Region<f32> {
        let index = index(&self.vectors, kind);
        &mut self.vectors[index].1
    }

    pub(crate) fn matrices_mut(&mut self, kind: ParamKind) -> &mut Matrices {
        let index = index(&self.matrices, kind);
        &mut self.matrices[index].1
    }

    /// Fills a row of `residual` with the embedding of each of `tokens`, times `scale`.
    pub(crate) fn embed(&self, pool: &mut Pool, table: Role, tokens: &[u32], scale: f32, residual: &mut Region<f32>) {
        let (mut rows, all) = (Embedded { pool, tokens, scale, residual }, (0, None));
        match &self.matrices[index(&self.matrices, table.into())].1 {
            Matrices::Bf16(table) => rows.plain(panels(table, all)),
            Matrices::F16(table) => rows.plain(panels(table, all)),
            Matrices::Int16(table) => rows.integers(integers::<Int16, _>(table, all)),
            Matrices::Int8(table) => rows.integers(integers::<Int8, _>(table, all)),
            Matrices::Int4(..) | Matrices::Float(..) => unreachable!("no checkpoint's tables are quantised"),
        }
    }

    /// Multiplies `input` by a matrix, or by one expert's part of it. That may leave the input spoilt.
    pub(crate) fn multiply<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        input: Input,
        (Param { kind, copy }, expert): (Param, Expert),
        output: &mut [f32],
        mode: Output,
    ) {
        let (matrices, which) = (&self.matrices[index(&self.matrices, kind)].1, (copy, expert));
        let gemm = Gemm { simd, pool, input, output, mode };
        match *matrices {
            Matrices::Bf16(ref all) => gemm.in_floats(panels(all, which)),
            Matrices::F16(ref all) => gemm.in_floats(panels(all, which)),
            Matrices::Int16(ref all) => gemm.in_integers(integers::<Int16, _>(all, which)),
            Matrices::Int8(ref all) => gemm.in_integers(integers::<Int8, _>(all, which)),
            Matrices::Int4(ref all, group) if S::PREFERS_INTEGERS && !self.float_matmuls => match group {
                32 => gemm.in_integers(integers::<Nibbles<32>, _>(all, which)),
                64 => gemm.in_integers(integers::<Nibbles<64>, _>(all, which)),
                128 => gemm.in_integers(integers::<Nibbles<128>, _>(all, which)),
                _ => unreachable!("a group of {group} is kept as smaller ones"),
            },
            Matrices::Int4(ref all, group) => gemm.in_floats(packed(all, which, Int4(group))),
            Matrices::Float(ref all, float, inputs) => match float.bits() {
                8 => gemm.in_floats(packed(all, which, Floats::<8>(float, inputs))),
                _ => gemm.in_floats(packed(all, which, Floats::<4>(float, inputs))),
            },
        }
    }

    /// A task for each head.
    pub(crate) fn multiply_heads(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        project: &ProjectHeads,
        input: Rows,
        output: &mut Region<f32>,
    ) {
        fn each_head<E: Element>(
            simd: impl Simd,
            pool: &mut Pool,
            project: &ProjectHeads,
            all: &[E],
            input: Rows,
            output: RowsMut,
        ) {
            let &ProjectHeads { heads, widths, pitches, .. } = project;
            pool.run(heads, &|head| {
                let [inputs, outputs] = [0, 1].map(|side| head * pitches[side]..head * pitches[side] + widths[side]);
                let weights = Panels::new(&all[head * all.len() / heads..][..all.len() / heads], widths[0]);
                // SAFETY: each head has columns of its own.
                let sums = unsafe { output.alias(0..input.count, outputs) };
                weights.multiply(
                    simd,
                    input.window(0..input.count, inputs),
                    0,
                    0..weights.panels(),
                    sums,
                    Output::Replace,
                );
            });
        }
        let (width, Param { kind, copy }) = (output.width(), project.weights);
        let output = RowsMut::new(&mut output[0], width);
        match &self.matrices[index(&self.matrices, kind)].1 {
            Matrices::Bf16(all) => each_head(simd, pool, project, &all[copy], input, output),
            Matrices::F16(all) => each_head(simd, pool, project, &all[copy], input, output),
            _ => unreachable!("they are never quantised"),
        }
    }
}

fn index<T>(held: &[(ParamKind, T)], kind: ParamKind) -> usize {
    held.iter().position(|(own, _)| *own == kind).expect("an operation names only its program's weights")
}

/// A GEMM that lacks only its weights.
struct Gemm<'a, 'b, S> {
    simd: S,
    pool: &'a mut Pool,
    input: Input<'b>,
    output: &'a mut [f32],
    mode: Output,
}

impl<S: Simd> Gemm<'_, '_, S> {
    fn in_floats(self, weights: impl Multiplier) {
        let Self { simd, pool, input: Input { region, rows, width, prepare }, output, mode } = self;
        if let Some(prepare) = prepare {
            region.for_rows(pool, rows, prepare);
        }
        matmul(simd, pool, region.input(rows, width), weights, output, mode);
    }

    fn in_integers<F: Form>(self, weights: Integers<F>) {
        let Self { simd, pool, input: Input { region, rows, width, prepare }, output, mode } = self;
        region.for_rows(pool, rows, |index, row| {
            if let Some(prepare) = prepare {
                prepare(index, row);
            }
            round_inputs::<F>(simd, row, width);
        });
        matmul(simd, pool, region.input(rows, padded(width)), weights, output, mode);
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

fn packed<Q: Quants>(all: &Region<u32>, which: (usize, Expert), quants: Q) -> Packed<'_, Q> {
    Packed::new(part(all, which), all.width(), quants)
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
        let arena = &mut Arena::new(&layout).unwrap();
        let all = Parameters::take::<S>(arena, &layout, &model.program(), Dtype::Bf16).matrices;
        all.iter().filter(|(_, matrices)| matches!(matrices, Matrices::Int16(_))).map(|(kind, _)| kind.role).collect()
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
