//! The two halves of `B A x`, for rows that have one adapter and may lie anywhere.

use std::ops::Range;

use half::f16;
use plimsoll_model::{LANES, SLOT_RANK};

use crate::matrix::{array, slices};
use crate::simd::Simd;

const _: () = assert!(SLOT_RANK == LANES, "a slot's ranks are one panel");

/// The rows that share one widening of the weights.
pub(crate) const ROWS: usize = 4;
/// In vectors. An adapter is read once a step, in short runs, which the processor is slow to notice.
const PREFETCH_DISTANCE: usize = 48;

pub(crate) type Ranks = [f32; SLOT_RANK];

/// Each of `rows` times `a`, which has a vector for each of their values.
pub(crate) fn shrink<const N: usize>(simd: impl Simd, rows: [&[f32]; N], a: &[[f16; LANES]]) -> [Ranks; N] {
    simd.vectorize(
        #[inline(always)]
        || {
            let (pairs, last) = a.as_chunks::<2>();
            let inputs: [&[[f32; 2]]; N] = slices(|row| &rows[row].as_chunks().0[..pairs.len()]);
            // Two sums for each row, since one would wait for itself.
            let mut sums = [[simd.splat(0.0); 2]; N];
            for (index, pair) in pairs.iter().enumerate() {
                simd.prefetch(pair.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast());
                for half in 0..2 {
                    let weights = simd.load_f16(&pair[half]);
                    for (sums, inputs) in sums.iter_mut().zip(inputs) {
                        sums[half] = simd.mul_add(simd.splat(inputs[index][half]), weights, sums[half]);
                    }
                }
            }
            let mut shrunk = [[0.0; SLOT_RANK]; N];
            for ((shrunk, [mut even, odd]), row) in shrunk.iter_mut().zip(sums).zip(rows) {
                if let [weights] = last {
                    even = simd.mul_add(simd.splat(row[a.len() - 1]), simd.load_f16(weights), even);
                }
                *shrunk = simd.store(simd.mul_add(odd, simd.splat(1.0), even));
            }
            shrunk
        },
    )
}

/// Adds each of `shrunk` times `b` to those `outputs` of its row.
pub(crate) fn expand<const N: usize>(
    simd: impl Simd,
    shrunk: [Ranks; N],
    b: &[[f16; LANES]],
    outputs: Range<usize>,
    mut rows: [&mut [f32]; N],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            for panel in outputs.start / LANES..outputs.end.div_ceil(LANES) {
                let (first, mut sums) = (panel * LANES, [simd.splat(0.0); N]);
                for (rank, stored) in b[panel * SLOT_RANK..][..SLOT_RANK].iter().enumerate() {
                    if rank.is_multiple_of(2) {
                        simd.prefetch(std::ptr::from_ref(stored).wrapping_add(PREFETCH_DISTANCE).cast());
                    }
                    let weights = simd.load_f16(stored);
                    for (sum, ranks) in sums.iter_mut().zip(&shrunk) {
                        *sum = simd.mul_add(simd.splat(ranks[rank]), weights, *sum);
                    }
                }
                // A panel at either end may have outputs of another module.
                let is_whole = outputs.start <= first && first + LANES <= outputs.end;
                for (row, sum) in rows.iter_mut().zip(sums) {
                    let (place, sum) = (&mut row.as_chunks_mut::<LANES>().0[panel], simd.store(sum));
                    let own = if is_whole {
                        sum
                    } else {
                        array(0.0, |lane| if outputs.contains(&(first + lane)) { sum[lane] } else { 0.0 })
                    };
                    *place = simd.store(simd.mul_add(simd.load(&own), simd.splat(1.0), simd.load(place)));
                }
            }
        },
    );
}
