use std::array::from_fn;

use fastrand::Rng;
use half::bf16;
use plimsoll_checkpoint::Weights;
use plimsoll_packed::{PANEL, Vector, header, int8, vectors, weight};
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::{Dtype, FUSED_ROWS, ModelShape, padded};

use super::{Rig, assert_close, step_of};
use crate::Gpu;
use crate::blas::Blas;
use crate::compile::Formats;
use crate::decoder::Decoder;
use crate::load::load_weights;
use crate::tests::reference::{dot, random};
use crate::tests::{INT8, INT8_SHAPES, PACKED_SHAPES, RAGGED, formats, on_every_gpu};

const ROWS: usize = FUSED_ROWS + 2;

/// In 8 bits, unless `shape` is in 4.
fn rig(gpu: &Gpu, shape: ModelShape, rows: usize) -> Rig {
    let quantize = INT8.filter(|_| shape.quantization_group.is_none());
    let formats = Formats { quantize, ..formats(&shape, shape.dtype, gpu.card().architecture) };
    Rig::in_formats(gpu, shape, formats, &step_of(&[(0, 1)]), rows)
}

/// A word of a panel's `vector`. Scales have so few bits that both formats hold every weight exactly.
fn random_word(rng: &mut Rng, group: Option<usize>, vector: usize, is_tiny: bool) -> u32 {
    match (group, vector % group.map_or(int8::GROUP_VECTORS, |group| vectors(group, group))) {
        (Some(_), 0) => header(rng.i32(-15..=15) as f32 / 256.0, rng.u32(..16)),
        // In f16 these scales are zero, though four times them is not.
        (None, 0) if is_tiny => 2f32.powi(rng.i32(-26..=-25)).to_bits(),
        (None, _) if is_tiny => rng.u32(..) & 0xfcfc_fcfc,
        (None, 0) => 2f32.powi(rng.i32(-11..=-8)).to_bits(),
        _ => rng.u32(..),
    }
}

fn check(gpu: &Gpu, shape: ModelShape) {
    let (rng, group, mut rig) = (&mut Rng::with_seed(7), shape.quantization_group, rig(gpu, shape, ROWS));
    let (format, workspace) = (rig.formats.activation, rig.arena.buffer(GemmWorkspace).size());
    let mut blas = Blas::new(rig.stream, format, (rig.arena.address(GemmWorkspace), workspace)).unwrap();
    let mut decoder = Decoder { kernels: rig.kernels, blas, arena: rig.arena, peers: None };
    decoder.prepare_products().unwrap();
    Decoder { kernels: rig.kernels, blas, arena: rig.arena, .. } = decoder;
    for (projection @ [weights, input, output], inputs, output_format) in [
        ([GateUpWeights, Normed, GateUp], shape.hidden, format),
        ([DownWeights, GateUp, Projected], shape.intermediate, Dtype::F32),
    ] {
        let is_tiny = group.is_none() && output_format == Dtype::F32;
        let (outputs, stride) = (rig.arena.buffer(weights).rows, rig.arena.buffer(weights).width);
        let random_vector = |vector| from_fn(|_| random_word(rng, group, vector, is_tiny));
        let panels: Vec<Vector> = (0..outputs / PANEL * stride).map(random_vector).collect();
        rig.stream.write(rig.arena.copy(weights, 1), &panels).unwrap();
        let one = |at: usize, input| match (group, &panels[at / PANEL * stride..]) {
            (Some(group), panel) => weight(panel, group, at % PANEL, input),
            (None, panel) => int8::weight(panel, at % PANEL, input),
        };
        let of_output = |at| (0..inputs).map(|input| one(at, input).into()).collect();
        let matrix: Vec<Vec<f64>> = (0..outputs).map(of_output).collect();
        let mut values: Vec<Vec<f64>> = (0..ROWS).map(|_| random(rng, inputs, 1.0)).collect();
        let expected: Vec<Vec<f64>> = values.iter().map(|row| matrix.iter().map(|it| dot(it, row)).collect()).collect();
        // A last group reaches past the inputs, where anything may lie.
        for row in &mut values {
            row.resize(padded(inputs), 0.0);
            row.resize(2 * padded(inputs), f64::NAN);
        }
        let slack = if is_tiny { 1e-9 } else { 1e-4 };

        // Each fused kernel, the last in two blocks of rows, and then the tile.
        for rows in [1, 11, 35, ROWS] {
            rig.write(input, 0, format, &values);
            rig.write(output, 0, output_format, &vec![Vec::new(); ROWS]);
            decoder = Decoder { kernels: rig.kernels, blas, arena: rig.arena, peers: None };
            decoder.project(projection, 1, rows).unwrap();
            Decoder { kernels: rig.kernels, blas, arena: rig.arena, .. } = decoder;
            for (row, got) in rig.read(output, 0, output_format).iter().enumerate() {
                assert_close(got, if row < rows { &expected[row] } else { &[] }, output_format, slack);
            }
        }
    }
}

#[test]
fn products_with_4_bit_weights_are_right_fused_and_through_the_tile() {
    on_every_gpu(|gpu| PACKED_SHAPES.into_iter().for_each(|shape| check(gpu, shape)));
}

#[test]
fn so_are_those_with_8_bit_weights_of_any_size() {
    on_every_gpu(|gpu| INT8_SHAPES.into_iter().for_each(|shape| check(gpu, shape)));
}

#[test]
fn a_matrix_that_is_rounded_in_many_tiles_arrives_as_if_rounded_whole() {
    on_every_gpu(|gpu| {
        let shape = ModelShape { layers: 1, hidden: 20, intermediate: 33_000, ..RAGGED };
        let (rig, weights) = (rig(gpu, shape, 1), Weights::random(&shape));
        load_weights(rig.stream, &rig.arena, &weights, rig.formats, &mut |_| {}).unwrap();
        for tensor in weights.tensors().iter().filter(|tensor| tensor.place.kind.is_projection()) {
            let (mut stored, stride) = (vec![bf16::ZERO; tensor.rows * tensor.width], int8::vectors(tensor.width));
            weights.read(tensor, 0, bytemuck::cast_slice_mut(&mut stored)).unwrap();
            let mut expected = vec![[0; PANEL]; tensor.rows.div_ceil(PANEL) * stride];
            for (row, stored) in stored.chunks(tensor.width).enumerate() {
                int8::set_output(&mut expected[row / PANEL * stride..][..stride], row % PANEL, stored, bf16::to_f32);
            }
            let loaded: Vec<Vector> = rig.read_as(tensor.place.kind, 0);
            assert!(loaded[tensor.place.first_row / PANEL * stride..].starts_with(&expected), "{}", tensor.name);
        }
    });
}
