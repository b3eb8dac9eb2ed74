//! Packs a step into the records that the kernels read, so that one copy takes it to the device.

use std::iter::{repeat, successors};
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use plimsoll_model::{CacheSpec, Heads};
use plimsoll_plan::{Bytes, LORA_TILE, Tokens, is_wide};
use plimsoll_scheduler::{AdapterTile, Chunk, Mask, SampleRequest, Step, TokenSource};

use crate::step::records::{self, Addition, Decode, NONE, Recurrence, Row, Tile};
use crate::step::splits::Splitter;
use crate::tuning::variants::Variant;

/// Rounds `rows` up, to at most `most`, so that a few graphs and matrix shapes serve every step.
/// Padding is nearly free while a GEMM is bound by reading its weights. Past that, it adds at most an eighth.
pub(crate) fn bucket(rows: usize, most: usize) -> usize {
    let ceiling = rows.next_power_of_two();
    let multiple = match rows {
        ..=8 => ceiling,
        9..=256 => (ceiling / 8).max(8),
        _ => ceiling / 16,
    };
    rows.next_multiple_of(multiple).min(most)
}

/// Every result of [`bucket`], smallest first.
pub(crate) fn buckets(most: usize) -> impl Iterator<Item = usize> {
    successors(Some(1), move |&rows| (rows < most).then(|| bucket(rows + 1, most)))
}

/// How many records of each kind a step has. That settles every launch and its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchCounts {
    pub rows: usize,
    pub sample_requests: usize,
    pub tiles: usize,
    /// The kernel that the tiles are for.
    pub prefill: Variant,
    /// The splits of all the sequences that decode, and some that are idle.
    pub decodes: usize,
    /// The sequences, if the model keeps a state.
    pub recurrences: usize,
    /// The tiles of rows that have a LoRA adapter: among the step's, and among those of its sample requests.
    pub adapter_tiles: [usize; 2],
}

/// Where each kind of record starts. The rows come first.
pub(crate) struct Offsets {
    pub sample_requests: Bytes,
    pub tiles: Bytes,
    pub decodes: Bytes,
    pub recurrences: Bytes,
    pub adapter_tiles: [Bytes; 2],
    pub blocks: Bytes,
}

impl LaunchCounts {
    pub(crate) fn offsets(&self) -> Offsets {
        let sample_requests = size::<Row>(self.rows);
        let tiles = sample_requests + size::<records::SampleRequest>(self.sample_requests);
        let decodes = tiles + size::<Tile>(self.tiles);
        let recurrences = decodes + size::<Decode>(self.decodes);
        let (adapted, sizes) =
            (recurrences + size::<Recurrence>(self.recurrences), self.adapter_tiles.map(size::<records::AdapterTile>));
        let adapter_tiles = [adapted, adapted + sizes[0]];
        Offsets { sample_requests, tiles, decodes, recurrences, adapter_tiles, blocks: adapter_tiles[1] + sizes[1] }
    }
}

/// The queries that a thread block of prefill attention takes.
pub(crate) fn tile_queries(prefill: Variant) -> usize {
    if matches!(prefill, Variant::LargePrefill | Variant::WgmmaPrefill) { 128 } else { 64 }
}

/// The heads whose queries the tiles count. The kernel for wide heads can take another's.
pub(crate) fn tile_heads(cache: &CacheSpec) -> Heads {
    cache.distinct_heads().find(|&heads| !is_wide(cache, heads)).unwrap_or(cache.heads[0])
}

/// What the records depend on besides the step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batcher {
    /// The query heads to a KV head.
    pub group: usize,
    /// The longest of any layer.
    pub window: Tokens,
    pub splitter: Splitter,
    pub has_state: bool,
    pub is_encoder: bool,
    pub adapter_slots: usize,
}

impl Batcher {
    pub(crate) fn new(cache: &CacheSpec, window: Tokens, adapter_slots: usize, multiprocessors: usize) -> Self {
        let splitter = Splitter::new(cache, multiprocessors);
        let (has_state, is_encoder) = (cache.state.is_some(), cache.layers == 0);
        Self { group: tile_heads(cache).group(), window, splitter, has_state, is_encoder, adapter_slots }
    }

    pub(crate) fn counts(&self, step: &Step, prefill: Variant) -> LaunchCounts {
        let (tiles, decodes) = (self.tiles(step, prefill).count(), self.splitter.slots(self.decodes(step).count()));
        let (rows, recurrences) = (step.tokens.len(), if self.has_state { step.chunks.len() } else { 0 });
        let mut adapter_tiles = [0; 2];
        for_adapter_tiles(step, |kind, _| adapter_tiles[kind] += 1);
        let sample_requests = step.sample_requests.len();
        LaunchCounts { rows, sample_requests, tiles, prefill, decodes, recurrences, adapter_tiles }
    }

