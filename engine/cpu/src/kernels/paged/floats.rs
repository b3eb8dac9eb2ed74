//! Keys and values in floats, which are widened to `f32` in registers.

use std::ops::Range;

use plimsoll_model::{BLOCK_TOKENS, LANES, padded};

use super::{Format, Scattered, Slot, Span};
use crate::element::Element;
use crate::kernels::sums::Sums;
use crate::kernels::tile::{Factor, Output, multiply};
use crate::matrix::{Rows, RowsMut, array, slices};
use crate::simd::Simd;

impl<E: Element> Format for E {
    type Vector = [E; LANES];

    #[inline(always)]
    fn write(_: impl Simd, slot: &mut Slot<Self>, key: &[f32], value: &[f32]) {
        let token = slot.token;
        for (key, vector) in key.chunks(LANES).zip((0..).step_by(LANES)) {
            // SAFETY: this lane of the block's keys is the token's.
            unsafe {
                slot.set_keys::<1>(vector * LANES + E::slot(token), LANES, E::narrow(key)[..key.len()].as_chunks().0)
            };
        }
        for (value, vector) in value.chunks(LANES).zip((token..).step_by(BLOCK_TOKENS)) {
            let mut whole = [E::zeroed(); LANES];
            E::narrow(value).into_iter().enumerate().for_each(|(lane, stored)| whole[E::slot(lane)] = stored);
            // SAFETY: and so is this vector of its values.
            unsafe { slot.set_values(vector * LANES, 0, &[whole]) };
        }
    }

    fn score(simd: impl Simd, span: &Span<Self>, queries: Rows, scores: RowsMut) {
        let queries = queries.window(0..queries.count, 0..span.dim);
        multiply(simd, queries, Keys(span.keys), 0..span.keys.blocks.len(), scores, Output::Replace);
    }

    fn weigh(
        simd: impl Simd,
        span: &Span<Self>,
        weights: &mut [f32],
        stride: usize,
        columns: Range<usize>,
        sums: RowsMut,
    ) {
        // The rest of the last block is another sequence's, and even a weight of 0 would let its NaN through.
        let weights = Rows::new(weights, columns.end, stride);
        let weights = weights.window(0..weights.count, columns);
        multiply(simd, weights, Values(span.values), 0..padded(span.dim) / LANES, sums, Output::Add);
    }
}

/// Each block is a panel.
#[derive(Clone, Copy)]
struct Keys<'a, E>(Scattered<'a, [E; LANES]>);

/// Each block has 16 inputs of every panel.
#[derive(Clone, Copy)]
struct Values<'a, E>(Scattered<'a, [E; LANES]>);

impl<E: Element> Factor for Keys<'_, E> {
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
        let ahead = array(std::ptr::null(), |panel| self.0.ahead(first + PANELS + panel));
        sums.add_panels(&input.first(), slices(|panel| &self.0.block(first + panel)[..input.width]), Some(ahead));
        sums.store(&mut output);
    }
}

impl<E: Element> Factor for Values<'_, E> {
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
        let (rows, place) = (input.first::<ROWS>(), |panel| (first + panel) * BLOCK_TOKENS);
        for (index, from) in (0..input.width).step_by(BLOCK_TOKENS).enumerate() {
            let tokens = BLOCK_TOKENS.min(input.width - from);
            let panels = slices(|panel| &self.0.block(index)[place(panel)..][..tokens]);
            let ahead = array(std::ptr::null(), |panel| self.0.ahead(index + 1).wrapping_add(place(panel)));
            sums.add_panels(&slices(|row| &rows[row][from..][..tokens]), panels, Some(ahead));
        }
        sums.store(&mut output);
    }
}
