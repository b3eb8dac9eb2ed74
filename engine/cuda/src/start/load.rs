//! Streams the weights to the device through two pinned buffers, so that reading and copying overlap. A few threads
//! read and convert into each.

use std::collections::HashSet;
use std::ops::Range;

use plimsoll_checkpoint::{Tensor, Weights};
use plimsoll_model::{Param, Place};
use plimsoll_packed::{PANEL, Tile, Vector, int8};
use plimsoll_plan::{Bytes, Dtype, Quantization, STAGING};
use plimsoll_protocol::{Failure, Progress, Reason};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::compile::Formats;
use crate::driver::arena::Arena;
use crate::driver::{Pinned, Stream};
use crate::error::Result;
use crate::start::convert::{convert_row, round_rows};
use crate::step::batch::size;

/// Weights that are rounded at a time. They fit the staging buffer as stored and as rounded, and mostly stay in cache.
const ROUND_AT_ONCE: usize = 1 << 19;

/// With more, each one's part of the staging buffer would make for short reads.
const MOST_THREADS: usize = 4;

/// Puts the matrices in the arena in their `formats` unless they are quantised, and the norms and biases in `f32`.
pub(crate) fn load_weights(
    stream: Stream,
    arena: &Arena,
    weights: &Weights,
    formats: Formats,
    on_progress: &mut dyn FnMut(Progress),
) -> Result {
    let pinned = [Pinned::new(stream, STAGING)?, Pinned::new(stream, STAGING)?];
    let threads = std::thread::available_parallelism().map_or(1, |all| all.get().min(MOST_THREADS));
    let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("load-{index}")).build();
    let pool = pool.map_err(|error| Failure::new(Reason::EngineError, format!("cannot start a thread: {error}")))?;
    let mut uploader = Uploader { arena, weights, pool, pinned };
    let mut progress = Progress { done_bytes: Bytes(0), total_bytes: weights.size() };
    // Random layers are alike, so the device can copy them far faster than the host could send them.
    let is_copied = |Param { kind, copy }| weights.are_random() && !kind.role.is_vector() && copy > 1;
    let mut copied = HashSet::new();
    for tensor in weights.tensors() {
        let Place { param: param @ Param { kind, copy }, first_row } = tensor.place;
        match (tensor.format.is_quantized(), formats.quantize.filter(|_| kind.role.is_quantizable())) {
            _ if is_copied(param) && !copied.insert((kind, copy)) => Ok(()),
            _ if is_copied(param) => stream.copy(arena.param(param), arena.copy(kind, 1), arena.buffer(kind).size()),
            _ if kind.role.is_vector() => stream.write(arena.row(kind, copy, first_row), &weights.read_vector(tensor)?),
            (true, _) => uploader.send_packed(tensor),
            (false, Some(Quantization::Int8)) => uploader.send_rounded(tensor, formats.activation),
            (false, None) => uploader.send_rows(tensor, formats.activation),
        }?;
        progress.done_bytes = progress.done_bytes + tensor.size();
        on_progress(progress);
    }
    stream.wait()
}

struct Uploader<'a> {
    arena: &'a Arena,
    weights: &'a Weights,
    pool: ThreadPool,
    /// The one to fill, and the one that is being copied.
    pinned: [Pinned; 2],
}

