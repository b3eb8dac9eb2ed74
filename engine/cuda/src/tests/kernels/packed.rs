use std::array::from_fn;

use fastrand::Rng;
use plimsoll_packed::{PANEL, Vector, header, vectors, weight};
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::{Dtype, FUSED_ROWS, ModelShape};

use super::{Rig, assert_close, step_of};
use crate::Gpu;
use crate::blas::Blas;
use crate::decoder::Decoder;
use crate::tests::reference::{dot, random};
use crate::tests::{PACKED_SHAPES, on_every_gpu};

const ROWS: usize = FUSED_ROWS + 2;

fn check(gpu: &Gpu, shape: ModelShape) {
    let (rng, group) = (&mut Rng::with_seed(7), shape.quantization_group.unwrap());
    let mut rig = Rig::new(gpu, shape, shape.dtype, &step_of(&[(0, 1)]), ROWS);
    let (format, workspace) = (rig.formats.activation, rig.arena.buffer(GemmWorkspace).size());
    let mut blas = Blas::new(rig.stream, format, (rig.arena.address(GemmWorkspace), workspace)).unwrap();
    let mut decoder = Decoder { kernels: rig.kernels, blas, arena: rig.arena, peers: None };
    decoder.prepare_products().unwrap();
    Decoder { kernels: rig.kernels, blas, arena: rig.arena, .. } = decoder;
    for (projection @ [weights, input, output], inputs, output_format) in [
        ([GateUpWeights, Normed, GateUp], shape.hidden, format),
        ([DownWeights, GateUp, Projected], shape.intermediate, Dtype::F32),
    ] {
        // Scales of so few bits that both formats hold every weight exactly.
        let mut word = |vector: usize| match vector % vectors(group, group) {
            0 => header(rng.i32(-15..=15) as f32 / 256.0, rng.u32(..16)),
            _ => rng.u32(..),
        };
        let (outputs, stride) = (rig.arena.buffer(weights).rows, vectors(inputs, group));
        let panels: Vec<Vector> = (0..outputs / PANEL * stride).map(|vector| from_fn(|_| word(vector))).collect();
        rig.stream.write(rig.arena.copy(weights, 1), &panels).unwrap();
        let of_output = |at: usize| -> Vec<f64> {
            (0..inputs).map(|input| weight(&panels[at / PANEL * stride..], group, at % PANEL, input).into()).collect()
        };
        let matrix: Vec<Vec<f64>> = (0..outputs).map(of_output).collect();
        let values: Vec<Vec<f64>> = (0..ROWS).map(|_| random(rng, inputs, 1.0)).collect();
        let expected: Vec<Vec<f64>> = values.iter().map(|row| matrix.iter().map(|it| dot(it, row)).collect()).collect();

        // Each fused kernel, the last in two blocks of rows, and then the tile.
        for rows in [1, 11, 35, ROWS] {
            rig.write(input, 0, format, &values);
            rig.write(output, 0, output_format, &vec![Vec::new(); ROWS]);
            decoder = Decoder { kernels: rig.kernels, blas, arena: rig.arena, peers: None };
            decoder.project(projection, 1, rows).unwrap();
            Decoder { kernels: rig.kernels, blas, arena: rig.arena, .. } = decoder;
            for (row, got) in rig.read(output, 0, output_format).iter().enumerate() {
                assert_close(got, if row < rows { &expected[row] } else { &[] }, output_format, 1e-4);
            }
        }
    }
}

#[test]
fn products_with_4_bit_weights_are_right_fused_and_through_the_tile() {
    on_every_gpu(|gpu| PACKED_SHAPES.into_iter().for_each(|shape| check(gpu, shape)));
}
