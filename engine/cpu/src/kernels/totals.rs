//! The micro-kernel in integers: a few rows times a few panels, with the totals in registers.
//!
//! A processor that has more adders than multipliers does some panels by Winograd's inner product:
//!
//! ```text
//! w₀x₀ + w₁x₁ = (w₀ + x₁)(w₁ + x₀) - w₀w₁ - x₀x₁
//! ```
//!
//! All rows share the *weight term* w₀w₁, and all panels the *input term* x₀x₁, so that halves the multiplications.
//! The totals are the same to the bit as long as a weight plus an input fits 16 bits, which the
//! [`QuantLimits`](super::rounding::QuantLimits) of rounding see to.

use bytemuck::{Zeroable, cast};
use plimsoll_plan::LANES;

use super::rounding::Rounded;
use crate::matrix::array;
use crate::simd::Simd;

/// A tile of the output, while it is in registers.
pub(crate) struct Totals<S: Simd, const ROWS: usize, const PANELS: usize> {
    simd: S,
    vectors: [[S::Totals; PANELS]; ROWS],
    weight_terms: [S::Totals; PANELS],
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Totals<S, ROWS, PANELS> {
    /// How many of the first panels go by Winograd's inner product. One plain panel keeps the multipliers as busy as
    /// the adders. With fewer rows, the weight terms would cost the gain.
    const CROSSED: usize = if S::WINOGRAD && ROWS >= 3 && PANELS >= 3 { PANELS - 1 } else { 0 };

    #[inline(always)]
    pub(crate) fn new(simd: S) -> Self {
        let zeros = [S::Totals::zeroed(); PANELS];
        Self { simd, vectors: [zeros; ROWS], weight_terms: zeros }
    }

    /// Adds one quad: the `quants` of each panel times the `inputs` of each row.
    #[inline(always)]
    pub(crate) fn add<'a>(&mut self, quants: impl Fn(usize) -> S::Quants, inputs: impl Fn(usize) -> &'a [i32; 2]) {
        let simd = self.simd;
        if Self::CROSSED == 0 {
            for panel in 0..PANELS {
                let quants = quants(panel);
                for row in 0..ROWS {
                    self.vectors[row][panel] = simd.add_quants(quants, inputs(row), self.vectors[row][panel]);
                }
            }
            return;
        }
        // A row at a time, since these tiles have no registers for all the rows' inputs.
        let quants: [_; PANELS] = array(quants(0), quants);
        for panel in 0..Self::CROSSED {
            self.weight_terms[panel] = simd.add_crossed(quants[panel], &[0; 2], self.weight_terms[panel]);
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                let totals = &mut self.vectors[row][panel];
                *totals = if panel < Self::CROSSED {
                    simd.add_crossed(quants[panel], inputs(row), *totals)
                } else {
                    simd.add_quants(quants[panel], inputs(row), *totals)
                };
            }
        }
    }

    /// The totals of one panel and one `row`, whose whole `group` has been added.
    #[inline(always)]
    pub(super) fn get(&self, row: usize, group: Rounded, panel: usize) -> S::Vector {
        let [totals, terms]: [[i32; LANES]; 2] = [cast(self.vectors[row][panel]), cast(self.weight_terms[panel])];
        let input_term = if panel < Self::CROSSED { group.input_term() } else { 0 };
        let totals: [i32; LANES] = array(0, |lane| totals[lane].wrapping_sub(terms[lane]).wrapping_sub(input_term));
        self.simd.load_totals(cast(totals))
    }
}
