use super::Bench;
use crate::tests::{on_every_gpu, qwen3_5};

#[test]
fn gated_deltanet_is_right_row_by_row_in_chunks_that_end_anywhere_and_from_a_copy() {
    on_every_gpu(|gpu| {
        for model in [qwen3_5(128, 128), qwen3_5(48, 16)] {
            let bench = Bench::new(gpu, &model, model.dtype, &[(0, 80)], 80);
            for lengths in [&[1; 6][..], &[2, 32, 1, 17, 3, 16, 1], &[70, 5]] {
                bench.test(|test| test.check_delta(lengths));
            }
            bench.test(|test| test.check_gate_output());
        }
    });
}