    /// The work of a graph, which can run any step of up to `sequences` single rows.
    pub(crate) fn decoding(&self, sequences: usize) -> LaunchCounts {
        LaunchCounts {
            rows: sequences,
            sample_requests: sequences,
            tiles: 0,
            prefill: Variant::Plain,
            decodes: self.splitter.slots(sequences),
            recurrences: if self.has_state { sequences } else { 0 },
            // Each adapter has a tile for its first row, and another for each tile's worth after that.
            adapter_tiles: [match self.adapter_slots.min(sequences) {
                0 => 0,
                adapters => adapters + (sequences - adapters) / LORA_TILE,
            }; 2],
        }
    }

    /// Writes `step`, and idle records where it has fewer than `counts`. Returns how many bytes that took.
    pub(crate) fn pack(&self, step: &Step, counts: LaunchCounts, bytes: &mut [u8]) -> usize {
        let mut rest = &mut *bytes;
        let idle_row = Row { position: NONE, ..Row::default() };
        let packed_rows = put(&mut rest, counts.rows, std::iter::empty());
        step.chunks.iter().for_each(|chunk| self.put_rows(step, chunk, &mut packed_rows[chunk.rows.clone()]));
        packed_rows[step.tokens.len()..].fill(idle_row);
        step.carried.iter().for_each(|carried| packed_rows[carried.row].token = !(carried.sample_request as i32));
        rest = &mut rest[size::<records::SampleRequest>(counts.sample_requests).as_usize()..];
        put(&mut rest, counts.tiles, self.tiles(step, counts.prefill));
        let splits = self.splitter.split(self.decodes(step), self.window, counts.decodes);
        put(&mut rest, counts.decodes, splits.chain(repeat(Decode { row: NONE, ..Decode::default() })));
        put(&mut rest, counts.recurrences, step.chunks.iter().map(recurrence).chain(repeat(Recurrence::default())));
        let mut places = counts.adapter_tiles.map(|count| put(&mut rest, count, repeat(Zeroable::zeroed())).iter_mut());
        for_adapter_tiles(step, |kind, AdapterTile { slots, count, rows }| {
            let record = records::AdapterTile { slots: slots.0, count: count as i32, padding: 0, rows };
            *places[kind].next().expect("they were counted") = record;
        });
        put(&mut rest, step.blocks.len(), std::iter::empty()).copy_from_slice(&step.blocks);
        pack_sampling(step, counts, bytes)[1].end
    }
}

/// Writes only the sample requests and the logits processors, and returns where each are.
pub(crate) fn pack_sampling(step: &Step, counts: LaunchCounts, bytes: &mut [u8]) -> [Range<usize>; 2] {
    let Offsets { sample_requests, tiles, blocks, .. } = counts.offsets();
    let (requests, length) = (sample_requests.as_usize()..tiles.as_usize(), bytes.len());
    let after_blocks = (blocks + size::<u32>(step.blocks.len())).as_usize();
    let (before, mut rest) = bytes.split_at_mut(after_blocks);
    let idle = records::SampleRequest { row: NONE, ..records::SampleRequest::default() };
    let records = step.sample_requests.iter().map(sample_request).chain(repeat(idle));
    put_logits_processor(&mut rest, step, put(&mut &mut before[requests.clone()], counts.sample_requests, records));
    [requests, after_blocks..length - rest.len()]
}

/// The size of `count` records.
pub(crate) fn size<T>(count: usize) -> Bytes {
    Bytes(size_of::<T>() as u64) * count
}

fn put<'a, T: Pod>(rest: &mut &'a mut [u8], count: usize, records: impl Iterator<Item = T>) -> &'a mut [T] {
    let bytes = rest.split_off_mut(..count * size_of::<T>()).expect("the layout has room for the largest step");
    let places = bytemuck::cast_slice_mut(bytes);
    places.iter_mut().zip(records).for_each(|(place, record)| *place = record);
    places
}

/// It follows the block tables, where the sampler finds it with no argument that a graph would freeze.
fn put_logits_processor(rest: &mut &mut [u8], step: &Step, sample_requests: &mut [records::SampleRequest]) {
    let end = step.blocks.len() + rest.len() / size_of::<u32>();
    let next_word = |rest: &[u8]| (end - rest.len() / size_of::<u32>()) as i32;
    for logits_processor in &step.logits_processors {
        let row = step.sample_requests[logits_processor.sample_request].row;
        if step.drafted > 0 && row > step.locate(row).0.rows.start {
            // The layout has room for one logits processor of each sequence, which the rows of its draft share.
            let records::SampleRequest { additions, addition_count, .. } =
                sample_requests[logits_processor.sample_request - 1];
            sample_requests[logits_processor.sample_request] = records::SampleRequest {
                additions,
                addition_count,
                ..sample_requests[logits_processor.sample_request]
            };
            continue;
        }
        let sample_request = &mut sample_requests[logits_processor.sample_request];
        let additions = logits_processor.additions().map(|(token, value)| Addition { token, value });
        sample_request.additions = next_word(rest);
        sample_request.addition_count = put(rest, additions.clone().count(), additions).len() as i32;
        if let Some(Mask(words)) = &logits_processor.mask {
            sample_request.mask = next_word(rest);
            put(rest, words.len(), words.iter().copied());
        }
    }
}

