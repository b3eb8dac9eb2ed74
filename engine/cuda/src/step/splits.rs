//! Splits the keys of the sequences that decode by their lengths, so that every thread block has about as many.
//!
//! A graph fixes the grid, so there is a slot for each sequence and some spare ones, which go to the longest.

use plimsoll_model::{CacheSpec, Heads};
use plimsoll_plan::{SPLIT_ROWS, Tokens, head_parts, is_wide};

use crate::step::records::Decode;

/// The keys that a thread block reads in one turn.
const TURN: usize = 64;
/// Two are resident at once, and twice that many even out the load.
const BLOCKS_A_MULTIPROCESSOR: usize = 4;
/// One thread block merges all the splits of its heads, and each costs it about as much as this many keys.
const KEYS_A_MERGE: usize = 8;
/// The same where 16 heads share a latent key, and each has an output as wide as it.
const LATENT_KEYS_A_MERGE: usize = 32;
/// A sequence that takes a spare slot has at least two splits, and each of those needs a row of partial results.
const MOST_SPARE: usize = SPLIT_ROWS / 2;

/// The thread blocks of one split: one for each KV head, or for each 16 query heads of it.
pub(crate) fn slices(heads: Heads) -> usize {
    heads.kv_heads * heads.group().div_ceil(16)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Splitter {
    /// The splits that fill the card.
    wanted: usize,
    keys_a_merge: usize,
}

impl Splitter {
    pub(crate) fn new(cache: &CacheSpec, multiprocessors: usize) -> Self {
        // The splits are for the layers that see the most keys.
        let heads = cache.heads[0];
        let parts = if is_wide(cache, heads) { 1 } else { head_parts(heads.head_dim) };
        Self {
            wanted: (BLOCKS_A_MULTIPROCESSOR * multiprocessors).div_ceil(slices(heads) * parts),
            keys_a_merge: if cache.latent.is_some() { LATENT_KEYS_A_MERGE } else { KEYS_A_MERGE },
        }
    }

    /// The records that a step of `sequences` is launched with.
    pub(crate) fn slots(self, sequences: usize) -> usize {
        if sequences == 0 { 0 } else { sequences + self.wanted.max(sequences / 2).min(MOST_SPARE) }
    }

    /// A record for each split of `sequences`, and no more than `slots`.
    pub(crate) fn split(
        self,
        sequences: impl Iterator<Item = Decode> + Clone,
        window: Tokens,
        slots: usize,
    ) -> impl Iterator<Item = Decode> {
        let keys = move |sequence: Decode| window.0.min(sequence.position as usize + 1);
        let (length, mut partials) = (self.length(sequences.clone().map(keys), slots), 0);
        sequences.flat_map(move |sequence| {
            let (splits, first) = (keys(sequence).div_ceil(length) as i32, partials);
            partials += if splits > 1 { splits } else { 0 };
            (0..splits).map(move |split| Decode { split, splits, partials: first, ..sequence })
        })
    }

    /// The most keys in a split: as few as are worth a thread block and fit the slots.
    fn length(self, lengths: impl Iterator<Item = usize> + Clone, slots: usize) -> usize {
        let (count, total, longest) = lengths
            .clone()
            .fold((0, 0, 1), |(count, total, longest), keys| (count + 1, total + keys, keys.max(longest)));
        let most_splits = slots.min(count + MOST_SPARE);
        let mut length =
            (total / self.wanted.max(count)).max((self.keys_a_merge * longest).isqrt()).next_multiple_of(TURN);
        while length < longest && lengths.clone().map(|keys| keys.div_ceil(length)).sum::<usize>() > most_splits {
            length = (length + length / 8).next_multiple_of(TURN);
        }
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_lengths_fit_the_slots_and_the_partial_results() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (splitter, count, bits) =
                (Splitter { wanted: rng.usize(1..700), keys_a_merge: KEYS_A_MERGE }, rng.usize(1..600), rng.u32(1..21));
            let position = |_| rng.i32(0..1 << bits) >> rng.u32(..bits);
            let positions: Vec<i32> = (0..count).map(position).collect();
            let sequences =
                positions.iter().zip(0..).map(|(&position, row)| Decode { row, position, ..Decode::default() });
            // A graph may be for more sequences than the step has.
            let slots = splitter.slots(count + rng.usize(..64));
            let records: Vec<Decode> = splitter.split(sequences, Tokens(1 << 19), slots).collect();

            assert!(records.len() <= slots);
            let of_rows: Vec<&[Decode]> = records.chunk_by(|one, next| one.row == next.row).collect();
            assert!(of_rows.len() == count && of_rows.iter().all(|own| own.len() == own[0].splits as usize));
            let places: Vec<i32> = records.iter().filter(|it| it.splits > 1).map(|it| it.partials + it.split).collect();
            assert!(places.len() <= SPLIT_ROWS && places.iter().copied().eq(0..places.len() as i32));
        }
    }
}
