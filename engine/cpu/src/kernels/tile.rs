//! Covers a matmul with tiles that fit the registers, however its weights are stored.

use std::ops::Range;

use plimsoll_plan::LANES;

use super::sums::Sums;
use crate::element::Element;
use crate::matrix::{Panels, Rows, RowsMut, array, slices};
use crate::simd::Simd;

/// Six rows of sums, one vector of weights and one input fill AVX2's sixteen registers.
pub(super) const TILE_ROWS: usize = 6;
/// With few rows, several panels keep enough sums in flight, and enough streams coming from memory.
pub(super) const TILE_PANELS: usize = 4;
/// Winograd's inner product does best with six rows of so many panels.
const TALL_PANELS: usize = 3;

/// How many bytes ahead of their use a tile asks for its weights.
/// One row leaves the processor so little else to do that it follows several streams faster by itself.
pub(super) const fn prefetch_distance(rows: usize, panels: usize) -> Option<usize> {
    if rows == 1 && panels > 1 { None } else { Some(1536 / panels) }
}

/// What becomes of the values that the output holds already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Replace,
    Add,
}

impl Output {
    /// For the part of a matmul that starts at input `start`.
    pub(super) fn after(self, start: usize) -> Self {
        if start == 0 { self } else { Self::Add }
    }
}

/// One of the passes that tiles of different rows make over a panel.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub index: usize,
    pub count: usize,
}

/// A matrix in panels, however it is stored.
pub(crate) trait Factor: Copy {
    /// The most rows in one of its tiles.
    const ROWS: usize = TILE_ROWS;
    /// Whether, with Winograd's inner product, tiles of up to [`TALL_PANELS`] may have [`TILE_ROWS`].
    const HAS_TALL_TILES: bool = false;
    /// The vectors that it keeps in registers for each vector of sums, that one included.
    const REGISTERS: usize = 1;

    /// The same matrix, for a tile that may want to know which pass it makes.
    #[inline(always)]
    fn during(self, _pass: Pass) -> Self {
        self
    }

    /// Multiplies `ROWS` rows by the `PANELS` panels from `first` on. It is inlined where `simd` is enabled.
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        output: RowsMut,
        mode: Output,
    );
}

impl<E: Element> Factor for Panels<'_, E> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        mode: Output,
    ) {
        let mut sums = Sums::<S, ROWS, PANELS>::new(simd, &mut output, mode);
        let panels = slices(|panel| &self.vectors[(first + panel) * self.stride..][..input.width]);
        let ahead = prefetch_distance(ROWS, PANELS)
            .map(|bytes| array(std::ptr::null(), |panel| panels[panel].as_ptr().wrapping_byte_add(bytes)));
        sums.add_panels(&input.first(), panels, ahead);
        sums.store(&mut output);
    }
}

/// Multiplies `input` by some `panels` of `factor`, on this thread, in the largest tiles that the registers hold.
pub(super) fn multiply<S: Simd, F: Factor>(
    simd: S,
    input: Rows,
    factor: F,
    panels: Range<usize>,
    mut output: RowsMut,
    mode: Output,
) {
    // Tiles differ in height by a row at most, since a low one would waste most of its pass over the weights.
    let count = passes::<S, F>(input.count);
    let (low, taller) = (input.count / count, input.count % count);
    let split = taller * (low + 1);
    let mut done = 0;
    while done < panels.len() {
        let left = panels.len() - done;
        let wide = widest::<S, F>(input.count, left);
        // Both heights pass a panel while it is in the cache.
        let end = done + if taller == 0 { left / wide * wide } else { wide };
        for (height, rows, index) in [(low + 1, 0..split, 0), (low, split..input.count, taller)] {
            if !rows.is_empty() {
                let sums = output.window(rows.clone(), done * LANES..end * LANES);
                let (input, pass) = (input.window(rows, 0..input.width), Pass { index, count });
                shaped::<S, F>(height, wide)(simd, &input, &factor, panels.start + done, pass, sums, mode);
            }
        }
        done = end;
    }
}

/// The tiles that cover so many `rows` of a panel.
fn passes<S: Simd, F: Factor>(rows: usize) -> usize {
    rows.div_ceil(if S::WINOGRAD && F::HAS_TALL_TILES { TILE_ROWS } else { F::ROWS })
}

/// The panels of those tiles, when there are so many `left`.
pub(super) fn widest<S: Simd, F: Factor>(rows: usize, left: usize) -> usize {
    let tallest = rows.div_ceil(passes::<S, F>(rows));
    (2..=TILE_PANELS.min(left)).rfind(|&wide| fits::<S, F>(tallest, wide)).unwrap_or(1)
}

/// Covers `output` with tiles of one shape. A panel stays in the first-level cache while the rows pass it.
fn tiles<S: Simd, F: Factor, const ROWS: usize, const PANELS: usize>(
    simd: S,
    input: &Rows,
    factor: &F,
    first: usize,
    pass: Pass,
    mut output: RowsMut,
    mode: Output,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let (input, factor) = (*input, *factor);
            for panel in (0..output.width() / LANES).step_by(PANELS) {
                for row in (0..input.count).step_by(ROWS) {
                    let sums = output.window(row..row + ROWS, panel * LANES..(panel + PANELS) * LANES);
                    factor.during(Pass { index: pass.index + row / ROWS, ..pass }).tile::<S, ROWS, PANELS>(
                        simd,
                        input.window(row..row + ROWS, 0..input.width),
                        first + panel,
                        sums,
                        mode,
                    );
                }
            }
        },
    );
}

/// Whether there is a tile of this shape. Outside tall ones, three panels only share a matrix out evenly for one row.
const fn fits<S: Simd, F: Factor>(rows: usize, panels: usize) -> bool {
    if S::WINOGRAD && F::HAS_TALL_TILES && panels <= TALL_PANELS {
        return true;
    }
    rows <= F::ROWS && (panels == 1 || rows * panels * F::REGISTERS <= S::SUMS) && (panels != 3 || rows == 1)
}

type Tiles<S, F> = fn(S, &Rows, &F, usize, Pass, RowsMut, Output);

/// The code for one shape of tile. Only those that fit are compiled.
#[inline(always)]
fn shaped<S: Simd, F: Factor>(rows: usize, panels: usize) -> Tiles<S, F> {
    macro_rules! among {
        ($($rows:literal x $panels:literal),*) => {
            match (rows, panels) {
                $(($rows, $panels) if const { fits::<S, F>($rows, $panels) } => tiles::<S, F, $rows, $panels>,)*
                _ => unreachable!("no tile has {rows} rows and {panels} panels"),
            }
        };
    }
    among!(
        1 x 1, 2 x 1, 3 x 1, 4 x 1, 5 x 1, 6 x 1,
        1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2,
        1 x 3, 2 x 3, 3 x 3, 4 x 3, 5 x 3, 6 x 3,
        1 x 4, 2 x 4, 3 x 4, 4 x 4, 5 x 4, 6 x 4
    )
}
