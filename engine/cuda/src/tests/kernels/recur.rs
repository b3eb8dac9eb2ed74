use super::Bench;
use crate::Gpu;
use crate::tests::{nemotron, on_every_gpu, on_one_gpu, qwen3_5, qwen3_5_with};

fn check(gpu: &Gpu, model: &plimsoll_model::Model) {
    let bench = Bench::new(gpu, model, model.dtype, &[(0, 80); 36], 100);
    // More sequences than a warp looks through at once.
    let many = [&[17, 16][..], &[1; 31], &[2, 1, 33]].concat();
    for (lengths, together) in [(&[1; 6][..], &[1, 1][..]), (&[2, 32, 1, 17, 3, 16, 1], &[2; 3]), (&[70, 5], &many)] {
        bench.test(|test| test.check_recur(lengths, together));
    }
}

#[test]
fn gated_deltanet_is_right_row_by_row_in_chunks_that_end_anywhere_and_from_a_copy() {
    on_every_gpu(|gpu| [qwen3_5(128, 128), qwen3_5_with(48, 16, 5, 2)].iter().for_each(|model| check(gpu, model)));
}

#[test]
fn so_is_mamba_2() {
    on_one_gpu(|gpu| check(gpu, &nemotron()));
}
