use plimsoll_model::{Model, ModelShape};
use plimsoll_plan::{ComputeCapability, Quantization};

use super::gemm::bench;
use crate::Gpu;
use crate::tests::{
    INT8, INT8_SHAPES, PACKED_SHAPES, RAGGED, deepseek, gpt_oss, minimax_in_fp8, nemotron, on_every_gpu, on_one_gpu,
    with_experts,
};
use crate::tuning::variants::Variant;

/// Each tiling, with one row, and with more than its tile holds.
fn check(gpu: &Gpu, model: &Model, quantize: Option<Quantization>) {
    let bench = bench(gpu, model, quantize, 132);
    let experts = bench.decoder.experts_of(0);
    let exact = bench.decoder.expert_tilings(experts).flat_map(|it| bench.decoder.kernels.tiled.with_wgmma(it));
    for tiling in exact.chain(bench.decoder.expert_w8a8(experts, 132)) {
        for rows in [1, tiling.rows + 3] {
            bench.test(|test| {
                test.check_experts(experts, Variant::Tiled(tiling, 1), rows).inspect_err(|_| eprintln!("{tiling}"))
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

#[test]
fn so_they_do_with_biases_by_groups_beside_a_shared_expert_and_with_no_gate() {
    on_one_gpu(|gpu| [gpt_oss(), deepseek(16), nemotron()].iter().for_each(|model| check(gpu, model, None)));
}

#[test]
fn so_they_do_in_fp8_with_their_inputs_in_fp8_too() {
    on_one_gpu(|gpu| {
        let decoder = bench(gpu, &minimax_in_fp8(), None, 132).decoder;
        let has_w8a8 = decoder.expert_w8a8(decoder.experts_of(0), 132).is_some();
        assert_eq!(has_w8a8, gpu.card().capability >= ComputeCapability(89));
        check(gpu, &minimax_in_fp8(), None);
    });
}
