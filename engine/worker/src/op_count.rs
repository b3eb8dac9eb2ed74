//! How much a step has to do, for the sidecar's watchdog.

use plimsoll_model::{CacheGroup, CacheSpec, Heads, Op, Program, WeightCounts};
use plimsoll_protocol::OpCount;
use plimsoll_scheduler::Step;

/// Reading a value from memory takes about as long as multiplying it by this many rows.
const ROWS_TO_A_READ: f64 = 16.0;

/// The sizes of a model that its operation count depends on.
pub(crate) struct Sizes {
    weights: WeightCounts,
    cache: CacheSpec,
    /// In an encoder, the widths of the queries of all its layers.
    bidirectional: usize,
}

impl Sizes {
    pub(crate) fn of(program: &Program) -> Self {
        let widths = program.ops().map(|op| if let Op::Bidirectional(it) = op { it.heads.query_width() } else { 0 });
        Self { weights: program.weight_counts(), cache: program.cache, bidirectional: widths.sum() }
    }

    /// The multiplications of `step`, with its reads of the weights and the cache counted as some more.
    pub(crate) fn op_count(&self, step: &Step) -> OpCount {
        let &Self { weights, cache: cache @ CacheSpec { window, state, .. }, bidirectional } = self;
        let rows = step.tokens.len();
        let read = weights.all.min(weights.all - weights.experts + rows * weights.routed);
        let projections = rows as f64 * weights.active() as f64 + ROWS_TO_A_READ * read as f64;
        let attention = step.chunks.iter().map(|chunk| {
            let (rows, end) = (chunk.rows.len() as f64, chunk.position + chunk.rows.len());
            let of_group = |(group, layers, heads): (CacheGroup, usize, Heads)| {
                let keys = layers * window.filter(|_| group == CacheGroup::Window).map_or(end, |it| end.min(it.0));
                keys as f64 * (rows * heads.query_width() as f64 + ROWS_TO_A_READ * heads.kv_width() as f64)
            };
            cache.groups().map(of_group).sum::<f64>() + rows * rows * bidirectional as f64
        });
        let states = state.map_or(0, |state| state.layers * state.width()) as f64;
        let recurrence = states * (3.0 * rows as f64 + 2.0 * ROWS_TO_A_READ * step.chunks.len() as f64);
        OpCount(projections + recurrence + 2.0 * attention.sum::<f64>())
    }
}
