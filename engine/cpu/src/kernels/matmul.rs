//! A projection, cut into tasks that each stay within a core's own cache.

use std::ops::Range;

use plimsoll_plan::LANES;

use super::tile::{Output, TILE_ROWS, multiply};
use crate::element::Element;
use crate::matrix::{Panels, Rows, RowsMut};
use crate::pool::Pool;
use crate::simd::Simd;

/// These two make a block of the input at most 216 KiB, which fits L2 while the weights stream past it.
const BLOCK_ROWS: usize = 6 * WHOLE_TILES;
const BLOCK_DEPTH: usize = 768;
/// Rows that tiles of four and of six both cover.
const WHOLE_TILES: usize = 12;
/// The most panels of a task. With few rows it is bound by reading them, and with many their sums must fit L2 too.
const STREAMED_PANELS: usize = 96;
const TASK_PANELS: usize = 48;

/// A matrix of weights, in panels.
pub(crate) trait Multiplier: Copy + Sync {
    fn panels(self) -> usize;

    /// The panels of a tile, with so many `rows` in all, which are more than one tile's.
    fn tile_panels<S: Simd>(_rows: usize) -> usize {
        (S::SUMS / TILE_ROWS).max(1)
    }

    /// Multiplies `input` by the weights of the inputs `from` on, in some of the panels, on this thread.
    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output);
}

impl<E: Element> Multiplier for Panels<'_, E> {
    fn panels(self) -> usize {
        self.count
    }

    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output) {
        multiply(simd, input, Self { vectors: &self.vectors[from..], ..self }, panels, output, mode);
    }
}

/// Multiplies `input` by `weights`. The rows of `output` are as wide as the panels.
pub(crate) fn matmul<S: Simd, M: Multiplier>(
    simd: S,
    pool: &mut Pool,
    input: Rows,
    weights: M,
    output: &mut [f32],
    mode: Output,
) {
    let output = RowsMut::new(output, weights.panels() * LANES);
    let groups = Groups::new(weights.panels(), M::tile_panels::<S>(input.count.max(1)), input.count, pool.threads());
    let (tiles, row_blocks) = (input.count.div_ceil(WHOLE_TILES), input.count.div_ceil(BLOCK_ROWS));
    let depth = BLOCK_DEPTH * (BLOCK_ROWS / input.count.max(1)).max(1);
    let run = if row_blocks < pool.threads() { Pool::run } else { Pool::run_by_rows };
    run(pool, row_blocks * groups.count, &|task| {
        let (tiles, panels) = (part(tiles, row_blocks, task / groups.count), groups.get(task % groups.count));
        let rows = tiles.start * WHOLE_TILES..input.count.min(tiles.end * WHOLE_TILES);
        for from in (0..input.width).step_by(depth) {
            // SAFETY: no other task has both these rows and these panels.
            let sums = unsafe { output.alias(rows.clone(), panels.start * LANES..panels.end * LANES) };
            let block = input.window(rows.clone(), from..input.width.min(from + depth));
            weights.multiply(simd, block, from, panels.clone(), sums, mode.after(from));
        }
    });
}

/// How a matrix's panels are shared out. Weights are read faster in long runs.
struct Groups {
    panels: usize,
    threads: usize,
    count: usize,
    /// With many rows, the groups shrink down to this width of a tile, so that no thread waits long for another's last.
    /// With few, they are all as long, and each thread has as many.
    shortest: Option<usize>,
}

impl Groups {
    fn new(panels: usize, tile_panels: usize, rows: usize, threads: usize) -> Self {
        let shortest = (rows > TILE_ROWS).then_some(tile_panels);
        let count = match shortest {
            None => panels.div_ceil(STREAMED_PANELS).next_multiple_of(threads).min(panels),
            Some(shortest) => shrinking(panels, threads, shortest).count(),
        };
        Self { panels, threads, count, shortest }
    }

    fn get(&self, index: usize) -> Range<usize> {
        match self.shortest {
            None => part(self.panels, self.count, index),
            Some(shortest) => {
                shrinking(self.panels, self.threads, shortest).nth(index).expect("the groups were counted")
            }
        }
    }
}

/// Groups of `panels`, each of which is two thirds of a thread's share of what is left.
fn shrinking(panels: usize, threads: usize, shortest: usize) -> impl Iterator<Item = Range<usize>> {
    let from = move |start: usize| {
        let length = (2 * (panels - start)).div_ceil(3 * threads).min(TASK_PANELS);
        (length > 0).then(|| start..panels.min(start + length.next_multiple_of(shortest)))
    };
    std::iter::successors(from(0), move |last| from(last.end))
}

/// One of `parts` nearly equal parts of `0..whole`.
fn part(whole: usize, parts: usize, index: usize) -> Range<usize> {
    whole * index / parts..whole * (index + 1) / parts
}

