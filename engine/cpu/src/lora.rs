//! LoRA adapters: their slots, and what they add to the rows that have one.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use plimsoll_model::{LANES, Lora, LoraBlock, MAX_LORA_SECTIONS, Program, SLOT_RANK, Slots};
use plimsoll_plan::{BufferKind, LORA_TILE};
use plimsoll_scheduler::{AdapterTile, Step};

use crate::arena::{Arena, Region};
use crate::kernels::lora::{ROWS, Ranks, expand, shrink};
use crate::matrix::{Panels, Rows, Shared, set_outputs};
use crate::pool::Pool;
use crate::simd::Simd;

/// Runs `body` on the rows of `tile`, a few at a time, as an array.
macro_rules! in_groups {
    ($tile:expr, |$rows:ident| $body:expr) => {
        for group in $tile.rows[..$tile.count].chunks(ROWS) {
            match *group {
                [a] => in_groups!(@ $rows = [a], $body),
                [a, b] => in_groups!(@ $rows = [a, b], $body),
                [a, b, c] => in_groups!(@ $rows = [a, b, c], $body),
                [a, b, c, d] => in_groups!(@ $rows = [a, b, c, d], $body),
                _ => unreachable!("a group has up to {ROWS} rows"),
            }
        }
    };
    (@ $rows:ident = $array:expr, $body:expr) => {{
        let $rows = $array.map(|row| row as usize);
        $body
    }};
}

pub(crate) struct Adapters {
    /// Each matrix is in panels.
    slots: Region<f16>,
    shrunk: Region<f32>,
    /// For each term, the slots whose adapters change it.
    targeted: Vec<u64>,
    /// Of the rows that are being worked on.
    tiles: Vec<AdapterTile>,
}

impl Adapters {
    pub(crate) fn take(arena: &mut Arena, program: &Program) -> Self {
        let (slots, shrunk): (Region<f16>, Region<f32>) =
            (arena.take(BufferKind::Adapters), arena.take(BufferKind::Shrunk));
        let tiles = Vec::with_capacity(shrunk.rows() / LORA_TILE + slots.rows());
        Self { slots, shrunk, targeted: vec![0; program.adapted.terms.len()], tiles }
    }

    pub(crate) fn write(&mut self, LoraBlock { slot, term, place, width, values, .. }: LoraBlock) {
        self.targeted[term] = self.targeted[term] & !(1 << slot) | u64::from(!values.is_empty()) << slot;
        let start = slot * self.slots.width();
        let panels = self.slots[0][start..][place].chunks_mut(LANES * width);
        for (panel, rows) in panels.zip(values.chunks(LANES * width)) {
            set_outputs(panel, 0, rows, f16::from_f32);
        }
    }

    /// Says which rows are worked on from now: those of `step`, or those of some of its sample requests.
    pub(crate) fn select(&mut self, step: &Step, sample_requests: Option<Range<usize>>) {
        self.tiles.clear();
        match sample_requests {
            None => step.adapter_tiles(|tile| self.tiles.push(tile)),
            Some(requests) => step.sampled_adapter_tiles(requests, |tile| self.tiles.push(tile)),
        }
    }

    /// Whether it changes any of those rows.
    pub(crate) fn changes(&self, lora: &Lora) -> bool {
        self.tiles.iter().any(|tile| tile.slots.0 & self.targeted[lora.index] != 0)
    }

    /// Multiplies each row's `input` by its adapter's `A`.
    pub(crate) fn shrink(&mut self, simd: impl Simd, pool: &mut Pool, lora: &Lora, input: Rows) {
        self.each(pool, lora, &|Section { tile, slot, index, shrunk }| {
            let a = &slot[lora.a()].as_chunks().0[index * lora.inputs..][..input.width];
            in_groups!(tile, |rows| {
                let all = shrink(simd, rows.map(|row| &input.values[row * input.stride..]), a);
                rows.into_iter().zip(all).for_each(|(row, ranks)| shrunk.set(row, ranks));
            });
        });
    }

    /// The same for the embedding, whose `A` has a row for each token.
    pub(crate) fn look_up(&mut self, pool: &mut Pool, lora: &Lora, tokens: &[u32]) {
        self.each(pool, lora, &|Section { tile, slot, shrunk, .. }| {
            for row in tile.rows[..tile.count].iter().map(|&row| row as usize) {
                let mut ranks = Panels::new(&slot[lora.a()], SLOT_RANK).output(tokens[row] as usize);
                shrunk.set(row, from_fn(|_| ranks.next().map_or(0.0, f16::to_f32)));
            }
        });
    }

    /// Multiplies what that gave by `B`, and adds it to `output`.
    pub(crate) fn expand(&mut self, simd: impl Simd, pool: &mut Pool, lora: &Lora, output: &mut Region<f32>) {
        let (width, output) = (output.width(), Shared::new(&mut output[0]));
        self.each(pool, lora, &|Section { tile, slot, index, shrunk }| {
            in_groups!(tile, |rows| {
                // SAFETY: a row is in one tile, and a tile has one task.
                let outputs = rows.map(|row| unsafe { output.part(row * width..(row + 1) * width) });
                expand(
                    simd,
                    rows.map(|row| shrunk.get(row)),
                    slot[lora.b()].as_chunks().0,
                    lora.section(index),
                    outputs,
                );
            });
        });
    }

    /// Calls `work` for each section of `lora`, in each slot that has it, in a task for each tile.
    fn each(&mut self, pool: &mut Pool, lora: &Lora, work: &(dyn Fn(Section) + Sync)) {
        let (pitch, slot_values, targeted) = (self.shrunk.width(), self.slots.width(), self.targeted[lora.index]);
        let (all, slots, tiles) = (&Shared::new(&mut self.shrunk[0]), &self.slots[0], &self.tiles);
        pool.run(tiles.len(), &|task| {
            for slot in Slots(tiles[task].slots.0 & targeted).iter() {
                for index in 0..lora.sections {
                    let shrunk = Shrunk { all, pitch, first: (slot * MAX_LORA_SECTIONS + index) * SLOT_RANK };
                    work(Section { tile: &tiles[task], slot: &slots[slot * slot_values..], index, shrunk });
                }
            }
        });
    }
}

/// One section of a term in one slot, with some rows that have that slot.
struct Section<'a> {
    tile: &'a AdapterTile,
    slot: &'a [f16],
    index: usize,
    shrunk: Shrunk<'a>,
}

/// A section's columns of the buffer between `A` and `B`. A task may touch only the rows of its own tile.
struct Shrunk<'a> {
    all: &'a Shared<'a, f32>,
    pitch: usize,
    first: usize,
}

impl Shrunk<'_> {
    fn place(&self, row: usize) -> Range<usize> {
        row * self.pitch + self.first..row * self.pitch + self.first + SLOT_RANK
    }

    fn set(&self, row: usize, ranks: Ranks) {
        // SAFETY: a row is in one tile, and a tile has one task.
        unsafe { self.all.part(self.place(row)) }.copy_from_slice(&ranks);
    }

    fn get(&self, row: usize) -> Ranks {
        // SAFETY: as above.
        unsafe { self.all.read(self.place(row)) }.as_chunks().0[0]
    }
}
