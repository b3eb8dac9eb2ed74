//! The sums and the logits that several GPUs exchange. Every rank must be here at once, and allocate nothing.

use plimsoll_model::Projection;
use plimsoll_model::Value::{Logits, Projected};
use plimsoll_plan::Dtype::F32;

use super::values::{Tolerance, read, repeat, write};
use crate::error::{Error, Result};
use crate::parallel::exchange::MOST_ROWS_IN_F32;
use crate::step::decoder::Decoder;

pub(crate) fn check_exchanges(decoder: &Decoder) -> Result {
    let Some(peers) = &decoder.peers else { return Ok(()) };
    let (arena, gpu) = (&decoder.arena, &decoder.kernels.gpu);
    // Whole numbers so small that 16 bits hold any sum of them.
    let value = |rank: usize, column: usize| ((column + 3 * rank) % 11) as f64;
    let part = |rank, width| (0..width).map(move |column| value(rank, column));
    let compare = |what, from, expected: Vec<f64>| {
        let got = read(gpu.stream, from, F32, expected.len())?;
        match Tolerance::of(F32, 0.0).mismatch(&got, &expected).filter(|_| gpu.computes()) {
            Some(mismatch) => Err(Error::WrongResult(format!("{what} is wrong on {gpu}: {mismatch}"))),
            None => Ok(()),
        }
    };

    let (update, start) = (arena.buffer(Projected), arena.address(Projected));
    for (what, rows) in
        [("ncclAllReduce", 1), ("narrow_rows, ncclAllReduce or widen_rows", update.rows.min(MOST_ROWS_IN_F32 + 1))]
    {
        write(gpu.stream, start, F32, part(gpu.rank(), update.width))?;
        repeat(gpu.stream, start, F32.size() * update.width, update.size())?;
        decoder.sum(Projected.into(), rows)?;
        let sums = (0..update.width).map(|column| (0..peers.ranks()).map(|rank| value(rank, column)).sum());
        compare(what, arena.row(Projected, 0, rows - 1), sums.collect())?;
    }

    if !arena.has(Logits) {
        return Ok(());
    }
    let width = decoder.gemm(Projection::Head.into(), 1).outputs;
    write(gpu.stream, arena.address(Logits), F32, part(gpu.rank(), width))?;
    decoder.gather_logits(1)?;
    compare(
        "ncclAllGather or join_logits",
        arena.address(Logits),
        (0..peers.ranks()).flat_map(|rank| part(rank, width)).collect(),
    )
}