fn tables(chunk: &Chunk) -> [i32; 2] {
    chunk.tables.each_ref().map(|table| table.start as i32)
}

/// Each comes with the index of its kind in [`LaunchCounts::adapter_tiles`].
fn for_adapter_tiles(step: &Step, mut take: impl FnMut(usize, AdapterTile)) {
    step.adapter_tiles(|tile| take(0, tile));
    step.sampled_adapter_tiles(0..step.sample_requests.len(), |tile| take(1, tile));
}

impl Batcher {
    fn put_rows(self, step: &Step, chunk: &Chunk, rows: &mut [Row]) {
        for ((row, &token), position) in rows.iter_mut().zip(&step.tokens[chunk.rows.clone()]).zip(chunk.position..) {
            let tables = if self.is_encoder { [chunk.token_type(position) as i32, 0] } else { tables(chunk) };
            *row = Row { token: token as i32, position: position as i32, tables };
        }
    }

    /// Each row of a draft attends as a sequence of its own would, so that the graphs of decode steps serve it too.
    fn is_decode(self, step: &Step, chunk: &Chunk) -> bool {
        !self.is_encoder && chunk.rows.len() == 1 + step.draft(chunk).len()
    }

    /// Not yet split.
    fn decodes(self, step: &Step) -> impl Iterator<Item = Decode> + Clone {
        step.chunks.iter().filter(move |chunk| self.is_decode(step, chunk)).flat_map(|chunk| {
            (0..chunk.rows.len()).map(|index| Decode {
                row: (chunk.rows.start + index) as i32,
                position: (chunk.position + index) as i32,
                tables: tables(chunk),
                fresh: index as i32 + 1,
                ..Decode::default()
            })
        })
    }

    /// A chunk's last tile has the most keys, so it starts first.
    fn tiles(self, step: &Step, prefill: Variant) -> impl Iterator<Item = Tile> {
        step.chunks.iter().filter(move |chunk| !self.is_decode(step, chunk)).flat_map(move |chunk| {
            let (queries, at_once) = (chunk.rows.len() * self.group, tile_queries(prefill));
            (0..queries).step_by(at_once).rev().map(move |first| Tile {
                first_row: chunk.rows.start as i32,
                first_position: chunk.position as i32,
                tables: tables(chunk),
                first_query: first as i32,
                last_query: (queries.min(first + at_once) - 1) as i32,
                rows: chunk.rows.len() as i32,
                padding: 0,
            })
        })
    }
}

fn recurrence(Chunk { rows, state, .. }: &Chunk) -> Recurrence {
    let copies = state.copies.map(Option::unwrap_or_default);
    Recurrence {
        first_row: rows.start as i32,
        rows: rows.len() as i32,
        from: state.from.map_or(NONE, |slot| slot as i32),
        to: state.to as i32,
        copy_rows: copies.map(|(rows, _)| rows as i32),
        copies: copies.map(|(_, slot)| slot as i32),
    }
}

fn sample_request(sample_request: &SampleRequest) -> records::SampleRequest {
    let alternatives = sample_request.logprobs.map_or(NONE, |count| count as i32);
    let common = records::SampleRequest {
        row: sample_request.row as i32,
        alternatives,
        mask: NONE,
        ..records::SampleRequest::default()
    };
    match sample_request.choice {
        TokenSource::Given(token) => records::SampleRequest { given: token as i32, ..common },
        TokenSource::Sample { sampling, uniform, prompt_length } => records::SampleRequest {
            given: NONE,
            prompt_length: prompt_length as i32,
            uniform: (uniform * (1u128 << 64) as f64) as u64,
            inverse_temperature: if sampling.is_greedy() { 0.0 } else { sampling.temperature.recip() },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            repetition: sampling.penalties.repetition,
            frequency: sampling.penalties.frequency,
            presence: sampling.penalties.presence,
            ..common
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_count_has_a_bucket_near_it_and_buckets_are_few() {
        for most in [1, 3, 100, 256, 2047, 1 << 17] {
            let all: Vec<usize> = buckets(most).collect();
            assert!(all.len() < 100 && all.last() == Some(&most), "{all:?}");
            for (rows, padded) in (1..=most).map(|rows| (rows, bucket(rows, most))) {
                assert!(all.binary_search(&padded).is_ok() && padded >= rows);
                assert!(padded - rows <= (rows / 8).max(31), "{rows} rows are padded to {padded}");
            }
        }
    }
}
