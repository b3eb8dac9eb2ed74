//! Keys and values as quants of 16 bits, for processors that multiply those faster than floats.
//!
//! A word has two of a key's dimensions, or one dimension of two tokens' values. Each key and each value has a scale,
//! which is a power of two. As in [`int16`](crate::kernels::int16), the exponents take the lowest bits of quants:
//! the key's are in its first 8, and the value's in the key's next 8.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice};
use plimsoll_model::{BLOCK_TOKENS, LANES, MAX_HEAD_DIM, padded};
use plimsoll_packed::{Vector, largest_magnitude, nearest_quant};

use super::{Format, SPAN, Scattered, Slot, Span};
use crate::kernels::int16::{EXPONENT_VECTORS, LONGEST, exponent_above, exponent_bits, scales_in, steps};
use crate::kernels::rounding::{HIGHEST, QUAD, least_scale, round_group};
use crate::kernels::softmax::sum;
use crate::kernels::tile::{Factor, Output, multiply};
use crate::matrix::{Rows, RowsMut, Scratch, array, slices};
use crate::simd::Simd;

const IN_ORDER: [usize; QUAD] = [0, 1, 2, 3];
/// The largest quant of a value, and the most that a span's weights add up to before they are rounded. Their product
/// fits 32 bits.
const LARGEST_VALUE: f32 = 8192.0;
const ALL_WEIGHTS: f32 = ((1 << 18) - SPAN) as f32;
/// The quads of tokens in a block.
const QUADS: usize = BLOCK_TOKENS / QUAD;

/// Whether a head of `dim` can take this form.
pub(crate) fn holds_in_integers(dim: usize) -> bool {
    dim.is_multiple_of(QUAD) && dim >= 4 * EXPONENT_VECTORS
}

impl Format for i16 {
    type Vector = Vector;

    #[inline(always)]
    fn write(simd: impl Simd, slot: &mut Slot<Self>, key: &[f32], value: &[f32]) {
        let (token, mut whole) = (slot.token(), Scratch::<MAX_HEAD_DIM>::EMPTY);
        let whole = whole.zeros(padded(key.len()));
        whole[..key.len()].copy_from_slice(key);
        let of_value = (largest_magnitude(value) / LARGEST_VALUE).clamp(f32::MIN_POSITIVE, f32::INFINITY);
        let exponents = [exponent_above(least_scale(simd, whole, LONGEST)), exponent_above(of_value)];
        let [key_steps, value_steps] = exponents.map(steps);
        for (index, pair) in key.as_chunks::<2>().0.iter().enumerate() {
            let bits = exponents.get(index / EXPONENT_VECTORS).map(|&it| exponent_bits(it, index % EXPONENT_VECTORS));
            for (half, &key) in pair.iter().enumerate() {
                // The bit stays a part of the quant, which is the nearest that has it.
                let quant = match bits.map(|bits| (bits >> (16 * half) & 1) as i16) {
                    Some(bit) => nearest_quant((key * key_steps - f32::from(bit)) / 2.0) << 1 | bit,
                    None => nearest_quant(key * key_steps),
                };
                // SAFETY: this word of each vector of keys is the token's.
                unsafe { slot.set_key(2 * (index * LANES + token) + half, quant) };
            }
        }
        for (dimension, &value) in value.iter().enumerate() {
            let vector = (dimension / LANES * BLOCK_TOKENS + token) / 2;
            // SAFETY: and so is this half of each word, in one vector of each panel of values.
            unsafe {
                slot.set_value(2 * (vector * LANES + dimension % LANES) + token % 2, nearest_quant(value * value_steps))
            };
        }
    }

    fn prepare(simd: impl Simd, query: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || round_group(query, least_scale(simd, query, LONGEST), IN_ORDER),
        );
    }

    fn score(simd: impl Simd, span: &Span<Self>, queries: Rows, scores: RowsMut) {
        let mut scales = Scratch::EMPTY;
        let keys = Keys { blocks: span.keys, quads: span.dim / QUAD, scales: scales_of(simd, span, 0, &mut scales) };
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
                for row in weights.chunks_exact_mut(stride) {
                    let row = &mut row[whole.clone()];
                    row.iter_mut().zip(&*scales).for_each(|(weight, scale)| *weight *= scale);
                    let least = (largest_magnitude(row) * HIGHEST.recip()).max(f32::MIN_POSITIVE);
                    round_group(row, (sum(simd, row) * ALL_WEIGHTS.recip()).clamp(least, f32::INFINITY), IN_ORDER);
                }
            },
        );
        let weights = Rows::new(weights, whole.end, stride);
        let weights = weights.window(0..weights.count, whole);
        multiply(simd, weights, Values(span.values), 0..padded(span.dim) / LANES, sums, Output::Add);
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

