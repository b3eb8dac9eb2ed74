//! Reads an adapter's matrices as the blocks that fill its slots.

use std::ops::Range;

use plimsoll_model::{LoraBlock, LoraTarget, LoraTerm, Program, SLOT_RANK, Slots};
use plimsoll_protocol::Failure;

use super::{AdapterFiles, Pair};
use crate::files::invalid;
use crate::shards::Extent;
use crate::weights::widen;

/// The most rows of a matrix that has a column for each rank, in one block.
const BLOCK_ROWS: usize = 4096;
/// The most values of a `B` that are read at a time. All its ranks are, since a short read of each row would be slow.
const READ_AT_ONCE: usize = 1 << 16;
/// Slots are in 16 bits, and this is the most that every such format holds.
const LARGEST: f32 = 65_504.0;

/// A module's matrices, and the ranks of them that one slot has.
type Ranked<'a> = (&'a LoraTarget, &'a Pair, Range<usize>);

impl AdapterFiles {
    /// Gives `put` all that goes into `slots` of the shard that runs `program`.
    pub fn read(&self, program: &Program, slots: Slots, mut put: impl FnMut(LoraBlock)) -> Result<(), Failure> {
        for term in &program.adapted.terms {
            for (first_rank, slot) in (0..).step_by(SLOT_RANK).zip(slots.iter()) {
                let (shard, lora) = (program.shard.rank, term.lora);
                self.read_term(term, first_rank, &mut |start, width, values| {
                    if let Some(value) = values.iter().find(|value| value.is_nan() || value.abs() > LARGEST) {
                        let problem = format!("the adapter has the value {value} at {}", term.targets[0].module);
                        return Err(invalid(self.shards.folder(), problem));
                    }
                    let place = start..if values.is_empty() { lora.b().end } else { start + values.len() };
                    put(LoraBlock { shard, slot, term: lora.index, place, width, values });
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Gives `put` the start, the width and the values of each block of one slot's part of `term`.
    fn read_term(
        &self,
        term @ LoraTerm { lora, targets, embedding_scale }: &LoraTerm,
        first_rank: usize,
        put: &mut dyn FnMut(usize, usize, Vec<f32>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let sections = Vec::from_iter(targets.iter().map(|target| {
            let pair = self.pairs.get(&target.module).filter(|pair| pair.rank > first_rank)?;
            Some((target, pair, first_rank..pair.rank.min(first_rank + SLOT_RANK)))
        }));
        let in_blocks = |rows: usize| (0..rows).step_by(BLOCK_ROWS).map(move |at| at..rows.min(at + BLOCK_ROWS));
        match (&sections[..], embedding_scale) {
            (all, _) if all.iter().all(Option::is_none) => return put(lora.offset, SLOT_RANK, Vec::new()),
            ([Some(section)], Some(_)) => in_blocks(lora.inputs).try_for_each(|tokens| {
                put(lora.offset + tokens.start * SLOT_RANK, SLOT_RANK, self.a_by_token(section, tokens)?)
            })?,
            (all, _) => all.iter().enumerate().try_for_each(|(index, section)| {
                put(lora.offset + index * SLOT_RANK * lora.inputs, lora.inputs, self.a(section, lora.inputs)?)
            })?,
        }
        in_blocks(lora.outputs()).try_for_each(|rows| {
            put(lora.b().start + rows.start * SLOT_RANK, SLOT_RANK, self.b(term, &sections, rows)?)
        })
    }

    fn values(&self, extent: &Extent, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>, Failure> {
        self.shards.read_all(extent, &[rows, columns]).map(|bytes| widen(extent.float(), &bytes))
    }

    /// A row of `width` for each rank.
    fn a(&self, section: &Option<Ranked>, width: usize) -> Result<Vec<f32>, Failure> {
        let mut all = vec![0.0; SLOT_RANK * width];
        if let Some((target, pair, ranks)) = section.as_ref().filter(|(target, ..)| !target.inputs.is_empty()) {
            let values = self.values(&pair.a, ranks.clone(), target.inputs.clone())?;
            let rows = all.chunks_mut(width).zip(values.chunks(target.inputs.len()));
            rows.for_each(|(row, values)| row[..values.len()].copy_from_slice(values));
        }
        Ok(all)
    }

    /// A row for each of some of the shard's `tokens`.
    fn a_by_token(&self, (target, pair, ranks): &Ranked, tokens: Range<usize>) -> Result<Vec<f32>, Failure> {
        let mut all = vec![0.0; tokens.len() * SLOT_RANK];
        let [start, end] = [tokens.start, tokens.end].map(|token| (target.inputs.start + token).min(target.inputs.end));
        for (rank, row) in self.values(&pair.a, ranks.clone(), start..end)?.chunks((end - start).max(1)).enumerate() {
            all[rank..].iter_mut().step_by(SLOT_RANK).zip(row).for_each(|(place, value)| *place = *value);
        }
        Ok(all)
    }

    /// A row for each of some of the term's `outputs`, with the module's scale in it.
    fn b(&self, term: &LoraTerm, sections: &[Option<Ranked>], outputs: Range<usize>) -> Result<Vec<f32>, Failure> {
        let mut all = vec![0.0; outputs.len() * SLOT_RANK];
        for (target, pair, ranks) in sections.iter().flatten() {
            let scale = pair.scale * term.embedding_scale.unwrap_or(1.0);
            for (run, first, step) in &target.outputs {
                let (end, at_once) = (run.end.min(outputs.end), READ_AT_ONCE.div_ceil(pair.rank * step));
                for start in (run.start.max(outputs.start)..end).step_by(at_once) {
                    let [from, last] = [start, end.min(start + at_once) - 1].map(|at| first + (at - run.start) * step);
                    let values = self.values(&pair.b, from..last + 1, 0..pair.rank)?;
                    let places = all[(start - outputs.start) * SLOT_RANK..].chunks_mut(SLOT_RANK);
                    for (place, row) in places.zip(values.chunks(pair.rank).step_by(*step)) {
                        place.iter_mut().zip(&row[ranks.clone()]).for_each(|(place, value)| *place = value * scale);
                    }
                }
            }
        }
        Ok(all)
    }
}
