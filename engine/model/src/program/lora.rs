//! Where LoRA adapters go.
//!
//! A *slot* has room for [`SLOT_RANK`] ranks of every matrix. `B A` is a sum over the ranks, so an adapter of a higher
//! rank takes several slots, in any order. It costs what its own rank does, and no slot is sized for the largest.

use std::ops::Range;

use crate::tensors::Part;

/// The ranks that one slot holds: one panel on the CPU, and one `mma` on a GPU.
pub const SLOT_RANK: usize = 16;
/// A set of slots is the bits of a word.
pub const MAX_ADAPTER_SLOTS: usize = u64::BITS as usize;
/// The most modules that are multiplied as one: the queries, keys and values.
pub const MAX_LORA_SECTIONS: usize = 3;

/// Some slots, as a bit for each. The base model has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slots(pub u64);

impl Slots {
    /// Their numbers, lowest first.
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let rest = std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)));
        rest.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// The term `B A` of one GEMM, or of the embedding. Each module that is merged in it is a *section* of its outputs.
///
/// A slot has its `A`, with [`SLOT_RANK`] rows for each section, and then its `B`, with a row for each output.
/// The embedding's `A` is transposed, to have a row for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lora {
    /// Which of [`Adapted::terms`] it is.
    pub index: usize,
    /// Where a slot has its `A`, in values.
    pub offset: usize,
    /// Its inputs, in whole vectors.
    pub inputs: usize,
    /// Where each section's outputs end. The last go on to whole vectors.
    pub ends: [usize; MAX_LORA_SECTIONS],
    /// How many sections there are.
    pub sections: usize,
}

impl Lora {
    /// Its outputs, in whole vectors.
    pub fn outputs(&self) -> usize {
        self.ends[self.sections - 1]
    }

    /// Those of one section.
    pub fn section(&self, section: usize) -> Range<usize> {
        section.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[section]
    }

    /// Where a slot has its `A`.
    pub fn a(&self) -> Range<usize> {
        self.offset..self.offset + self.sections * SLOT_RANK * self.inputs
    }

    /// Where a slot has its `B`.
    pub fn b(&self) -> Range<usize> {
        self.a().end..self.a().end + self.outputs() * SLOT_RANK
    }
}

/// A module that an adapter may target, and what one term takes of it.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraTarget {
    /// Its name in the checkpoint.
    pub module: String,
    /// Its outputs and its inputs, in all the shards.
    pub whole: [usize; 2],
    /// The inputs of this one.
    pub inputs: Range<usize>,
    /// Runs of the term's outputs, each with the module's output that it starts at and the step to the next.
    pub outputs: Vec<(Range<usize>, usize, usize)>,
}

impl LoraTarget {
    pub(crate) fn of(parts: &[&Part]) -> Self {
        let run =
            |part: &&Part| (part.place.first_row..part.place.first_row + part.rows.len(), part.rows.start, part.step);
        let (module, whole, inputs) = (parts[0].module_name(0), parts[0].whole, parts[0].columns.clone());
        Self { module, whole, inputs, outputs: parts.iter().map(run).collect() }
    }
}

/// A term, and the modules that it is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraTerm {
    /// Its place in a slot.
    pub lora: Lora,
    /// One for each section.
    pub targets: Vec<LoraTarget>,
    /// If it is the embedding's, what an embedding is multiplied by.
    pub embedding_scale: Option<f32>,
}

/// All that an adapter may change in a program.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adapted {
    /// In the order of a slot.
    pub terms: Vec<LoraTerm>,
}

impl Adapted {
    /// The values in a slot.
    pub fn slot_values(&self) -> usize {
        self.terms.last().map_or(0, |term| term.lora.b().end)
    }
}

/// Whole panels of rows of one matrix in a slot, on their way from an adapter's file to a back end.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraBlock {
    /// The shard whose slot it is.
    pub shard: usize,
    /// Which slot.
    pub slot: usize,
    /// The [`Lora::index`] of its term.
    pub term: usize,
    /// Its place in the slot.
    pub place: Range<usize>,
    /// The values in a row.
    pub width: usize,
    /// A row after a row. With none, the adapter leaves the term alone, and the place is all of it.
    pub values: Vec<f32>,
}