/// The sums of a tile, while they are in registers.
struct Totals<S: Simd, const ROWS: usize, const PANELS: usize>([[S::Totals; PANELS]; ROWS]);

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl<S: Simd, const ROWS: usize, const PANELS: usize> Totals<S, ROWS, PANELS> {
    /// Adds the matmul of so many `quads` of `rows` and `panels`. It asks for as much again from `ahead` on.
    #[inline(always)]
    fn add(
        &mut self,
        simd: S,
        quads: usize,
        rows: [&[f32]; ROWS],
        panels: [&[Vector]; PANELS],
        ahead: [*const Vector; PANELS],
    ) {
        let rows: [&[[i32; 2]]; ROWS] = slices(|row| cast_slice(&rows[row][..2 * quads]));
        let panels: [&[[Vector; 2]]; PANELS] = slices(|panel| panels[panel][..2 * quads].as_chunks().0);
        for quad in 0..quads {
            for panel in 0..PANELS {
                simd.prefetch(ahead[panel].wrapping_add(2 * quad).cast());
                simd.prefetch(ahead[panel].wrapping_add(2 * quad + 1).cast());
                // SAFETY: each panel was cut to this many quads.
                let quants = simd.load_wide_quants(unsafe { panels[panel].get_unchecked(quad) });
                for row in 0..ROWS {
                    // SAFETY: and so was each row.
                    let inputs = unsafe { rows[row].get_unchecked(quad) };
                    self.0[row][panel] = simd.add_quants(quants, inputs, self.0[row][panel]);
                }
            }
        }
    }
}

/// Each block is a panel.
#[derive(Clone, Copy)]
struct Keys<'a> {
    blocks: Scattered<'a, Vector>,
    quads: usize,
    scales: &'a [f32],
}

/// Each block has 16 inputs of every panel.
#[derive(Clone, Copy)]
struct Values<'a>(Scattered<'a, Vector>);

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl Factor for Keys<'_> {
    const ROWS: usize = 4;

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        _: Output,
    ) {
        let (rows, mut totals) =
            (input.first::<ROWS>(), Totals::<S, ROWS, PANELS>([[Zeroable::zeroed(); PANELS]; ROWS]));
        let ahead = array(std::ptr::null(), |panel| self.blocks.ahead(first + PANELS + panel));
        totals.add(
            simd,
            self.quads,
            slices(|row| &rows[row][1..]),
            slices(|panel| self.blocks.block(first + panel)),
            ahead,
        );
        for panel in 0..PANELS {
            let (scales, zero) = (simd.load(&self.scales.as_chunks().0[first + panel]), simd.splat(-0.0));
            for row in 0..ROWS {
                let scaled = simd.mul_add(simd.load_totals(totals.0[row][panel]), scales, zero);
                *output.vector(row, panel) = simd.store(simd.mul_add(scaled, simd.splat(rows[row][0]), zero));
            }
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and index registers")]
impl Factor for Values<'_> {
    const ROWS: usize = 4;

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        _: Output,
    ) {
        let (rows, mut totals) =
            (input.first::<ROWS>(), Totals::<S, ROWS, PANELS>([[Zeroable::zeroed(); PANELS]; ROWS]));
        // Knowing their number, the compiler would unroll a block's quads, and spill the totals.
        let (quads, place) = (std::hint::black_box(QUADS), |panel| (first + panel) * 2 * QUADS);
        for index in 0..input.width / BLOCK_TOKENS {
            let ahead = array(std::ptr::null(), |panel| self.0.ahead(index + 1).wrapping_add(place(panel)));
            let panels = slices(|panel| &self.0.block(index)[place(panel)..]);
            totals.add(simd, quads, slices(|row| &rows[row][1 + index * 2 * QUADS..]), panels, ahead);
        }
        for panel in 0..PANELS {
            for row in 0..ROWS {
                let (total, sums) = (simd.load_totals(totals.0[row][panel]), output.vector(row, panel));
                *sums = simd.store(simd.mul_add(total, simd.splat(rows[row][0]), simd.load(sums)));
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
            let (mut scores, mut sums) = (vec![0.0; length], vec![0.0; padded(dim)]);
            F::prepare(simd, &mut query);
            F::score(simd, &span, Rows::new(&query, query.len(), query.len()), RowsMut::new(&mut scores, length));
            F::weigh(simd, &span, &mut weights, length, 0..self.weights.len(), RowsMut::new(&mut sums, padded(dim)));
            [scores[..self.weights.len()].to_vec(), sums[..dim].to_vec()]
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
        for size in [1.0, -1.0, 0.9999, 1.0001, LONGEST / 65_536.0, -LONGEST / 65_537.0] {
            [1, 8, 9, SPAN].into_iter().for_each(|tokens| Case::new(64, tokens, || size).check());
        }
    }

    #[test]
    fn damage_shows_unless_it_is_past_the_sequence_in_its_last_block() {
        for (part, damaged) in [0, 1].into_iter().flat_map(|part| [f32::NAN, f32::NEG_INFINITY].map(|it| (part, it))) {
            let mut case = Case::new(32, 20, || 0.5);
            case.tokens[19][part][30] = damaged;
            with_each_simd!(|simd| assert!(case.results::<i16>(simd)[part].iter().any(|result| result.is_nan())));
            case.weights.pop();
            case.check();
        }
    }
}
