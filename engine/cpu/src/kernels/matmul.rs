//! A projection, cut into tasks that each stay within a core's own cache.

use std::ops::Range;

use plimsoll_plan::LANES;

use super::tile::{Output, TILE_ROWS, multiply};
use crate::element::Element;
use crate::matrix::{Panels, Rows, RowsMut};
use crate::pool::Pool;
use crate::simd::Simd;

/// These two make a block of the input at most 264 KiB, which fits L2 while the weights stream past it.
const BLOCK_ROWS: usize = 11 * TILE_ROWS;
const BLOCK_DEPTH: usize = 1024;
const TASK_PANELS: usize = 4;

/// A matrix of weights, in panels.
pub(crate) trait Multiplier: Copy + Sync {
    fn panels(self) -> usize;

    /// Multiplies `input` by some of the panels, on this thread.
    fn multiply(self, simd: impl Simd, input: Rows, panels: Range<usize>, output: RowsMut, mode: Output);
}

impl<E: Element> Multiplier for Panels<'_, E> {
    fn panels(self) -> usize {
        self.count
    }

    fn multiply(self, simd: impl Simd, input: Rows, panels: Range<usize>, mut output: RowsMut, mode: Output) {
        for start in (0..input.width).step_by(BLOCK_DEPTH) {
            let part = input.window(0..input.count, start..input.width.min(start + BLOCK_DEPTH));
            let sums = output.window(0..input.count, 0..panels.len() * LANES);
            multiply(simd, part, self.window(panels.clone(), start), sums, mode.after(start));
        }
    }
}

/// Multiplies `input` by `weights`. The rows of `output` are as wide as the panels.
pub(crate) fn matmul(
    simd: impl Simd,
    pool: &mut Pool,
    input: Rows,
    weights: impl Multiplier,
    output: &mut [f32],
    mode: Output,
) {
    let count = weights.panels();
    let output = RowsMut::new(output, count * LANES);
    let (row_blocks, groups) = (input.count.div_ceil(BLOCK_ROWS), count.div_ceil(TASK_PANELS));
    pool.run(row_blocks * groups, &|task| {
        let (block, group) = (task / groups, task % groups);
        let rows = input.count * block / row_blocks..input.count * (block + 1) / row_blocks;
        let panels = group * TASK_PANELS..count.min((group + 1) * TASK_PANELS);
        // SAFETY: no other task has both these rows and these panels.
        let sums = unsafe { output.alias(rows.clone(), panels.start * LANES..panels.end * LANES) };
        weights.multiply(simd, input.window(rows, 0..input.width), panels, sums, mode);
    });
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use plimsoll_plan::padded;

    use super::*;
    use crate::kernels::with_each_simd;
    use crate::matrix::set_output;

    fn agrees_with_f64<E: Element>(simd: impl Simd) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pool = Pool::new(3).unwrap();
        let ragged = [(1, 1, 1), (1, 70, 150), (2, 33, 50), (3, 1100, 81), (7, 5, 16), (11, 64, 17), (140, 2100, 70)];
        for (rows, depth, outputs) in ragged {
            let stride = depth + 3;
            let input: Vec<f32> = (0..rows * stride).map(|_| random.f32() - 0.5).collect();
            let plain: Vec<E> = (0..outputs * depth).map(|_| E::from_f32(random.f32() - 0.5)).collect();
            let mut packed = vec![E::zeroed(); padded(outputs) * depth];
            plain
                .chunks(depth)
                .enumerate()
                .for_each(|(output, row)| set_output(&mut packed, output, row.iter().copied()));

            for (mode, start) in [(Output::Replace, 0.0), (Output::Add, 7.0)] {
                let mut result = vec![7.0; rows * padded(outputs)];
                matmul(
                    simd,
                    &mut pool,
                    Rows::new(&input, depth, stride),
                    Panels::new(&packed, depth),
                    &mut result,
                    mode,
                );
                for (input, result) in input.chunks(stride).zip(result.chunks(padded(outputs))) {
                    for (weights, &got) in plain.chunks(depth).zip(result) {
                        let terms = weights.iter().zip(input).map(|(w, &x)| f64::from(w.to_f32()) * f64::from(x));
                        let wanted = start + terms.sum::<f64>();
                        assert!(
                            (f64::from(got) - wanted).abs() < 1e-4,
                            "{rows}x{depth}x{outputs}: {got}, not {wanted}"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn ragged_sizes_agree_with_f64_in_every_format() {
        with_each_simd!(|simd| {
            agrees_with_f64::<bf16>(simd);
            agrees_with_f64::<f16>(simd);
            agrees_with_f64::<f32>(simd);
        });
    }
}
