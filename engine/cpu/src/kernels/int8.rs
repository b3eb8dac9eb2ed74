//! Products with 8-bit weights. The inputs are rounded to 16 bits, which loses far less than the weights have. A
//! group is then summed exactly, in integers, and the two scales multiply its sum.

use std::ops::Range;

use bytemuck::{Zeroable, cast_ref, cast_slice, cast_slice_mut};
use plimsoll_packed::Vector;
use plimsoll_packed::int8::{GROUP, GROUP_VECTORS, LEVELS, round, vectors, weight};
use plimsoll_plan::LANES;

use super::matmul::Multiplier;
use super::sums::Sums;
use super::tile::{Factor, Output, multiply, prefetch_distance};
use crate::matrix::{Rows, RowsMut, slices};
use crate::simd::{INPUT_ORDER, Simd};

/// Rounds the first `width` values of `row` where they lie. Each group becomes its scale, and then its levels in
/// [`INPUT_ORDER`]. The row goes on to whole vectors, and so do the levels, with zeros.
pub(crate) fn round_inputs(simd: impl Simd, row: &mut [f32], width: usize) {
    let row = &mut row[..plimsoll_plan::padded(width)];
    row[width..].fill(0.0);
    simd.vectorize(
        #[inline(always)]
        || {
            for group in row.chunks_mut(GROUP) {
                let mut values = [0.0; GROUP];
                values[..group.len()].copy_from_slice(group);
                let (scale, levels) = round(&values, i16::MAX);
                group[0] = scale;
                let words = cast_slice_mut::<_, i16>(&mut group[1..]).as_chunks_mut::<LEVELS>().0;
                for (word, levels) in words.iter_mut().zip(levels.as_chunks::<LEVELS>().0) {
                    *word = INPUT_ORDER.map(|input| levels[input]);
                }
            }
        },
    );
}

/// A matrix in the form that `plimsoll_packed::int8` describes. It takes rows that [`round_inputs`] has rounded.
#[derive(Clone, Copy)]
pub(crate) struct Int8<'a> {
    vectors: &'a [Vector],
    /// Vectors in one panel.
    stride: usize,
}

impl<'a> Int8<'a> {
    /// All the panels in `words`, which have `width` for each output.
    pub(crate) fn new(words: &'a [u32], width: usize) -> Self {
        Self { vectors: words.as_chunks().0, stride: width }
    }

    /// The weights of one output, and then those that fill up its last group.
    pub(crate) fn output(self, output: usize) -> impl Iterator<Item = f32> + 'a {
        let panel = &self.vectors[output / LANES * self.stride..][..self.stride];
        (0..self.stride / GROUP_VECTORS * GROUP).map(move |input| weight(panel, output % LANES, input))
    }
}

impl Factor for Int8<'_> {
    /// Its weights take twice the registers.
    const ROWS: usize = 4;

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        mode: Output,
    ) {
        Sums::<S, ROWS, PANELS>::new(simd, &mut output, mode).store(&mut output);
        let rows = input.first::<ROWS>();
        for start in (0..input.width).step_by(GROUP) {
            let words = GROUP.min(input.width - start) / LEVELS;
            let groups: [_; PANELS] =
                slices(|panel| &self.vectors[(first + panel) * self.stride + vectors(start)..][..GROUP_VECTORS]);
            let inputs: [&[[i32; 2]]; ROWS] = slices(|row| cast_slice(&rows[row][start + 1..][..2 * words]));
            let mut totals = [[S::Totals::zeroed(); PANELS]; ROWS];
            for word in 0..words {
                for panel in 0..PANELS {
                    let levels = simd.load_levels(&groups[panel][1 + word]);
                    if let Some(bytes) = prefetch_distance(ROWS, PANELS) {
                        simd.prefetch(groups[panel][1 + word].as_ptr().wrapping_byte_add(bytes).cast());
                    }
                    for row in 0..ROWS {
                        // SAFETY: each row was cut to this many words.
                        let inputs = unsafe { inputs[row].get_unchecked(word) };
                        totals[row][panel] = simd.add_levels(levels, inputs, totals[row][panel]);
                    }
                }
            }
            for panel in 0..PANELS {
                let scales = simd.load(cast_ref(&groups[panel][0]));
                for row in 0..ROWS {
                    let scaled = simd.mul_add(simd.load_totals(totals[row][panel]), scales, simd.splat(-0.0));
                    let sums = output.vector(row, panel);
                    *sums = simd.store(simd.mul_add(scaled, simd.splat(rows[row][start]), simd.load(sums)));
                }
            }
        }
    }
}

impl Multiplier for Int8<'_> {
    fn panels(self) -> usize {
        self.vectors.len() / self.stride
    }

    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output) {
        multiply(simd, input, Self { vectors: &self.vectors[vectors(from)..], ..self }, panels, output, mode);
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_packed::int8::set_output;
    use plimsoll_plan::padded;

    use super::*;
    use crate::kernels::matmul::tests::{Case, cases};
    use crate::kernels::with_each_simd;

    fn rounded(outputs: usize, inputs: usize, mut weight: impl FnMut() -> f32) -> Vec<Vector> {
        let stride = vectors(inputs);
        let mut panels = vec![[0; LANES]; padded(outputs) / LANES * stride];
        for output in 0..outputs {
            let weights: Vec<f32> = (0..inputs).map(|_| weight()).collect();
            set_output(&mut panels[output / LANES * stride..][..stride], output % LANES, &weights, |weight| weight);
        }
        panels
    }

    fn check(case: &Case, panels: &[Vector], tolerance: f64) {
        let matrix = Int8::new(panels.as_flattened(), vectors(case.depth));
        with_each_simd!(|simd| {
            let mut input = case.input.clone();
            input.chunks_mut(case.stride).for_each(|row| round_inputs(simd, row, case.depth));
            let input = Rows::new(&input, padded(case.depth), case.stride);
            case.check(simd, input, matrix, |output| matrix.output(output).collect(), tolerance);
        });
    }

    #[test]
    fn ragged_sizes_agree_with_the_rounded_weights_in_f64() {
        let mut random = fastrand::Rng::with_seed(1);
        cases().for_each(|case| check(&case, &rounded(case.outputs, case.depth, || random.f32() - 0.5), 4e-4));
    }

    #[test]
    fn the_largest_levels_do_not_overflow() {
        let case = Case { input: vec![-1.0; GROUP], depth: GROUP, stride: GROUP, outputs: LANES };
        check(&case, &rounded(LANES, GROUP, || -1.0), 1e-4);
    }

    #[test]
    fn an_input_that_is_not_finite_leaves_its_scale_so() {
        with_each_simd!(|simd| for damaged in [f32::NAN, f32::NEG_INFINITY] {
            let mut row = [1.0; LANES];
            row[3] = damaged;
            round_inputs(simd, &mut row, 5);
            assert!(!row[0].is_finite());
        });
    }
}
