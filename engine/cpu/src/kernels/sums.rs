//! The micro-kernel: a few rows times a few panels, with the sums in registers.

use plimsoll_plan::{Dtype, LANES};

use super::Output;
use crate::element::Element;
use crate::matrix::RowsMut;
use crate::simd::Simd;

/// A tile of the output, while it is in registers.
pub(super) struct Sums<S: Simd, const ROWS: usize, const PANELS: usize> {
    simd: S,
    vectors: [[S::Vector; PANELS]; ROWS],
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Sums<S, ROWS, PANELS> {
    #[inline(always)]
    pub(super) fn new(simd: S, output: &mut RowsMut, mode: Output) -> Self {
        let mut vectors = [[simd.splat(0.0); PANELS]; ROWS];
        if mode == Output::Add {
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    vectors[row][panel] = simd.load(output.vector(row, panel));
                }
            }
        }
        Self { simd, vectors }
    }

    /// Adds what input `index` of each row gives with its `weights` in one panel.
    ///
    /// # Safety
    /// Each row must be longer than `index`.
    #[inline(always)]
    pub(super) unsafe fn add(&mut self, rows: &[&[f32]; ROWS], index: usize, panel: usize, weights: S::Vector) {
        for row in 0..ROWS {
            // SAFETY: the caller vouches for it.
            let value = self.simd.splat(unsafe { *rows[row].get_unchecked(index) });
            self.vectors[row][panel] = self.simd.mul_add(value, weights, self.vectors[row][panel]);
        }
    }

    /// Adds the matmul of `rows` and `panels`, which are all as long. It asks for as much again from `ahead` on.
    #[inline(always)]
    pub(super) fn add_panels<E: Element>(
        &mut self,
        rows: &[&[f32]; ROWS],
        panels: [&[[E; LANES]]; PANELS],
        ahead: Option<[*const [E; LANES]; PANELS]>,
    ) {
        let (simd, depth) = (self.simd, panels[0].len());
        assert!(rows.iter().all(|row| row.len() == depth) && panels.iter().all(|panel| panel.len() == depth));
        // A core that shares its decoder with another thread is bound by the count of instructions. Only for `bf16`
        // does the compiler keep a longer loop within the registers.
        let turns = if PANELS == 1 && E::DTYPE == Dtype::Bf16 { depth / 4 } else { 0 };
        let mut add = {
            #[inline(always)]
            |first: usize, offset: usize| {
                let index = first + offset;
                for panel in 0..PANELS {
                    if let Some(ahead) = ahead.filter(|_| offset.is_multiple_of(2)) {
                        simd.prefetch(ahead[panel].wrapping_add(index).cast());
                    }
                    // SAFETY: their lengths were checked above, and with an offset there is a vector before this one.
                    unsafe {
                        let stored = panels[panel].as_ptr().add(index);
                        let weights = if offset == 0 {
                            E::widen(simd, &*stored)
                        } else {
                            E::widen_second(simd, &*stored.sub(1).cast())
                        };
                        self.add(rows, index, panel, weights);
                    }
                }
            }
        };
        for first in (0..turns).map(|turn| 4 * turn) {
            add(first, 0);
            add(first, 1);
            add(first, 2);
            add(first, 3);
        }
        for index in 4 * turns..depth {
            add(index, 0);
        }
    }

    #[inline(always)]
    pub(super) fn store(self, output: &mut RowsMut) {
        for row in 0..ROWS {
            for panel in 0..PANELS {
                *output.vector(row, panel) = self.simd.store(self.vectors[row][panel]);
            }
        }
    }
}
