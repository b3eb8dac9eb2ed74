use plimsoll_model::{Model, ModelShape};
use plimsoll_plan::Quantization;

use super::gemm::bench;
use crate::Gpu;
use crate::tests::{INT8, INT8_SHAPES, PACKED_SHAPES, RAGGED, on_every_gpu, with_experts};
use crate::tuning::variants::Variant;

/// Each tiling, with one row, and with more than its tile holds.
fn check(gpu: &Gpu, model: &Model, quantize: Option<Quantization>) {
    let bench = bench(gpu, model, quantize, 132);
    for tiling in bench.decoder.kernels.tiled.tilings(true) {
        for rows in [1, tiling.rows + 3] {
            bench.test(|test| {
                test.check_experts(Variant::Tiled(tiling, 1), rows).inspect_err(|_| eprintln!("{tiling}"))
            });
        }
    }
}

#[test]
fn rows_go_to_their_experts_and_back_in_16_bits_8_and_4() {
    on_every_gpu(|gpu| {
        check(gpu, &with_experts(ModelShape { intermediate: 24, ..RAGGED }, 70, 3), None);
        check(gpu, &with_experts(INT8_SHAPES[0], 3, 2), INT8);
        check(gpu, &with_experts(PACKED_SHAPES[1], 4, 1), None);
    });
}
