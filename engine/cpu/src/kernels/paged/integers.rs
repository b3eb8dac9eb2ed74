//! Keys and values as quants of 16 bits, for processors that multiply those faster than floats.
//!
//! A word has two of a key's dimensions, or one dimension of two tokens' values. Each key and each value has a scale,
//! which is a power of two. As in [`int16`](crate::kernels::int16), the exponents take the lowest bits of quants:
//! the key's are in its first 8, and the value's in the key's next 8.

use std::ops::Range;

use bytemuck::cast;
use plimsoll_model::{BLOCK_TOKENS, LANES, MAX_HEAD_DIM, padded};
use plimsoll_packed::{Vector, largest_magnitude, nearest_quant};

use super::{Format, QUERIES, SPAN, Scattered, Slot, Span};
use crate::kernels::int16::{EXPONENT_VECTORS, exponent_above, exponent_bits, scales_in, steps};
use crate::kernels::rounding::{QUAD, QuantLimits, Rounded, round_group};
use crate::kernels::softmax::{fold_lanes, largest_lane};
use crate::kernels::tile::{Factor, Output, Pass, multiply};
use crate::kernels::totals::Totals;
use crate::matrix::{Rows, RowsMut, Scratch, array, slices};
use crate::simd::Simd;

const IN_ORDER: [usize; QUAD] = [0, 1, 2, 3];
/// The largest quant of a value, and the most that a span's weights add up to before they are rounded. Their product
/// fits 32 bits.
const LARGEST_VALUE: f32 = 8192.0;
const ALL_WEIGHTS: f32 = ((1 << 18) - SPAN) as f32;
/// A weight plus a value fits 16 bits.
const LARGEST_WEIGHT: f32 = 32_766.0 - LARGEST_VALUE;
/// The quads of tokens in a block.
const QUADS: usize = BLOCK_TOKENS / QUAD;
const BLOCKS: usize = SPAN / BLOCK_TOKENS;

/// Whether a head of `dim` can take this form.
pub(crate) fn holds_in_integers(dim: usize) -> bool {
    dim.is_multiple_of(QUAD) && dim >= 4 * EXPONENT_VECTORS
}

impl Format for i16 {
    type Vector = Vector;

    #[inline(always)]
    fn write(simd: impl Simd, slot: &mut Slot<Self>, key: &[f32], value: &[f32]) {
        let (token, pairs, mut rooms) = (slot.token, key.len() / 2, [Scratch::<MAX_HEAD_DIM>::EMPTY; 2]);
        let [key_room, value_room] = &mut rooms;
        let (key, value) = (key_room.padded(key), value_room.padded(value));
        let of_value = (largest_magnitude(value) * LARGEST_VALUE.recip()).clamp(f32::MIN_POSITIVE, f32::INFINITY);
        let exponents = [exponent_above(QuantLimits::WIDE.least_scale(simd, key)), exponent_above(of_value)];
        let [key_steps, value_steps] = exponents.map(steps);
        let bits: [u32; LANES / 2] =
            array(0, |word| exponent_bits(exponents[word / EXPONENT_VECTORS], word % EXPONENT_VECTORS));
        let bits: [i16; LANES] = cast(bits);
        for (index, (key, value)) in key.as_chunks::<LANES>().0.iter().zip(value.as_chunks::<LANES>().0).enumerate() {
            let key: [i16; LANES] = match index {
                // A bit stays a part of its quant, which is the nearest that has it.
                0 => array(0, |at| nearest_quant((key[at] * key_steps - f32::from(bits[at])) / 2.0) << 1 | bits[at]),
                _ => array(0, |at| nearest_quant(key[at] * key_steps)),
            };
            let words = &key.as_chunks::<2>().0[..(pairs - index * LANES / 2).min(LANES / 2)];
            // SAFETY: this word of each vector of keys is the token's.
            unsafe { slot.set_keys(index * LANES * LANES + 2 * token, 2 * LANES, words) };
            // A NaN could give any quant, and one past the limit would spoil the block's next sequence.
            let value: [_; LANES] =
                array([0], |at| [if value_steps == 0.0 { 0 } else { nearest_quant(value[at] * value_steps) }]);
            // SAFETY: and so is this half of each word, in one vector of each panel of values.
            unsafe { slot.set_values((index * BLOCK_TOKENS + token / 2 * 2) * LANES + token % 2, 2, &value) };
        }
    }

