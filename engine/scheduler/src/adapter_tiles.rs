//! Groups the rows of a step by their LoRA adapter, so that a back end reads an adapter once for many rows.

use std::ops::Range;

use plimsoll_model::{MAX_ADAPTER_SLOTS, Slots};
use plimsoll_plan::LORA_TILE;

use crate::Step;

/// Some rows that have one adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdapterTile {
    /// The adapter's.
    pub slots: Slots,
    /// How many rows it has.
    pub count: usize,
    /// They come first here, and rise.
    pub rows: [u32; LORA_TILE],
}

impl Step {
    /// Gives `take` tiles that cover the rows that have an adapter. Only the last tile of each adapter is not full.
    pub fn adapter_tiles(&self, take: impl FnMut(AdapterTile)) {
        tiles(self.chunks.iter().map(|chunk| (chunk.rows.clone(), chunk.adapter)), take);
    }

    /// The same, where the rows are those of some of its sample requests, side by side.
    pub fn sampled_adapter_tiles(&self, requests: Range<usize>, take: impl FnMut(AdapterTile)) {
        if self.chunks.iter().any(|chunk| !chunk.adapter.is_empty()) {
            // Both are in the order of their rows.
            let mut chunk = 0;
            let runs = self.sample_requests[requests].iter().enumerate().map(|(index, request)| {
                chunk += self.chunks[chunk..].iter().take_while(|chunk| chunk.rows.end <= request.row).count();
                (index..index + 1, self.chunks[chunk].adapter)
            });
            tiles(runs, take);
        }
    }
}

fn tiles(runs: impl Iterator<Item = (Range<usize>, Slots)>, mut take: impl FnMut(AdapterTile)) {
    // No two adapters have the same first slot.
    let mut open = [AdapterTile::default(); MAX_ADAPTER_SLOTS];
    for (mut rows, slots) in runs {
        let Some(tile) = slots.iter().next().map(|first| &mut open[first]) else { continue };
        while !rows.is_empty() {
            let count = rows.len().min(LORA_TILE - tile.count);
            tile.rows[tile.count..][..count].iter_mut().zip(rows.start as u32..).for_each(|(place, row)| *place = row);
            (tile.slots, tile.count, rows.start) = (slots, tile.count + count, rows.start + count);
            if tile.count == LORA_TILE {
                take(std::mem::take(tile));
            }
        }
    }
    open.into_iter().filter(|tile| tile.count > 0).for_each(take);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_with_an_adapter_is_in_one_tile_of_that_adapter() {
        let (mut rng, adapters) = (fastrand::Rng::with_seed(1), [0, 0b1, 0b1010, 1 << 63].map(Slots));
        let runs = Vec::from_iter(
            (0..40).map(|run| (run * run..(run + 1) * (run + 1), adapters[rng.usize(..adapters.len())])),
        );
        let rows = Vec::from_iter(runs.iter().flat_map(|(rows, slots)| rows.clone().map(|row| (row, *slots))));
        let (mut covered, mut partial) = (Vec::new(), 0);
        tiles(runs.into_iter(), |tile| {
            partial += usize::from(tile.count < LORA_TILE);
            covered.extend(tile.rows[..tile.count].iter().map(|&row| (row as usize, tile.slots)));
        });
        covered.sort();
        assert_eq!(covered, Vec::from_iter(rows.into_iter().filter(|(_, slots)| !slots.is_empty())));
        assert!(partial <= 3);
    }
}
