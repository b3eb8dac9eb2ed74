//! Matmuls in integers, for weights that are a quantised value, or *quant*, times a scale. The inputs are rounded
//! to 16-bit quants, a group at a time. Each group is then summed exactly, and the two scales multiply its sum.

use std::marker::PhantomData;
use std::ops::Range;

use plimsoll_packed::Vector;
use plimsoll_plan::LANES;

use super::matmul::Multiplier;
use super::rounding::{QUAD, QuantLimits, Rounded};
use super::sums::Sums;
use super::tile::{Factor, Output, Pass, TILE_PANELS, multiply, prefetch_distance, widest};
use super::totals::Totals;
use crate::matrix::{Rows, RowsMut, array, slices, unrolled};
use crate::simd::{INPUT_ORDER, Simd};

/// How a panel holds its quants and scales.
pub(crate) trait Form: Copy + Sync {
    /// The inputs that are summed in integers. A multiple of [`LANES`].
    const GROUP: usize;
    /// The vectors of a group before its quants.
    const HEADER: usize;
    /// The fewest quads that fill whole vectors make a *run*. These are its quads, and its vectors.
    const RUN_QUADS: usize = 1;
    const RUN_VECTORS: usize;
    const RUN: usize = Self::RUN_QUADS * QUAD;
    const GROUP_VECTORS: usize = Self::HEADER + Self::GROUP / Self::RUN * Self::RUN_VECTORS;
    /// The runs at the start of a panel that have bits of its scales among their quants.
    const SCALE_RUNS: usize = 0;
    /// The order in which it has the inputs of a quad.
    const ORDER: [usize; QUAD] = INPUT_ORDER;
    /// Whether a weight is `(quant - zero) * scale`, with the zero point in the low 4 bits of a group's header.
    const HAS_ZEROS: bool = false;
    /// How its inputs are rounded.
    const INPUTS: QuantLimits;

    /// The quants of one `quad` in the vectors of a `run`, which may be one of the `SCALE_RUNS`.
    fn quants<S: Simd>(simd: S, run: &[Vector], quad: usize, has_scale: bool) -> S::Quants;
    /// Gives the scales of any group of `panel`.
    fn scales(panel: &[Vector]) -> impl Fn(&[Vector]) -> [f32; LANES] + Copy;
    /// The weights of one output, the slow way.
    fn weights(panel: &[Vector], output: usize) -> impl Iterator<Item = f32>;
}

/// A matrix in the form `F`. It takes rows that [`round_inputs`](super::rounding::round_inputs) has rounded.
#[derive(Clone, Copy)]
pub(crate) struct Integers<'a, F> {
    vectors: &'a [Vector],
    /// Vectors in one panel.
    stride: usize,
    /// The input that a row's first value is for.
    from: usize,
    /// The panel that the task starts with, which no tile has asked for.
    cold: usize,
    pass: Pass,
    form: PhantomData<F>,
}

impl<'a, F: Form> Integers<'a, F> {
    /// All the panels in `words`, which have `width` for each output.
    pub(crate) fn new(words: &'a [u32], width: usize) -> Self {
        Self {
            vectors: words.as_chunks().0,
            stride: width,
            from: 0,
            cold: 0,
            pass: Pass { index: 0, count: 1 },
            form: PhantomData,
        }
    }

    /// The weights of one output, and then any that fill up its last group.
    pub(crate) fn output(self, output: usize) -> impl Iterator<Item = f32> {
        F::weights(self.panel(output / LANES), output % LANES)
    }

    /// What the tile of the panels from `first` on asks for, from the `place` of its `inputs` on.
    ///
    /// Left alone, the first pass over a panel would wait for memory, and the others would leave it idle. So each
    /// pass asks for its share of the next panels, unless its own are yet to come.
    #[inline(always)]
    fn prefetcher<const ROWS: usize, const PANELS: usize>(
        self,
        first: usize,
        place: usize,
        inputs: usize,
    ) -> Prefetcher {
        let (own, Pass { index, count }) = (self.panel(first).as_ptr().wrapping_add(place), self.pass);
        let step = F::GROUP_VECTORS * size_of::<Vector>() / (F::GROUP / F::RUN);
        if count == 1 || (index == 0 && first == self.cold) {
            let at = own.wrapping_byte_add(prefetch_distance(ROWS * F::RUN_QUADS, PANELS).unwrap_or(0));
            return Prefetcher { at, step, stride: Some(self.stride) };
        }
        // With enough passes, each takes a part of one panel, which needs fewer instructions.
        let (panel, part, parts, stride) = match count / PANELS {
            parts @ 2.. => (index % PANELS, index / PANELS % parts, parts, None),
            _ => (0, index, count, Some(self.stride)),
        };
        let (next, step) = (own.wrapping_add((PANELS + panel) * self.stride), step.div_ceil(parts));
        Prefetcher { at: next.wrapping_byte_add(part * step * (inputs / F::RUN)), step, stride }
    }