#[cfg(test)]
pub(super) mod tests {
    use half::{bf16, f16};
    use plimsoll_plan::padded;

    use super::*;
    use crate::kernels::tile::TILE_PANELS;
    use crate::kernels::with_each_simd;
    use crate::matrix::set_outputs;

    const THREADS: usize = 3;

    /// Some rows of input, and the size of a matrix for them.
    #[derive(Clone)]
    pub(crate) struct Case {
        pub input: Vec<f32>,
        pub depth: usize,
        pub stride: usize,
        pub outputs: usize,
    }

    /// Ragged sizes, and then every shape of tile.
    pub(crate) fn cases() -> impl Iterator<Item = Case> {
        let ragged = [
            (1, 1, 1),
            (1, 70, 150),
            (2, 33, 50),
            (3, 1100, 81),
            (7, 5, 16),
            (9, 8, 20),
            (11, 64, 1700),
            (140, 2100, 70),
            (220, 40, 100),
        ];
        let tiles = (1..=TILE_ROWS).flat_map(|rows| (1..=TILE_PANELS).map(move |wide| (rows, THREADS * wide * LANES)));
        let tiles = tiles.flat_map(|(rows, outputs)| [(rows, 9, outputs), (rows, 140, outputs)]);
        let mut random = fastrand::Rng::with_seed(2);
        ragged.into_iter().chain(tiles).map(move |(rows, depth, outputs)| {
            // What lies between the rows must not count.
            let stride = padded(depth) + 3;
            let value = |index| if index % stride < depth { random.f32() - 0.5 } else { f32::NAN };
            Case { input: (0..rows * stride).map(value).collect(), depth, stride, outputs }
        })
    }

    impl Case {
        /// Compares the matmul of `input` and `weights` with that of its own rows and each output's `plain` weights.
        pub(crate) fn check(
            &self,
            simd: impl Simd,
            input: Rows,
            weights: impl Multiplier,
            plain: impl Fn(usize) -> Vec<f32>,
            tolerance: f64,
        ) {
            let (pool, plain) = (&mut Pool::new(THREADS).unwrap(), Vec::from_iter((0..self.outputs).map(plain)));
            for (mode, start) in [(Output::Replace, 0.0), (Output::Add, 7.0)] {
                let mut result = vec![7.0; input.count * padded(self.outputs)];
                matmul(simd, pool, input, weights, &mut result, mode);
                let (last, mut alone) = (input.count - 1, vec![7.0; padded(self.outputs)]);
                matmul(simd, pool, input.window(last..last + 1, 0..input.width), weights, &mut alone, mode);
                assert!(result.ends_with(&alone), "a row differs among {last} others");
                for (row, result) in self.input.chunks(self.stride).zip(result.chunks(padded(self.outputs))) {
                    for (weights, &got) in plain.iter().zip(result) {
                        let terms = weights.iter().zip(&row[..self.depth]).map(|(&w, &x)| f64::from(w) * f64::from(x));
                        let (wanted, size) = (start + terms.sum::<f64>(), (input.count, self.depth, self.outputs));
                        assert!((f64::from(got) - wanted).abs() < tolerance, "{size:?}: {got}, not {wanted}");
                    }
                }
            }
        }
    }

    fn plain_panels_agree<E: Element>(simd: impl Simd) {
        let mut random = fastrand::Rng::with_seed(1);
        for case in cases() {
            let Case { depth, stride, outputs, .. } = case;
            let plain: Vec<E> = (0..outputs * depth).map(|_| E::from_f32(random.f32() - 0.5)).collect();
            let row = |output: usize| plain[output * depth..][..depth].iter().copied();
            let mut packed = vec![E::zeroed(); padded(outputs) * depth];
            for (panel, rows) in packed.chunks_mut(LANES * depth).zip(plain.chunks(LANES * depth)) {
                set_outputs(panel, 0, rows, |weight| weight);
            }
            let (input, weights) = (Rows::new(&case.input, depth, stride), Panels::new(&packed, depth));
            case.check(simd, input, weights, |output| row(output).map(E::to_f32).collect(), 1e-4);
        }
    }

    #[test]
    fn groups_have_each_panel_once() {
        for tile_panels in 1..=TILE_PANELS {
            for (panels, rows, threads) in (1..220).flat_map(|panels| [(panels, 1, 2), (panels, 7, 1), (panels, 7, 5)])
            {
                let groups = Groups::new(panels, tile_panels, rows, threads);
                let ranges = (0..groups.count).map(|index| groups.get(index));
                assert!(ranges.clone().all(|range| !range.is_empty()) && ranges.flatten().eq(0..panels));
            }
        }
    }

    #[test]
    fn ragged_sizes_agree_with_f64_in_every_format() {
        with_each_simd!(|simd| {
            plain_panels_agree::<bf16>(simd);
            plain_panels_agree::<f16>(simd);
            plain_panels_agree::<f32>(simd);
        });
    }
}