    fn prepare(simd: impl Simd, query: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || round_group(simd, query, QuantLimits::WIDE.least_scale(simd, query), IN_ORDER),
        );
    }

    fn score(simd: impl Simd, span: &Span<Self>, queries: Rows, scores: RowsMut) {
        let mut scales = Scratch::EMPTY;
        let scales = scales_of(simd, span, 0, &mut scales);
        let keys = Keys { blocks: span.keys, quads: span.dim / QUAD, scales, is_first_pass: true };
        multiply(simd, queries, keys, 0..span.keys.blocks.len(), scores, Output::Replace);
    }

    fn weigh(
        simd: impl Simd,
        span: &Span<Self>,
        weights: &mut [f32],
        stride: usize,
        columns: Range<usize>,
        sums: RowsMut,
    ) {
        let (mut scales, whole) = (Scratch::EMPTY, columns.start..padded(columns.end));
        let scales = scales_of(simd, span, EXPONENT_VECTORS, &mut scales);
        // The rest of the last block is another sequence's, and even a weight of 0 would let its NaN through.
        scales[columns.len()..].fill(0.0);
        simd.vectorize(
            #[inline(always)]
            || {
                let mut of_rows = [0.0; QUERIES];
                for (row, of_row) in weights.chunks_exact_mut(stride).zip(&mut of_rows) {
                    let row = &mut row[whole.clone()];
                    let [mut sums, mut most] = [simd.splat(0.0); 2];
                    for (weights, scales) in row.as_chunks_mut().0.iter_mut().zip(scales.as_chunks().0) {
                        let scaled = simd.mul_add(simd.load(weights), simd.load(scales), simd.splat(-0.0));
                        (sums, most) = (simd.mul_add(scaled, simd.splat(1.0), sums), simd.max(scaled, most));
                        *weights = simd.store(scaled);
                    }
                    let least = (largest_lane(simd.store(most)) * LARGEST_WEIGHT.recip()).max(f32::MIN_POSITIVE);
                    let of_all = fold_lanes(simd.store(sums), |sum, lane| sum + lane) * ALL_WEIGHTS.recip();
                    *of_row = if of_all < least { least } else { of_all };
                }
                for (index, row) in weights.chunks_exact_mut(stride).enumerate() {
                    round_group(simd, &mut row[whole.clone()], of_rows[index], IN_ORDER);
                }
            },
        );
        let weights = Rows::new(weights, whole.end, stride);
        let weights = weights.window(0..weights.count, whole);
        let (blocks, panels) = (span.values.blocks.len(), padded(span.dim) / LANES);
        let start = |index: usize| span.values.block(index.min(blocks - 1))[..2 * QUADS * panels].as_ptr().cast();
        let values = Values { starts: &std::array::from_fn(start), blocks, panels, is_first_pass: true };
        multiply(simd, weights, values, 0..panels, sums, Output::Add);
    }
}

/// The scale of each token, whose exponent is in the keys' vectors from `first` on.
fn scales_of<'a>(simd: impl Simd, span: &Span<i16>, first: usize, room: &'a mut Scratch<SPAN>) -> &'a mut [f32] {
    let scales = room.zeros(span.keys.blocks.len() * LANES);
    simd.vectorize(
        #[inline(always)]
        || {
            for (index, scales) in scales.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                // Infinity becomes NaN, or a damaged key could score -∞ and go unseen.
                let found = simd.load(&scales_in(&span.keys.block(index)[first..]));
                *scales = simd.store(simd.mul_add(found, simd.splat(0.0), found));
            }
        },
    );
    scales
}

/// The weights of a panel's outputs and a quad of inputs.
type Quad = [Vector; 2];

/// Adds the matmul of so many `quads` of `rows` and some panels, which `locate` finds by panel and quad.
/// Only the first of the passes over the panels asks for what `ahead` gives.
///
/// # Safety
/// `locate` must give valid pointers.
#[inline(always)]
unsafe fn totals<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    (rows, quads): (&[Rounded; ROWS], usize),
    locate: impl Fn(usize, usize) -> *const Quad,
    (is_first_pass, ahead): (bool, impl Fn(usize, usize) -> *const Quad),
) -> Totals<S, ROWS, PANELS> {
    let (mut totals, rows) = (Totals::new(simd), slices::<_, ROWS>(|row| rows[row].quads(quads)));
    for quad in 0..quads {
        if is_first_pass {
            for panel in 0..PANELS {
                let vectors = ahead(panel, quad).cast::<Vector>();
                simd.prefetch(vectors.cast());
                simd.prefetch(vectors.wrapping_add(1).cast());
            }
        }
        totals.add(
            // SAFETY: the caller vouches for it.
            #[inline(always)]
            |panel| simd.load_wide_quants(unsafe { &*locate(panel, quad) }),
            // SAFETY: each row was cut to this many quads.
            |row| unsafe { rows[row].get_unchecked(quad) },
        );
    }
    totals
}