    #[inline(always)]
    fn panel(self, index: usize) -> &'a [Vector] {
        &self.vectors[index * self.stride..][..self.stride]
    }
}

/// Asks for weights, `step` bytes with each run.
struct Prefetcher {
    at: *const Vector,
    step: usize,
    /// If it asks in each of a tile's panels, the vectors between them. If not, a step is at most a cache line.
    stride: Option<usize>,
}

impl Prefetcher {
    #[inline(always)]
    fn advance<F: Form, const PANELS: usize>(&mut self, simd: impl Simd) {
        simd.prefetch(self.at.cast());
        if let Some(stride) = self.stride {
            (1..PANELS).for_each(|panel| simd.prefetch(self.at.wrapping_add(panel * stride).cast()));
            if F::RUN_VECTORS > 1 && self.step > size_of::<Vector>() {
                (0..PANELS).for_each(|panel| simd.prefetch(self.at.wrapping_add(panel * stride + 1).cast()));
            }
        }
        self.at = self.at.wrapping_byte_add(self.step);
    }
}

impl<F: Form> Factor for Integers<'_, F> {
    /// A quad of weights takes twice the registers of a vector.
    const ROWS: usize = 4;
    const HAS_TALL_TILES: bool = true;

    #[inline(always)]
    fn during(self, pass: Pass) -> Self {
        Self { pass, ..self }
    }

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
        if mode == Output::Replace {
            Sums::<S, ROWS, PANELS>::new(simd, &mut output, mode).store(&mut output);
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                simd.prefetch(output.vector(row, panel).as_ptr().wrapping_add(PANELS * LANES).cast());
            }
        }
        let (rows, panels) = (input.first::<ROWS>(), slices::<_, PANELS>(|panel| self.panel(first + panel)));
        let scales: [_; PANELS] = array(F::scales(panels[0]), |panel| F::scales(panels[panel]));
        let mut place = self.from / F::GROUP * F::GROUP_VECTORS;
        let mut prefetcher = self.prefetcher::<ROWS, PANELS>(first, place, input.width);
        for start in (0..input.width).step_by(F::GROUP) {
            let length = F::GROUP.min(input.width - start);
            let runs = ((self.stride - place - F::HEADER) / F::RUN_VECTORS).min(length / F::RUN);
            let groups: [_; PANELS] = slices(|panel| &panels[panel][place..][..F::HEADER + runs * F::RUN_VECTORS]);
            let rounded: [_; ROWS] = array(Rounded(&[]), |row| Rounded(&rows[row][start..][..length]));
            let inputs: [_; ROWS] = slices(|row| rounded[row].quads(F::RUN_QUADS * runs));
            let mut totals = Totals::<S, ROWS, PANELS>::new(simd);
            let mut add = {
                #[inline(always)]
                |run: usize, has_scale: bool| {
                    // Each quad of a run is as much work as a row.
                    if prefetch_distance(ROWS * F::RUN_QUADS, PANELS).is_some() {
                        prefetcher.advance::<F, PANELS>(simd);
                    }
                    let at = F::HEADER + run * F::RUN_VECTORS;
                    // SAFETY: each group was cut to this many runs.
                    let stored = |panel: usize| unsafe { groups[panel].get_unchecked(at..at + F::RUN_VECTORS) };
                    unrolled(
                        F::RUN_QUADS,
                        #[inline(always)]
                        |quad| {
                            totals.add(
                                #[inline(always)]
                                |panel| F::quants(simd, stored(panel), quad, has_scale),
                                // SAFETY: and so was each row.
                                |row| unsafe { inputs[row].get_unchecked(run * F::RUN_QUADS + quad) },
                            );
                        },
                    );
                }
            };
            let with_scale = if place == 0 { F::SCALE_RUNS.min(runs) } else { 0 };
            for run in 0..with_scale {
                add(run, true);
            }
            for run in with_scale..runs {
                add(run, false);
            }
            place += F::GROUP_VECTORS;
            let scales: [_; PANELS] = array(simd.splat(0.0), |panel| simd.load(&scales[panel](groups[panel])));
            let zeros: [_; PANELS] = array(simd.splat(0.0), |panel| match F::HAS_ZEROS {
                true => simd.load_nibbles(&groups[panel][0], 0),
                false => simd.splat(0.0),
            });
            unrolled(
                ROWS,
                #[inline(always)]
                |row| {
                    let scale = simd.splat(rounded[row].scale());
                    for panel in 0..PANELS {
                        let mut total = totals.get(row, rounded[row], panel);
                        if F::HAS_ZEROS {
                            total = simd.mul_add(zeros[panel], simd.splat(rounded[row].negated_sum()), total);
                        }
                        let (scaled, sums) =
                            (simd.mul_add(total, scales[panel], simd.splat(-0.0)), output.vector(row, panel));
                        *sums = simd.store(simd.mul_add(scaled, scale, simd.load(sums)));
                    }
                },
            );
        }
    }
}

