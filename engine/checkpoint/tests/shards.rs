//! What each GPU reads of a checkpoint, as the kernel counts it.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use plimsoll_checkpoint::Weights;
use plimsoll_model::Shard;
use plimsoll_packed::{PANEL, Vector};

fn bytes_read_by_this_thread() -> usize {
    let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
    counts.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

fn bytes_to_load(weights: &Weights) -> usize {
    let before = bytes_read_by_this_thread();
    for tensor in weights.tensors() {
        if !tensor.format.is_quantized() {
            weights.read(tensor, 0, &mut vec![0; tensor.size().as_usize()]).unwrap();
            continue;
        }
        let stride = tensor.format.words(tensor.pitch);
        let mut panels = vec![Vector::default(); tensor.rows / PANEL * stride];
        tensor.tiles().for_each(|tile| weights.read_tile(tensor, &tile, &mut panels, stride).unwrap());
    }
    bytes_read_by_this_thread() - before
}

#[test]
fn each_of_two_gpus_reads_half_of_the_files() {
    for name in ["mistral-window", "awq"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny").join(name);
        let (model, weights) = plimsoll_checkpoint::open(&folder, &Default::default()).unwrap();
        let whole = bytes_to_load(&weights);
        let parts = [0, 1]
            .map(|rank| bytes_to_load(&weights.of_shard(&model.lower(Shard::new(&model, rank, 2).unwrap())).unwrap()));
        // Both read the norms, and the first has more where a size is odd.
        assert!(parts[0] < whole * 56 / 100 && parts[0] + parts[1] < whole * 102 / 100, "{name}: {parts:?} of {whole}");
    }
}
