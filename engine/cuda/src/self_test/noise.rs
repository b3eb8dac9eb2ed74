//! Operands to be timed on. Zeros draw less power than real values, and so would run faster.

use plimsoll_model::Role;
use plimsoll_model::Value::{Logits, RouterLogits};
use plimsoll_plan::BufferKind::{Keys, Rotation, Values};

use super::SelfTest;
use super::values::{random_rows, repeat};
use crate::error::Result;
use crate::tuning::rig::Rig;
use crate::tuning::variants::Operation;

/// How many rows of router logits differ. Rows that all went to the same experts would flatter the largest tile.
const ROUTER_PERIOD: usize = 251;

/// Fills what `operation` reads, in every layer.
pub(crate) fn fill_with_noise(rig: &Rig, operation: Operation) -> Result {
    let (test, rng) = (SelfTest::new(rig), &mut fastrand::Rng::with_seed(1));
    let (arena, stream) = (&rig.decoder.arena, test.stream);
    let fill_weights = |projection| {
        let (weights, _) = (arena.buffer(rig.decoder.gemms[&projection].weights), test.write_gemm(projection)?);
        let copy = |layer| stream.copy(arena.copy(weights.kind, layer), arena.address(weights.kind), weights.size());
        (1..weights.copies).try_for_each(copy)
    };
    let kinds = match operation {
        Operation::Gemm(projection) => return fill_weights(projection),
        Operation::Experts(variant) => {
            rig.decoder.experts_of(variant).gemms().into_iter().try_for_each(fill_weights)?;
            vec![RouterLogits.into()]
        }
        _ => {
            // Every token of a timed step is the first.
            test.write_rows(Role::Embedding, 0, 0, &random_rows(rng, 1, arena.buffer(Role::Embedding).width, 1.0))?;
            let values = rig.decoder.program().values.iter().map(|spec| spec.operand.into());
            let cache = rig.decoder.program().cache.groups().flat_map(|(group, ..)| [Keys(group), Values(group)]);
            let cache = cache.filter(|&kind| rig.cache.has(kind));
            [Role::Norm.into(), Rotation].into_iter().chain(values).chain(cache).collect()
        }
    };
    for kind in kinds {
        let buffer = if kind.is_cache() { &rig.cache } else { arena }.buffer(kind);
        let period = if kind == RouterLogits.into() { ROUTER_PERIOD.min(buffer.rows) } else { 1 };
        let rows = match kind {
            // Half a right angle, which keeps the queries as large as they are however often they are turned.
            Rotation => vec![vec![0.5f64.sqrt(); buffer.width]],
            _ => random_rows(rng, period, buffer.width, if kind == Logits.into() { 8.0 } else { 1.0 }),
        };
        for copy in 0..buffer.copies {
            test.write_rows(kind, copy, 0, &rows)?;
            repeat(stream, test.locate(kind, copy, 0).0, buffer.value_size * buffer.width * period, buffer.size())?;
        }
    }
    Ok(())
}