impl<F: Form> Multiplier for Integers<'_, F> {
    fn panels(self) -> usize {
        self.vectors.len() / self.stride
    }

    fn tile_panels<S: Simd>(rows: usize) -> usize {
        widest::<S, Self>(rows, TILE_PANELS)
    }

    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output) {
        assert!(from.is_multiple_of(F::GROUP));
        multiply(simd, input, Self { from, cold: panels.start, ..self }, panels, output, mode);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use plimsoll_plan::padded;

    use super::*;
    use crate::kernels::matmul::matmul;
    use crate::kernels::matmul::tests::Case;
    use crate::kernels::rounding::round_inputs;
    use crate::kernels::with_each_simd;
    use crate::pool::Pool;

    /// The case's input as a matmul takes it.
    fn rounded<F: Form>(simd: impl Simd, case: &Case) -> Vec<f32> {
        let mut input = case.input.clone();
        input.chunks_mut(case.stride).for_each(|row| round_inputs::<F>(simd, row, case.depth));
        input
    }

    fn matrix<'a, F: Form>(case: &Case, panels: &'a [Vector]) -> Integers<'a, F> {
        Integers::new(panels.as_flattened(), panels.len() / case.outputs.div_ceil(LANES))
    }

    pub(crate) fn results<F: Form>(simd: impl Simd, case: &Case, panels: &[Vector]) -> Vec<f32> {
        let input = rounded::<F>(simd, case);
        let input = Rows::new(&input, padded(case.depth), case.stride);
        let mut output = vec![0.0; input.count * padded(case.outputs)];
        matmul(simd, &mut Pool::new(1).unwrap(), input, matrix::<F>(case, panels), &mut output, Output::Replace);
        output
    }

    /// A tile of the most rows and panels, whose inputs are all 0 but for one of the greatest size. In turn, each
    /// place of a quad has it, with each sign.
    pub(crate) fn spikes(depth: usize) -> impl Iterator<Item = Case> {
        (depth - QUAD..depth).flat_map(move |place| {
            let row = move |size| (0..depth).map(move |input| if input == place { size } else { 0.0 });
            [1.0, -1.0].map(|size| Case {
                input: row(size).cycle().take(6 * depth).collect(),
                depth,
                stride: depth,
                outputs: 9 * LANES,
            })
        })
    }

    /// Compares the matmul of the rounded inputs and `panels` with that of the inputs as they are.
    pub(crate) fn check<F: Form>(case: &Case, panels: &[Vector], tolerance: f64) {
        let matrix = matrix::<F>(case, panels);
        with_each_simd!(|simd| {
            let input = rounded::<F>(simd, case);
            let input = Rows::new(&input, padded(case.depth), case.stride);
            case.check(simd, input, matrix, |output| matrix.output(output).collect(), tolerance);
        });
    }
}
