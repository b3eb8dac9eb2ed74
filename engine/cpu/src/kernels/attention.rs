//! Causal attention over the paged cache, with a running softmax, so its scratch does not grow with the context.
//!
//! For each KV head, a block's keys are one panel whose outputs are its 16 tokens. Its values are panels whose outputs
//! are the head's dimensions. The query heads of a group are rows of one tile, so they share one read of the cache.

use std::ops::Range;

use plimsoll_plan::{BLOCK_TOKENS, LANES, MAX_HEAD_DIM, ModelShape, padded};
use plimsoll_scheduler::{BlockId, Chunk, Step};

use super::softmax;
use super::tile::{Output, TILE_ROWS, multiply};
use crate::element::Element;
use crate::matrix::{Panels, Rows, RowsMut, Shared, set_output};
use crate::pool::Pool;
use crate::simd::Simd;

const _: () = assert!(BLOCK_TOKENS == LANES, "a block of keys is one panel");

/// Positions scored at a time. Spans start at multiples of this, whatever the chunk, to keep the order of the sums.
const SPAN: usize = 16 * BLOCK_TOKENS;

/// One layer's part of the KV cache.
pub(crate) struct Cache<'a, E> {
    pub shape: &'a ModelShape,
    /// How many positions a query sees, its own included.
    pub window: usize,
    pub keys: &'a mut [E],
    pub values: &'a mut [E],
}

/// Where the cache has one head of one block, when a token takes `width` values.
fn place(shape: &ModelShape, block: BlockId, head: usize, width: usize) -> Range<usize> {
    let start = (block as usize * shape.kv_heads + head) * BLOCK_TOKENS * width;
    start..start + BLOCK_TOKENS * width
}

impl<E: Element> Cache<'_, E> {
    /// Stores the keys and values of the step's rows of `qkv`.
    pub(crate) fn write(&mut self, step: &Step, qkv: &[f32]) {
        let (shape, dim) = (self.shape, self.shape.head_dim);
        for (row, qkv) in qkv.chunks_exact(padded(shape.qkv_width())).enumerate() {
            let (chunk, position) = step.locate(row);
            let (block, token) = (step.table(chunk)[position / BLOCK_TOKENS], position % BLOCK_TOKENS);
            let (keys, values) = qkv[shape.query_width()..shape.qkv_width()].split_at(shape.kv_width());
            for (head, (key, value)) in keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate() {
                set_output(
                    &mut self.keys[place(shape, block, head, dim)],
                    token,
                    key.iter().copied().map(E::saturating),
                );
                let panels = self.values[place(shape, block, head, padded(dim))].as_chunks_mut::<LANES>().0;
                for (index, &value) in value.iter().enumerate() {
                    panels[index / LANES * BLOCK_TOKENS + token][E::slot(index % LANES)] = E::saturating(value);
                }
            }
        }
    }

    /// Attends from the queries in `qkv` to all that is cached for their sequences, up to their own positions.
    pub(crate) fn attend(&self, simd: impl Simd, pool: &mut Pool, step: &Step, qkv: &[f32], output: &mut [f32]) {
        let (shape, output) = (self.shape, Shared::new(output));
        let group = shape.heads / shape.kv_heads;
        // A query is one head of one row. Each task takes a fixed run of a KV head's queries, and cuts it at chunks.
        let queries = step.tokens.len() * group;
        let run = if step.chunks.len() == step.tokens.len() { group } else { TILE_ROWS };
        let runs = queries.div_ceil(run);
        pool.run(shape.kv_heads * runs, &|task| {
            let (kv_head, mut first) = (task / runs, task % runs * run);
            let end = queries.min(first + run);
            while first < end {
                let chunk = step.locate(first / group).0;
                let queries = first..end.min(chunk.rows.end * group).min(first + TILE_ROWS);
                first = queries.end;
                Tile { cache: self, step, chunk, kv_head, group, queries }.attend(simd, qkv, &output);
            }
        });
    }
}

/// Up to `TILE_ROWS` queries of one chunk and one KV head.
struct Tile<'a, E> {
    cache: &'a Cache<'a, E>,
    step: &'a Step,
    chunk: &'a Chunk,
    kv_head: usize,
    group: usize,
    queries: Range<usize>,
}