impl Uploader<'_> {
    fn send_rows(&mut self, tensor: &Tensor, format: Dtype) -> Result {
        let Place { param: Param { kind, copy }, first_row } = tensor.place;
        let stored_row = (tensor.dtype.size() * tensor.width).as_usize();
        let device_row = (format.size() * self.arena.buffer(kind).width).as_usize();
        let rows_at_once = (STAGING.as_usize() / stored_row.max(device_row)).min(tensor.rows).max(1);
        let is_ready = (tensor.dtype, stored_row) == (format, device_row);
        let weights = self.weights;
        for first in (0..tensor.rows).step_by(rows_at_once) {
            let rows = rows_at_once.min(tensor.rows - first);
            let staged = &mut self.pinned[0].bytes()?[..rows * device_row];
            share_out(&self.pool, staged, device_row, |own, staged| {
                if is_ready {
                    return weights.read(tensor, first + own.start, staged);
                }
                with_stored(weights, &tensor.part(first + own.start..first + own.end, 0..tensor.width), |stored| {
                    let mut pairs = stored.chunks_exact(stored_row).zip(staged.chunks_exact_mut(device_row));
                    pairs.try_for_each(|(stored, staged)| convert_row(tensor, stored, format, staged))
                })
            })?;
            self.pinned[0].upload(0..rows * device_row, self.arena.row(kind, copy, first_row + first))?;
            self.swap()?;
        }
        Ok(())
    }

    fn send_packed(&mut self, tensor: &Tensor) -> Result {
        for tile in tensor.tiles() {
            let (weights, vectors) = (self.weights, tensor.vectors(&tile.inputs));
            let stride = vectors.len();
            self.send_panels(tensor.place, &tile, vectors, |part, panels| {
                weights.read_tile(tensor, part, panels, stride)
            })?;
        }
        Ok(())
    }

    /// The weights will be unpacked to `format`, so they must fit it.
    fn send_rounded(&mut self, tensor: &Tensor, format: Dtype) -> Result {
        let inputs = tensor.width.next_multiple_of(int8::GROUP).min(ROUND_AT_ONCE / PANEL);
        let outputs = ROUND_AT_ONCE / inputs / PANEL * PANEL;
        for tile in tensor.tiles_of(outputs, inputs) {
            let (weights, vectors) = (self.weights, int8::vectors(tile.inputs.start)..int8::vectors(tile.inputs.end));
            self.send_panels(tensor.place, &tile, vectors, |Tile { outputs, inputs }, panels| {
                let part = tensor.part(outputs.clone(), inputs.clone());
                with_stored(weights, &part, |stored| round_rows(&part, stored, format, panels))
            })?;
        }
        Ok(())
    }

    /// Has `fill` stage the panels of each part of `tile` end to end, and sends them. They are these `vectors` of whole ones.
    fn send_panels(
        &mut self,
        place: Place,
        tile: &Tile,
        vectors: Range<usize>,
        fill: impl Fn(&Tile, &mut [Vector]) -> Result<(), Failure> + Sync,
    ) -> Result {
        let Place { param: Param { kind, copy }, first_row } = place;
        let (panels, stride) = (tile.outputs.len().div_ceil(PANEL), vectors.len());
        let staged = &mut bytemuck::cast_slice_mut(self.pinned[0].bytes()?)[..panels * stride];
        share_out(&self.pool, staged, stride, |own, staged| {
            let [start, end] =
                [own.start, own.end].map(|panel| tile.outputs.end.min(tile.outputs.start + panel * PANEL));
            fill(&Tile { outputs: start..end, inputs: tile.inputs.clone() }, staged)
        })?;
        // Whole panels lie end to end on the device too.
        let at_once = if stride == self.arena.buffer(kind).width { panels } else { 1 };
        let (skipped, run) = (size::<Vector>(vectors.start), size::<Vector>(stride).as_usize());
        for panel in (0..panels).step_by(at_once) {
            let to = self.arena.row(kind, copy, first_row + tile.outputs.start + panel * PANEL) + skipped;
            self.pinned[0].upload(panel * run..(panel + at_once) * run, to)?;
        }
        self.swap()
    }

    fn swap(&mut self) -> Result {
        self.pinned[0].mark()?;
        self.pinned.swap(0, 1);
        Ok(())
    }
}

/// Gives each thread some of the items in `staged`, each of which has `length` values, and their indices.
fn share_out<T: Send>(
    pool: &ThreadPool,
    staged: &mut [T],
    length: usize,
    fill: impl Fn(Range<usize>, &mut [T]) -> Result<(), Failure> + Sync,
) -> Result<(), Failure> {
    let each = (staged.len() / length).div_ceil(pool.current_num_threads());
    let parts = staged.par_chunks_mut(each * length).enumerate();
    pool.install(|| parts.try_for_each(|(index, part)| fill(index * each..index * each + part.len() / length, part)))
}

/// Gives `convert` all the rows of `part`, as they are stored.
fn with_stored(
    weights: &Weights,
    part: &Tensor,
    convert: impl FnOnce(&[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let size = (part.dtype.size() * part.rows * part.width).as_usize();
    // Of `f32`, to be aligned for any format.
    let mut words = vec![0f32; size.div_ceil(size_of::<f32>())];
    let stored = &mut bytemuck::cast_slice_mut(&mut words)[..size];
    weights.read(part, 0, stored).and_then(|()| convert(stored))
}
