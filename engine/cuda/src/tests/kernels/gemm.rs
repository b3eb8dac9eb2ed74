use fastrand::Rng;
use half::bf16;
use plimsoll_checkpoint::Weights;
use plimsoll_model::{GemmKind, Model, ModelShape, Projection};
use plimsoll_packed::float::Float;
use plimsoll_packed::{PANEL, Vector, int8};
use plimsoll_plan::Quantization;

use super::Bench;
use crate::Gpu;
use crate::compile::Formats;
use crate::start::load::load_weights;
use crate::tests::{INT8, INT8_SHAPES, PACKED_SHAPES, RAGGED, formats, in_floats, on_every_gpu, on_one_gpu};
use crate::tuning::variants::Variant;

/// Two of the largest tiles, the second nearly empty.
const ROWS: usize = 130;

pub(super) fn bench(gpu: &Gpu, model: &Model, quantize: Option<Quantization>, rows: usize) -> Bench {
    let formats = Formats { quantize, ..formats(model, model.dtype, gpu.card().capability) };
    Bench::in_formats(gpu, model, formats, &[(0, rows)], rows)
}

/// cuBLASLt, and each tiling: with one row, with a tile that is not full, and in splits with more rows than a tile holds.
fn variants(bench: &Bench, kind: GemmKind) -> Vec<(Variant, usize)> {
    let tiled = bench.decoder.kernels.tiled.all(bench.decoder.weight_format(kind), false).flat_map(|tiling| {
        [(1, 1), (1, tiling.rows - 3), (3, tiling.rows + 2)]
            .map(|(splits, rows)| (Variant::Tiled(tiling, splits), rows))
    });
    tiled.chain([(Variant::Plain, 11), (Variant::Cublaslt(1), ROWS)]).collect()
}

fn check(gpu: &Gpu, model: &Model, quantize: Option<Quantization>) {
    let bench = bench(gpu, model, quantize, ROWS);
    // Between them they have every epilogue.
    for projection in [Projection::Qkv, Projection::GateUp, Projection::Down, Projection::Head].map(GemmKind::from) {
        bench.test(|test| {
            let known = test.write_gemm(projection)?;
            variants(&bench, projection).into_iter().try_for_each(|(variant, rows)| {
                test.check_gemm(&known, variant, rows).inspect_err(|_| eprintln!("{variant:?}"))
            })
        });
    }
}

#[test]
fn every_gemm_is_right_with_16_bit_weights() {
    on_every_gpu(|gpu| INT8_SHAPES.into_iter().for_each(|shape| check(gpu, &shape.model(), None)));
}

#[test]
fn every_gemm_is_right_with_4_bit_weights() {
    on_every_gpu(|gpu| PACKED_SHAPES.into_iter().for_each(|shape| check(gpu, &shape.model(), None)));
}

#[test]
fn every_gemm_is_right_with_8_bit_weights_of_any_size() {
    on_every_gpu(|gpu| INT8_SHAPES.into_iter().for_each(|shape| check(gpu, &shape.model(), INT8)));
}

#[test]
fn every_gemm_is_right_with_floats_of_8_bits_and_of_4() {
    on_one_gpu(|gpu| Float::ALL.into_iter().for_each(|float| check(gpu, &in_floats(float), None)));
}

#[test]
fn scales_that_are_zero_in_f16_are_not_lost() {
    on_every_gpu(|gpu| {
        let (rng, bench) = (&mut Rng::with_seed(7), bench(gpu, &INT8_SHAPES[1].model(), INT8, ROWS));
        // Four times them is not zero, so the weights survive being unpacked.
        let word = |vector: usize| match vector % int8::GROUP_VECTORS {
            0 => 2f32.powi(rng.i32(-26..=-25)).to_bits(),
            _ => rng.u32(..) & 0xfcfc_fcfc,
        };
        bench.test(|test| {
            let known = test.write_gemm_of(Projection::Qkv.into(), 1e-3, word)?;
            variants(&bench, Projection::Qkv.into())
                .into_iter()
                .try_for_each(|(variant, rows)| test.check_gemm(&known, variant, rows))
        });
    });
}

#[test]
fn a_matrix_that_is_rounded_in_many_tiles_arrives_as_if_rounded_whole() {
    on_every_gpu(|gpu| {
        let model = &ModelShape { layers: 1, hidden: 20, intermediate: 33_000, ..RAGGED }.model();
        let (Bench { decoder, .. }, weights) = (bench(gpu, model, INT8, 1), Weights::random(model));
        load_weights(gpu.stream, &decoder.arena, &weights, decoder.kernels.formats, &mut |_| {}).unwrap();
        for tensor in weights.tensors().iter().filter(|tensor| tensor.place.param.kind.role.is_quantizable()) {
            let (mut stored, stride) = (vec![bf16::ZERO; tensor.rows * tensor.width], int8::vectors(tensor.width));
            weights.read(tensor, 0, bytemuck::cast_slice_mut(&mut stored)).unwrap();
            let mut expected = vec![[0; PANEL]; tensor.rows.div_ceil(PANEL) * stride];
            for (row, stored) in stored.chunks(tensor.width).enumerate() {
                int8::set_output(&mut expected[row / PANEL * stride..][..stride], row % PANEL, stored, bf16::to_f32);
            }
            let start = decoder.arena.row(tensor.place.param, 0, tensor.place.first_row);
            assert!(gpu.stream.read::<Vector>(start, expected.len()).unwrap() == expected, "{}", tensor.name);
        }
    });
}
