//! One layer's keys and values, as panels that are scattered over blocks.
//!
//! For each KV head, a block's keys are one panel whose outputs are its 16 tokens. Its values are panels whose outputs
//! are the head's dimensions.

mod floats;
mod integers;

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
pub(crate) use integers::holds_in_integers;
use plimsoll_model::{BLOCK_TOKENS, Heads, LANES, padded};
use plimsoll_scheduler::BlockId;

use crate::matrix::{Rows, RowsMut, Shared};
use crate::simd::Simd;

const _: () = assert!(BLOCK_TOKENS == LANES, "a block of keys is one panel");

/// Positions scored at a time. Spans start at multiples of this, whatever the chunk, to keep the order of the sums.
pub(super) const SPAN: usize = 16 * BLOCK_TOKENS;

/// The most queries that share a read of the cache.
pub(super) const QUERIES: usize = 24;

/// What the cache is kept in, and the two matmuls of attention on it.
pub(crate) trait Format: Pod + Send + Sync {
    /// What panels are made of.
    type Vector: Pod + Sync;

    /// Stores one head of a token. It is inlined where `simd` is enabled.
    fn write(simd: impl Simd, slot: &mut Slot<Self>, key: &[f32], value: &[f32]);

    /// Puts a query, which is padded with zeros, in the form that [`Self::score`] takes.
    fn prepare(_: impl Simd, _query: &mut [f32]) {}

    /// Multiplies `queries` by each key of the span's blocks.
    fn score(simd: impl Simd, span: &Span<Self>, queries: Rows, scores: RowsMut);

    /// Adds the span's values to `sums`. Each row of `weights` has theirs in `columns`, and then zeros to the end
    /// of a vector. It may be overwritten. There are at most [`QUERIES`].
    fn weigh(
        simd: impl Simd,
        span: &Span<Self>,
        weights: &mut [f32],
        stride: usize,
        columns: Range<usize>,
        sums: RowsMut,
    );
}

/// Where one head of one block starts, when it has `width` values for each token.
#[inline(always)]
fn start(shape: Heads, block: usize, head: usize, width: usize) -> usize {
    (block * shape.kv_heads + head) * width * BLOCK_TOKENS
}

/// A layer's cache, to write to.
pub(crate) struct PagesMut<'a, F> {
    pub shape: Heads,
    pub keys: Shared<'a, F>,
    pub values: Shared<'a, F>,
}

/// One head of a block, of which one token may be written.
pub(crate) struct Slot<'a, F> {
    pages: &'a PagesMut<'a, F>,
    /// Of its keys and its values.
    starts: [usize; 2],
    token: usize,
}

impl<F: Copy> Slot<'_, F> {
    /// Writes each of `parts` to the block's keys: the first at `place`, and the others every `stride` from there.
    ///
    /// # Safety
    /// Those places must be the token's own.
    #[inline(always)]
    unsafe fn set_keys<const N: usize>(&mut self, place: usize, stride: usize, parts: &[[F; N]]) {
        // SAFETY: nothing else writes to this slot.
        unsafe { self.pages.keys.scatter(self.starts[0] + place, stride, parts) };
    }

    /// # Safety
    /// The same in its values.
    #[inline(always)]
    unsafe fn set_values<const N: usize>(&mut self, place: usize, stride: usize, parts: &[[F; N]]) {
        // SAFETY: as above.
        unsafe { self.pages.values.scatter(self.starts[1] + place, stride, parts) };
    }
}

impl<F: Format> PagesMut<'_, F> {
    /// Stores the keys and values of one row of `qkv`, as those of the token in `slot`.
    ///
    /// # Safety
    /// Nothing else may write to that slot meanwhile.
    pub(crate) unsafe fn write(&self, simd: impl Simd, slot: usize, qkv: &[f32]) {
        let (shape, dim) = (self.shape, self.shape.head_dim);
        let (block, token) = (slot / BLOCK_TOKENS, slot % BLOCK_TOKENS);
        let (keys, values) = qkv[shape.query_width()..shape.qkv_width()].split_at(shape.kv_width());
        simd.vectorize(
            #[inline(always)]
            || {
                for (head, (key, value)) in keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate() {
                    let starts = [dim, padded(dim)].map(|width| start(shape, block, head, width));
                    F::write(simd, &mut Slot { pages: self, starts, token }, key, value);
                }
            },
        );
    }
}

/// A layer's cache, to read.
#[derive(Clone, Copy)]
pub(crate) struct Pages<'a, F> {
    pub shape: Heads,
    pub keys: &'a [F],
    pub values: &'a [F],
}

/// The keys and the values that some blocks have for one KV head: at most [`SPAN`] of each.
pub(crate) struct Span<'a, F: Format> {
    dim: usize,
    keys: Scattered<'a, F::Vector>,
    values: Scattered<'a, F::Vector>,
}

impl<'a, F: Format> Pages<'a, F> {
    pub(super) fn span(self, head: usize, blocks: &'a [BlockId]) -> Span<'a, F> {
        let (dim, in_vector) = (self.shape.head_dim, size_of::<F::Vector>() / size_of::<F>());
        let scattered = |all: &'a [F], width| Scattered {
            vectors: cast_slice(&all[start(self.shape, 0, head, width)..]),
            stride: start(self.shape, 1, 0, width) / in_vector,
            blocks,
        };
        Span { dim, keys: scattered(self.keys, dim), values: scattered(self.values, padded(dim)) }
    }
}

#[derive(Clone, Copy)]
struct Scattered<'a, V> {
    vectors: &'a [V],
    /// Vectors from one block of the cache to the next.
    stride: usize,
    blocks: &'a [BlockId],
}

impl<'a, V> Scattered<'a, V> {
    #[inline(always)]
    fn block(&self, index: usize) -> &'a [V] {
        &self.vectors[self.blocks[index] as usize * self.stride..]
    }

    /// The same, or the last block if there are not so many. The processor cannot guess where the next block is.
    #[inline(always)]
    fn ahead(&self, index: usize) -> *const V {
        self.vectors.as_ptr().wrapping_add(self.blocks[index.min(self.blocks.len() - 1)] as usize * self.stride)
    }
}
