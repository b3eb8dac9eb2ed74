use fastrand::Rng;
use plimsoll_plan::BufferKind::{Attended, Keys, Qkv, Values};
use plimsoll_plan::{BLOCK_TOKENS, Dtype, ModelShape};

use super::{Rig, WINDOW, assert_close, for_every_shape, from_fp8, multiplied_in, rounding, step_of, to_fp8};
use crate::Gpu;
use crate::batch::Work;
use crate::tests::reference::{self, random};

/// Checks a step of `chunks`, by itself or within a graph's `batch`. Slots that no sequence has filled hold NaN.
fn check(gpu: &Gpu, shape: ModelShape, cached: Dtype, chunks: &[(usize, usize)], batch: Option<usize>) {
    let (rng, step, dim) = (&mut Rng::with_seed(6), step_of(chunks), shape.head_dim);
    let work = batch.map_or(Work::of(&step, shape.heads / shape.kv_heads), Work::decoding);
    let rig = Rig::new(gpu, shape, cached, &step, work.rows);
    let (format, cached) = (rig.formats.activation, rig.formats.cached);

    let [keys, values] = [(Keys, 2.0), (Values, 1.0)].map(|(kind, scale)| {
        let mut pages = vec![vec![f64::NAN; BLOCK_TOKENS * dim]; step.blocks.len() * shape.kv_heads];
        let mut fill = |slot: usize| {
            let mut heads = random(rng, shape.kv_width(), scale);
            if cached == Dtype::Fp8 {
                heads.iter_mut().for_each(|value| *value = from_fp8(to_fp8(*value)));
            }
            for (page, head) in pages[slot / BLOCK_TOKENS * shape.kv_heads..].iter_mut().zip(heads.chunks(dim)) {
                page[slot % BLOCK_TOKENS * dim..][..dim].copy_from_slice(head);
            }
            heads
        };
        let of_chunks: Vec<Vec<Vec<f64>>> = (step.chunks.iter())
            .map(|chunk| (0..chunk.position + chunk.rows.len()).map(|at| fill(step.slot(chunk, at))).collect())
            .collect();
        [0, 1].into_iter().for_each(|layer| rig.write(kind, layer, cached, &pages));
        of_chunks
    });

    // With a window and without. The first launch must also leave its counters ready for the second.
    for (layer, window) in [(0, WINDOW), (1, usize::MAX)] {
        // So large that a few keys take most of the weight, and one that is missed shows.
        let queries: Vec<_> = step.tokens.iter().map(|_| random(rng, shape.query_width(), 4.0)).collect();
        rig.write(Qkv, 0, multiplied_in(cached), &queries);
        rig.send(&step, work).attend(layer).unwrap();
        let attended = rig.read(Attended, 0, format);
        for ((chunk, keys), values) in step.chunks.iter().zip(&keys).zip(&values) {
            for (row, position) in chunk.rows.clone().zip(chunk.position..) {
                let seen = (position + 1).saturating_sub(window)..position + 1;
                let expected = reference::attend(&queries[row], &keys[seen.clone()], &values[seen], dim);
                // The weights are rounded on their way into the tensor cores.
                assert_close(&attended[row], &expected, format, rounding(multiplied_in(cached)));
            }
        }
        assert!(attended[step.tokens.len()..].iter().flatten().all(|&value| value == 0.0), "an idle row was written");
    }
}

#[test]
fn prefill_attends_over_cached_prefixes_beside_rows_that_decode() {
    let chunks = [(0, 37), (33, 1), (48, 83), (0, 2), (63, 2), (0, 1), (201, 16), (130, 1)];
    for_every_shape(|gpu, shape, cached| check(gpu, shape, cached, &chunks, None));
}

#[test]
fn decode_attends_however_its_keys_are_split() {
    let chunks = [0, 15, 16, 63, 64, 300].map(|position| (position, 1));
    for_every_shape(|gpu, shape, cached| {
        check(gpu, shape, cached, &[(2100, 1)], None);
        // As many splits as there may be, then two, then none.
        [6, 100, 130].into_iter().for_each(|batch| check(gpu, shape, cached, &chunks, Some(batch)));
    });
}
