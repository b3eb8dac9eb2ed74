//! One layer's keys and values, as panels that are scattered over blocks.
//!
//! For each KV head, a block's keys are one panel whose outputs are its 16 tokens. Its values are panels whose outputs
//! are the head's dimensions.

use plimsoll_model::{BLOCK_TOKENS, Heads, LANES, padded};
use plimsoll_scheduler::BlockId;

use super::sums::Sums;
use super::tile::{Factor, Output};
use crate::element::Element;
use crate::matrix::{Rows, RowsMut, Shared, array, slices};
use crate::simd::Simd;

const _: () = assert!(BLOCK_TOKENS == LANES, "a block of keys is one panel");

/// The vector at which one head of one block starts, when it has `vectors`.
#[inline(always)]
fn start(shape: Heads, block: usize, head: usize, vectors: usize) -> usize {
    (block * shape.kv_heads + head) * vectors
}

/// A layer's cache, to write to.
pub(crate) struct PagesMut<'a, E> {
    pub shape: Heads,
    pub keys: Shared<'a, E>,
    pub values: Shared<'a, E>,
}

impl<E: Element> PagesMut<'_, E> {
    /// Stores the keys and values of one row of `qkv`, as those of the token in `slot`.
    ///
    /// # Safety
    /// Nothing else may write to that slot meanwhile.
    pub(crate) unsafe fn write(&self, slot: usize, qkv: &[f32]) {
        let (shape, dim) = (self.shape, self.shape.head_dim);
        let (block, token) = (slot / BLOCK_TOKENS, slot % BLOCK_TOKENS);
        let (keys, values) = qkv[shape.query_width()..shape.qkv_width()].split_at(shape.kv_width());
        for (head, (key, value)) in keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate() {
            let first = start(shape, block, head, dim);
            for (key, vector) in key.chunks(LANES).zip((first..).step_by(LANES)) {
                for (&stored, vector) in E::narrow(key)[..key.len()].iter().zip(vector..) {
                    let place = vector * LANES + E::slot(token);
                    // SAFETY: this lane of the block's keys is the slot's alone.
                    unsafe { self.keys.part(place..place + 1)[0] = stored };
                }
            }
            let first = start(shape, block, head, padded(dim)) + token;
            for (value, vector) in value.chunks(LANES).zip((first..).step_by(BLOCK_TOKENS)) {
                // SAFETY: this vector of the block's values is the slot's alone.
                let lanes = unsafe { self.values.part(vector * LANES..(vector + 1) * LANES) };
                E::narrow(value).into_iter().enumerate().for_each(|(lane, stored)| lanes[E::slot(lane)] = stored);
            }
        }
    }
}

/// A layer's cache, to read.
#[derive(Clone, Copy)]
pub(crate) struct Pages<'a, E> {
    pub shape: Heads,
    pub keys: &'a [E],
    pub values: &'a [E],
}

impl<'a, E> Pages<'a, E> {
    /// The keys and the values that some `blocks` have for one KV head.
    pub(super) fn of(self, head: usize, blocks: &'a [BlockId]) -> (Keys<'a, E>, Values<'a, E>) {
        let scattered = |all: &'a [E], vectors| Scattered {
            vectors: &all.as_chunks().0[start(self.shape, 0, head, vectors)..],
            stride: start(self.shape, 1, 0, vectors),
            blocks,
        };
        (Keys(scattered(self.keys, self.shape.head_dim)), Values(scattered(self.values, padded(self.shape.head_dim))))
    }
}

#[derive(Clone, Copy)]
struct Scattered<'a, E> {
    vectors: &'a [[E; LANES]],
    /// Vectors from one block of the cache to the next.
    stride: usize,
    blocks: &'a [BlockId],
}

impl<'a, E> Scattered<'a, E> {
    #[inline(always)]
    fn block(&self, index: usize) -> &'a [[E; LANES]] {
        &self.vectors[self.blocks[index] as usize * self.stride..]
    }

    /// The same, or the last block if there are not so many. The processor cannot guess where the next block is.
    #[inline(always)]
    fn ahead(&self, index: usize) -> *const [E; LANES] {
        self.vectors.as_ptr().wrapping_add(self.blocks[index.min(self.blocks.len() - 1)] as usize * self.stride)
    }
}

/// Each block is a panel.
#[derive(Clone, Copy)]
pub(super) struct Keys<'a, E>(Scattered<'a, E>);

/// Each block has 16 inputs of every panel.
#[derive(Clone, Copy)]
pub(super) struct Values<'a, E>(Scattered<'a, E>);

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
