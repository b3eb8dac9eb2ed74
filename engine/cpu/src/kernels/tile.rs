//! The micro-kernel: a few rows times a few panels, with the sums in registers.

use plimsoll_plan::LANES;

use crate::element::Element;
use crate::matrix::{Panels, Rows, RowsMut};
use crate::simd::Simd;

/// Six rows of sums, one vector of weights and one input fill AVX2's sixteen registers.
pub(super) const TILE_ROWS: usize = 6;
/// How far ahead of its use a panel is asked for, in vectors.
const PREFETCH_DISTANCE: usize = 32;

/// What becomes of the values that the output holds already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Replace,
    Add,
}

impl Output {
    /// For the part of a product that starts at input `start`.
    pub(super) fn after(self, start: usize) -> Self {
        if start == 0 { self } else { Self::Add }
    }
}

/// A tile of the output, while it is in registers.
pub(super) struct Sums<S: Simd, const ROWS: usize, const PANELS: usize>(pub [[S::Vector; PANELS]; ROWS]);

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Sums<S, ROWS, PANELS> {
    #[inline(always)]
    pub(super) fn new(simd: S, output: &mut RowsMut, mode: Output) -> Self {
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        if mode == Output::Add {
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    sums[row][panel] = simd.load(output.vector(row, panel));
                }
            }
        }
        Self(sums)
    }

    #[inline(always)]
    pub(super) fn store(self, simd: S, output: &mut RowsMut) {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                *output.vector(row, panel) = simd.store(self.0[row][panel]);
            }
        }
    }
}

/// Multiplies `input` by `panels`, on this thread.
pub(super) fn multiply<S: Simd, E: Element>(
    simd: S,
    input: Rows,
    panels: Panels<E>,
    mut output: RowsMut,
    mode: Output,
) {
    let tiles = input.count.div_ceil(TILE_ROWS);
    let mut panel = 0;
    while panel < panels.count {
        // With few rows, it takes several panels to have enough sums in flight to hide the latency of each.
        let wide = match (input.count, panels.count - panel) {
            (1, 4..) => 4,
            (2 | 3, 2..) => 2,
            _ => 1,
        };
        let (mut row, weights) = (0, panels.window(panel..panel + wide, 0));
        for tiles_left in (1..=tiles).rev() {
            let rows = row..row + (input.count - row).div_ceil(tiles_left);
            let tile = match (rows.len(), wide) {
                (1, 4) => tile::<S, E, 1, 4>,
                (2, 2) => tile::<S, E, 2, 2>,
                (3, 2) => tile::<S, E, 3, 2>,
                (1, _) => tile::<S, E, 1, 1>,
                (2, _) => tile::<S, E, 2, 1>,
                (3, _) => tile::<S, E, 3, 1>,
                (4, _) => tile::<S, E, 4, 1>,
                (5, _) => tile::<S, E, 5, 1>,
                _ => tile::<S, E, TILE_ROWS, 1>,
            };
            row = rows.end;
            let sums = output.window(rows.clone(), panel * LANES..(panel + wide) * LANES);
            tile(simd, input.window(rows, 0..input.width), weights, sums, mode);
        }
        panel += wide;
    }
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
fn tile<S: Simd, E: Element, const ROWS: usize, const PANELS: usize>(
    simd: S,
    input: Rows,
    panels: Panels<E>,
    mut output: RowsMut,
    mode: Output,
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let depth = input.width;
            let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &input.values[row * input.stride..][..depth]);
            let panels: [&[[E; LANES]]; PANELS] =
                std::array::from_fn(|panel| &panels.vectors[panel * panels.stride..][..depth]);

            let mut sums = Sums::<S, ROWS, PANELS>::new(simd, &mut output, mode);
            for index in 0..depth {
                for panel in 0..PANELS {
                    simd.prefetch(panels[panel].as_ptr().wrapping_add(index + PREFETCH_DISTANCE).cast());
                    // SAFETY: each panel and each row was cut to `depth` above.
                    let weights = E::widen(simd, unsafe { panels[panel].get_unchecked(index) });
                    for row in 0..ROWS {
                        // SAFETY: likewise.
                        let value = simd.splat(unsafe { *rows[row].get_unchecked(index) });
                        sums.0[row][panel] = simd.mul_add(value, weights, sums.0[row][panel]);
                    }
                }
            }
            sums.store(simd, &mut output);
        },
    );
}
