//! How much a step has to do, for the sidecar's watchdog.

use plimsoll_plan::ModelShape;
use plimsoll_protocol::Work;
use plimsoll_scheduler::Step;

/// Reading a value from memory takes about as long as multiplying it by this many rows.
const ROWS_TO_A_READ: f64 = 16.0;

/// The multiplications of `step`, with its reads of the weights and the cache counted as some more.
pub(crate) fn of(step: &Step, shape: &ModelShape) -> Work {
    let projections = (step.tokens.len() as f64 + ROWS_TO_A_READ) * shape.parameters() as f64;
    let attention = step.chunks.iter().map(|chunk| {
        let (rows, keys) = (chunk.rows.len() as f64, (chunk.position + chunk.rows.len()) as f64);
        keys * (rows * shape.query_width() as f64 + ROWS_TO_A_READ * shape.kv_width() as f64)
    });
    Work(projections + (2 * shape.layers) as f64 * attention.sum::<f64>())
}