/// A query's softmax so far.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

impl<E: Element> Tile<'_, E> {
    /// The positions that `query` can see.
    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.chunk.position + query / self.group - self.chunk.rows.start + 1;
        end.saturating_sub(self.cache.window)..end
    }

    /// Where a matrix of `stride` has the head of `query`.
    fn head(&self, query: usize, stride: usize) -> Range<usize> {
        let dim = self.cache.shape.head_dim;
        let start = query / self.group * stride + (self.kv_head * self.group + query % self.group) * dim;
        start..start + dim
    }

    fn attend(&self, simd: impl Simd, qkv: &[f32], output: &Shared<f32>) {
        let Cache { shape, keys, values, .. } = self.cache;
        let (count, dim, wide) = (self.queries.len(), shape.head_dim, padded(shape.head_dim));
        let (mut queries, mut sums) = ([0.0; TILE_ROWS * MAX_HEAD_DIM], [0.0; TILE_ROWS * MAX_HEAD_DIM]);
        let (queries, sums) = (&mut queries[..count * dim], &mut sums[..count * wide]);
        let scores = &mut [0.0; TILE_ROWS * SPAN][..count * SPAN];
        // Finite, so that a span that lies outside a query's window makes no NaN.
        let mut running = [Running { max: f32::MIN, sum: 0.0 }; TILE_ROWS];
        for (query, copy) in self.queries.clone().zip(queries.chunks_exact_mut(dim)) {
            copy.copy_from_slice(&qkv[self.head(query, padded(shape.qkv_width()))]);
        }

        let (length, scale) = (self.visible(self.queries.end - 1).end, (dim as f32).sqrt().recip());
        for start in (self.visible(self.queries.start).start / SPAN * SPAN..length).step_by(SPAN) {
            let span = SPAN.min(length - start);
            let blocks = &self.step.table(self.chunk)[start / BLOCK_TOKENS..][..span.div_ceil(BLOCK_TOKENS)];
            let blocks = || blocks.iter().zip((0..span).step_by(BLOCK_TOKENS));
            for (&block, column) in blocks() {
                let keys = Panels::new(&keys[place(shape, block, self.kv_head, dim)], dim);
                let mut scores = RowsMut::new(scores, SPAN);
                let scores = scores.window(0..count, column..column + LANES);
                multiply(simd, Rows::new(queries, dim, dim), keys, scores, Output::Replace);
            }
            let rows = scores.chunks_exact_mut(SPAN).zip(sums.chunks_exact_mut(wide)).zip(&mut running);
            for (query, ((scores, sums), running)) in self.queries.clone().zip(rows) {
                let (visible, within) = (self.visible(query), |at: usize| at.saturating_sub(start).min(span));
                scores[..within(visible.start)].fill(f32::NEG_INFINITY);
                scores[within(visible.end)..padded(span)].fill(f32::NEG_INFINITY);
                running.absorb(simd, &mut scores[..padded(span)], scale, sums);
            }
            for (&block, column) in blocks() {
                // The rest of the last block is another sequence's, and even a weight of 0 would let its NaN through.
                let weights = Rows::new(scores, SPAN, SPAN).window(0..count, column..span.min(column + BLOCK_TOKENS));
                let values = Panels::new(&values[place(shape, block, self.kv_head, wide)], BLOCK_TOKENS);
                multiply(simd, weights, values, RowsMut::new(sums, wide), Output::Add);
            }
        }

        for (query, (sums, running)) in self.queries.clone().zip(sums.chunks_exact(wide).zip(running)) {
            // SAFETY: each query is in one tile, and has its own head of its own row.
            let head = unsafe { output.part(self.head(query, padded(shape.query_width()))) };
            head.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum / running.sum);
        }
    }
}

impl Running {
    /// Turns a span's scores into weights, and rescales what has been summed to match.
    fn absorb(&mut self, simd: impl Simd, scores: &mut [f32], scale: f32, sums: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let max = softmax::max(scores).max(self.max);
                let decay = softmax::exp(simd, (self.max - max) * scale);
                sums.iter_mut().for_each(|sum| *sum *= decay);
                *self = Self { max, sum: self.sum * decay + softmax::exponentiate(simd, scores, max, scale) };
            },
        );
    }
}
