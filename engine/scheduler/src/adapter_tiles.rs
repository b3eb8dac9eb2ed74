//! Groups the rows of a step by their LoRA adapter, so that a back end reads an adapter once for many rows.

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
        let adapted = self.chunks.iter().filter(|chunk| !chunk.adapter.is_empty());
        tiles(adapted.flat_map(|chunk| chunk.rows.clone().map(|row| (row, chunk.adapter))), take);
    }

    /// The same, where the rows are those of some of its sample requests, side by side.
    pub fn sampled_adapter_tiles(&self, requests: std::ops::Range<usize>, take: impl FnMut(AdapterTile)) {
        if self.chunks.iter().any(|chunk| !chunk.adapter.is_empty()) {
            tiles(self.sample_requests[requests].iter().map(|it| self.locate(it.row).0.adapter).enumerate(), take);
        }
    }
}

fn tiles(rows: impl Iterator<Item = (usize, Slots)>, mut take: impl FnMut(AdapterTile)) {
    // No two adapters have the same first slot.
    let mut open = [AdapterTile::default(); MAX_ADAPTER_SLOTS];
    for (row, slots) in rows {
        let Some(tile) = slots.iter().next().map(|first| &mut open[first]) else { continue };
        (tile.slots, tile.rows[tile.count]) = (slots, row as u32);
        tile.count += 1;
        if tile.count == LORA_TILE {
            take(std::mem::take(tile));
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
        let rows = Vec::from_iter((0..200).map(|row| (row, adapters[rng.usize(..adapters.len())])));
        let (mut covered, mut partial) = (Vec::new(), 0);
        tiles(rows.iter().copied(), |tile| {
            partial += usize::from(tile.count < LORA_TILE);
            covered.extend(tile.rows[..tile.count].iter().map(|&row| (row as usize, tile.slots)));
        });
        covered.sort();
        assert_eq!(covered, Vec::from_iter(rows.into_iter().filter(|(_, slots)| !slots.is_empty())));
        assert!(partial <= 3);
    }
}
