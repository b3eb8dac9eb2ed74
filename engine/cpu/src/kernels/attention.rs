//! Causal attention over the paged cache, with a running softmax, so its scratch does not grow with the context.
//!
//! The query heads of a group are rows of one tile, so they share one read of the cache.

use std::ops::Range;

use plimsoll_model::{BLOCK_TOKENS, CacheGroup, Heads, MAX_HEAD_DIM, padded};
use plimsoll_scheduler::{Chunk, Step};

use super::paged::{Format, Pages, QUERIES, SPAN};
use super::softmax::Running;
use super::tile::TILE_ROWS;
use crate::matrix::{Rows, RowsMut, Scratch, Shared};
use crate::pool::Pool;
use crate::simd::Simd;

/// The most values that the queries of a tile have in all.
const QUERY_VALUES: usize = TILE_ROWS * MAX_HEAD_DIM;

/// One layer's attention in one step.
pub(crate) struct Attention<'a> {
    pub shape: Heads,
    pub step: &'a Step,
    /// Whose block tables to use.
    pub group: CacheGroup,
    /// How many positions a query sees, its own included.
    pub window: usize,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// Each head's sink, if it has any.
    pub sinks: &'a [f32],
    /// The step's queries, keys and values.
    pub qkv: &'a [f32],
}

impl Attention<'_> {
    /// Attends from each query to all that is cached for its sequence, up to its own position.
    pub(crate) fn attend<F: Format>(&self, simd: impl Simd, pool: &mut Pool, pages: Pages<F>, output: &mut [f32]) {
        let (shape, step, output) = (self.shape, self.step, Shared::new(output));
        let (group, most) = (shape.group(), QUERIES.min(QUERY_VALUES / padded(shape.head_dim)));
        // A query is one head of one row. Each task takes a fixed run of a KV head's queries, and cuts it at chunks.
        let queries = step.tokens.len() * group;
        let run = if step.chunks.len() == step.tokens.len() { group } else { most };
        let runs = queries.div_ceil(run);
        pool.run(shape.kv_heads * runs, &|task| {
            let (kv_head, mut first) = (task / runs, task % runs * run);
            let end = queries.min(first + run);
            while first < end {
                let chunk = step.locate(first / group).0;
                let queries = first..end.min(chunk.rows.end * group).min(first + most);
                first = queries.end;
                Tile { attention: self, chunk, kv_head, group, queries }.attend(simd, pages, &output);
            }
        });
    }
}

/// Some queries of one chunk and one KV head.
struct Tile<'a> {
    attention: &'a Attention<'a>,
    chunk: &'a Chunk,
    kv_head: usize,
    group: usize,
    queries: Range<usize>,
}

impl Tile<'_> {
    /// The positions that `query` can see.
    fn visible(&self, query: usize) -> Range<usize> {
        let end = self.chunk.position + query / self.group - self.chunk.rows.start + 1;
        end.saturating_sub(self.attention.window)..end
    }

    /// Where a matrix of `stride` has the head of `query`.
    fn head(&self, query: usize, stride: usize) -> Range<usize> {
        let dim = self.attention.shape.head_dim;
        let start = query / self.group * stride + (self.kv_head * self.group + query % self.group) * dim;
        start..start + dim
    }

    fn attend<F: Format>(&self, simd: impl Simd, pages: Pages<F>, output: &Shared<f32>) {
        let &Attention { shape, step, qkv, scale, .. } = self.attention;
        let (count, dim, wide) = (self.queries.len(), shape.head_dim, padded(shape.head_dim));
        let length = self.visible(self.queries.end - 1).end;
        let [mut queries, mut sums] = [Scratch::<QUERY_VALUES>::EMPTY; 2];
        let (mut scores, stride) = (Scratch::<{ QUERIES * SPAN }>::EMPTY, padded(length).min(SPAN));
        let (queries, sums, scores) =
            (queries.zeros(count * wide), sums.zeros(count * wide), scores.zeros(count * stride));
        let mut running = Running::<QUERIES>::EMPTY;
        for (index, query) in self.queries.clone().enumerate() {
            if let Some(sink) = self.attention.sinks.get(self.kv_head * self.group + query % self.group) {
                running.set_sink(index, sink / scale);
            }
        }
        for (query, copy) in self.queries.clone().zip(queries.chunks_exact_mut(wide)) {
            copy[..dim].copy_from_slice(&qkv[self.head(query, padded(shape.qkv_width()))]);
            F::prepare(simd, copy);
        }

        // The blocks before this position may be another sequence's by now.
        let held = self.visible(self.queries.start).start / BLOCK_TOKENS * BLOCK_TOKENS;
        for start in (held / SPAN * SPAN..length).step_by(SPAN) {
            let (skipped, span) = (held.saturating_sub(start), SPAN.min(length - start));
            let table = step.table(self.chunk, self.attention.group);
            let blocks = &table[(start + skipped) / BLOCK_TOKENS..(start + span).div_ceil(BLOCK_TOKENS)];
            let cached = pages.span(self.kv_head, blocks);
            F::score(
                simd,
                &cached,
                Rows::new(queries, wide, wide),
                RowsMut::new(scores, stride).window(0..count, skipped..stride),
            );
            for (query, scores) in self.queries.clone().zip(scores.chunks_exact_mut(stride)) {
                let (visible, within) = (self.visible(query), |at: usize| at.saturating_sub(start).min(span));
                scores[..within(visible.start)].fill(f32::NEG_INFINITY);
                scores[within(visible.end)..padded(span)].fill(f32::NEG_INFINITY);
            }
            running.absorb(simd, (scores, stride), padded(span), scale, (sums, wide));
            F::weigh(simd, &cached, scores, stride, skipped..span, RowsMut::new(sums, wide));
        }

        for (query, (index, sums)) in self.queries.clone().zip(sums.chunks_exact(wide).enumerate()) {
            // SAFETY: each query is in one tile, and has its own head of its own row.
            let head = unsafe { output.part(self.head(query, padded(shape.query_width()))) };
            let factor = running.factor(index);
            head.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum * factor);
        }
    }
}