/// Each block is a panel.
#[derive(Clone, Copy)]
struct Keys<'a> {
    blocks: Scattered<'a, Vector>,
    quads: usize,
    scales: &'a [f32],
    is_first_pass: bool,
}

/// Each block has 16 inputs of every panel.
#[derive(Clone, Copy)]
struct Values<'a> {
    /// Where each of so many `blocks` starts. The last repeats to the end.
    starts: &'a [*const Quad; BLOCKS + 1],
    blocks: usize,
    panels: usize,
    is_first_pass: bool,
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl Factor for Keys<'_> {
    const ROWS: usize = 4;

    #[inline(always)]
    fn during(self, pass: Pass) -> Self {
        Self { is_first_pass: pass.index == 0, ..self }
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        _: Output,
    ) {
        let rows = input.first::<ROWS>().map(Rounded);
        let panels: [_; PANELS] = slices(|panel| &self.blocks.block(first + panel)[..2 * self.quads]);
        let locate = |panel: usize, quad| panels[panel].as_ptr().cast::<Quad>().wrapping_add(quad);
        let next: [_; PANELS] = array(std::ptr::null(), |panel| self.blocks.ahead(first + PANELS + panel));
        let ahead = |panel: usize, quad| next[panel].cast::<Quad>().wrapping_add(quad);
        // SAFETY: each panel was cut to this many quads.
        let totals =
            unsafe { totals::<S, ROWS, PANELS>(simd, (&rows, self.quads), locate, (self.is_first_pass, ahead)) };
        let (scales, zero) = (&self.scales.as_chunks().0[first..][..PANELS], simd.splat(-0.0));
        let scales: [_; PANELS] = array(zero, |panel| simd.load(&scales[panel]));
        for row in 0..ROWS {
            let scale = simd.splat(rows[row].scale());
            for panel in 0..PANELS {
                let scaled = simd.mul_add(totals.get(row, rows[row], panel), scales[panel], zero);
                *output.vector(row, panel) = simd.store(simd.mul_add(scaled, scale, zero));
            }
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl Factor for Values<'_> {
    const ROWS: usize = 4;

    #[inline(always)]
    fn during(self, pass: Pass) -> Self {
        Self { is_first_pass: pass.index == 0, ..self }
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        _: Output,
    ) {
        assert!(first + PANELS <= self.panels && self.blocks <= BLOCKS);
        let rows = input.first::<ROWS>().map(Rounded);
        let locate =
            |panel: usize, quad: usize| self.starts[quad / QUADS].wrapping_add((first + panel) * QUADS + quad % QUADS);
        let ahead = (self.is_first_pass, |panel, quad| locate(panel, quad + QUADS));
        // SAFETY: each block has this many panels.
        let totals = unsafe { totals::<S, ROWS, PANELS>(simd, (&rows, self.blocks * QUADS), locate, ahead) };
        for row in 0..ROWS {
            let scale = simd.splat(rows[row].scale());
            for panel in 0..PANELS {
                let sums = output.vector(row, panel);
                *sums = simd.store(simd.mul_add(totals.get(row, rows[row], panel), scale, simd.load(sums)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_model::Heads;

    use super::*;
    use crate::kernels::paged::{Pages, PagesMut};
    use crate::kernels::with_each_simd;
    use crate::matrix::Shared;

    /// One head's keys and values, a query, and the weights of the first tokens.
    struct Case {
        tokens: Vec<[Vec<f32>; 2]>,
        query: Vec<f32>,
        weights: Vec<f32>,
    }

    impl Case {
        fn new(dim: usize, tokens: usize, mut next: impl FnMut() -> f32) -> Self {
            let mut vector = |length| Vec::from_iter(std::iter::repeat_with(&mut next).take(length));
            let (query, weights) = (vector(dim), vector(tokens).into_iter().map(f32::abs).collect());
            Self { tokens: (0..tokens).map(|_| [vector(dim), vector(dim)]).collect(), query, weights }
        }

        /// The scores, and the weighted sum of the values.
        fn results<F: Format>(&self, simd: impl Simd) -> [Vec<f32>; 2] {
            let (dim, length) = (self.query.len(), padded(self.tokens.len()));
            let shape = Heads { heads: 1, kv_heads: 1, head_dim: dim };
            let [mut keys, mut values] = [dim, padded(dim)].map(|width| vec![0u32; width * length]);
            let [keys, values] = [&mut keys, &mut values].map(|words| bytemuck::cast_slice_mut::<_, F>(words));
            let pages = PagesMut { shape, keys: Shared::new(keys), values: Shared::new(values) };
            for (slot, [key, value]) in self.tokens.iter().enumerate() {
                // SAFETY: there is no other thread.
                unsafe { pages.write(simd, slot, &[&self.query[..], key, value].concat()) };
            }
            let blocks = Vec::from_iter(0..(length / BLOCK_TOKENS) as u32);
            let span = Pages { shape, keys, values }.span(0, &blocks);
            let (mut query, mut weights) = (self.query.clone(), self.weights.clone());
            query.resize(padded(dim), 0.0);
            weights.resize(length, 0.0);
            F::prepare(simd, &mut query);
            // One row and several go by different tiles.
            let [alone, among] = [1, 4].map(|rows| {
                let (queries, mut weights) = (query.repeat(rows), weights.repeat(rows));
                let (mut scores, mut sums) = (vec![0.0; rows * length], vec![0.0; rows * padded(dim)]);
                F::score(simd, &span, Rows::new(&queries, query.len(), query.len()), RowsMut::new(&mut scores, length));
                F::weigh(
                    simd,
                    &span,
                    &mut weights,
                    length,
                    0..self.weights.len(),
                    RowsMut::new(&mut sums, padded(dim)),
                );
                [scores[..self.weights.len()].to_vec(), sums[..dim].to_vec()]
            });
            assert_eq!(format!("{alone:?}"), format!("{among:?}"));
            alone
        }

        fn check(&self) {
            with_each_simd!(|simd| {
                for (got, exact) in self.results::<i16>(simd).into_iter().zip(self.results::<f32>(simd)) {
                    let most = 1e-3 * largest_magnitude(&exact);
                    assert!(
                        got.iter().zip(&exact).all(|(got, exact)| (got - exact).abs() <= most),
                        "{got:?}, not {exact:?}"
                    );
                }
            });
        }
    }

    #[test]
    fn heads_of_any_size_and_magnitude_agree_with_f32() {
        let mut random = fastrand::Rng::with_seed(1);
        for (dim, tokens) in [(16, 9), (20, 17), (64, SPAN), (128, 100), (MAX_HEAD_DIM, 33)] {
            for size in [1e-12, 1.0, 1e6] {
                Case::new(dim, tokens, || (random.f32() - 0.5) * size).check();
            }
        }
    }

    /// A sum is largest when all its terms are alike, and only just fit their scale.
    #[test]
    fn the_largest_sums_do_not_overflow() {
        for size in
            [1.0, -1.0, 0.9999, 1.0001, QuantLimits::WIDE.longest / 65_536.0, -QuantLimits::WIDE.longest / 65_537.0]
        {
            [1, 8, 9, SPAN].into_iter().for_each(|tokens| Case::new(64, tokens, || size).check());
        }
    }

    #[test]
    fn the_largest_quant_plus_the_largest_of_the_other_side_does_not_overflow() {
        let spike =
            |length, place, size| Vec::from_iter((0..length).map(|at| if at == place { size } else { size / 64.0 }));
        for (place, size) in (0..QUAD).flat_map(|place| [0.9998, 1.0].map(|size| (place, size))) {
            let tokens = vec![[spike(64, 20, size), vec![size; 64]]; 64];
            Case { tokens, query: spike(64, 20 + place, 1.0), weights: spike(64, place, 1.0) }.check();
        }
    }

    #[test]
    fn damage_shows_unless_it_is_past_the_sequence_in_its_last_block() {
        for (part, damaged) in [0, 1]
            .into_iter()
            .flat_map(|part| [f32::NAN, f32::from_bits(0x7fc0_7fff), f32::NEG_INFINITY].map(|it| (part, it)))
        {
            let mut case = Case::new(64, 20, || 0.5);
            case.tokens[19][part][30] = damaged;
            with_each_simd!(|simd| assert!(case.results::<i16>(simd)[part].iter().any(|result| result.is_nan())));
            case.weights.pop();
            case.check();
        }
    }
}
