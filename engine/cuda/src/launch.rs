//! Launches each of our own kernels on the arena's buffers. The arguments are in the order of `kernels/*.cu`.

use std::ops::Range;
use std::path::Path;

use plimsoll_checkpoint::ModelConfig;
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::{ModelShape, SPLIT_ROWS, Tokens, padded};

use crate::arena::Arena;
use crate::batch::{Offsets, Work, size};
use crate::compile::{self, Formats, Program};
use crate::driver::{Address, Argument, Function, Gpu, Stream};
use crate::error::Result;
use crate::exchange::Exchange;
use crate::packed::{Packed, Packing};
use crate::records::Readout;

/// The 16-bit values in one 16-byte access.
pub(crate) const VECTOR: usize = 8;
const WARP: usize = 32;
pub(crate) const SMALL_BLOCK: usize = 128;
const LARGEST_BLOCK: usize = 1024;
/// Decode attention splits its keys until each multiprocessor has this many thread blocks, which evens out their load.
const BLOCKS_A_MULTIPROCESSOR: usize = 8;
/// One thread block merges all the splits of its heads.
const MAX_SPLITS: usize = 32;

/// The kernels, compiled for one model and loaded.
pub(crate) struct Kernels {
    embed: Function,
    add_norm: Function,
    rotate_and_cache: Function,
    swiglu: Function,
    attend_prefill: Function,
    attend_decode: Function,
    read_out: Function,
    pub packed: Option<Packed>,
    pub exchange: Exchange,
    stream: Stream,
    shape: ModelShape,
    /// Those in this GPU's embedding table.
    tokens: Range<usize>,
    epsilon: f32,
    rope_gain: f32,
    windows: Vec<Tokens>,
    multiprocessors: usize,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu, config: &ModelConfig, formats: Formats, cache: Option<&Path>) -> Result<Self> {
        let load = |program| compile::load(gpu, &program, cache);
        let [pointwise, prefill, decode, sampler] = Program::all(&config.shape, formats, gpu.card().architecture);
        let pointwise = load(pointwise)?;
        let packed = Packing::of(&config.shape, formats.quantize).map(|packing| {
            Packed::new(&load(Program::packed(packing, formats, gpu.card().architecture))?, gpu.stream, packing.group)
        });
        let has_range = formats.activation == config.shape.dtype;
        Ok(Self {
            embed: pointwise.function(c"embed")?,
            add_norm: pointwise.function(c"add_norm")?,
            rotate_and_cache: pointwise.function(c"rotate_and_cache")?,
            swiglu: pointwise.function(c"swiglu")?,
            exchange: Exchange::new(&pointwise, gpu.stream, has_range.then_some(formats.activation))?,
            attend_prefill: load(prefill)?.function(c"attend_prefill")?,
            attend_decode: load(decode)?.function(c"attend_decode")?,
            read_out: load(sampler)?.function(c"read_out")?,
            packed: packed.transpose()?,
            stream: gpu.stream,
            shape: config.shape,
            tokens: 0..config.shape.vocab,
            epsilon: config.norm_epsilon,
            rope_gain: config.rope_gain,
            windows: config.windows.clone(),
            multiprocessors: gpu.multiprocessors(),
        })
    }

    /// For a GPU that has only these rows of the embedding table.
    pub(crate) fn embedding(self, tokens: Range<usize>) -> Self {
        Self { tokens, ..self }
    }

    /// For a step whose records are in the arena.
    pub(crate) fn on<'a>(&'a self, arena: &'a Arena, work: Work) -> Launcher<'a> {
        Launcher { kernels: self, arena, work, rows: arena.address(StepInputs), offsets: work.offsets() }
    }
}

pub(crate) struct Launcher<'a> {
    kernels: &'a Kernels,
    arena: &'a Arena,
    work: Work,
    /// The first of the step's records.
    rows: Address,
    offsets: Offsets,
}

impl Launcher<'_> {
    /// Fills the residual stream and the rotation, and applies the first norm.
    pub(crate) fn embed(&self) -> Result {
        let (Kernels { embed, stream, shape, tokens, epsilon, rope_gain, .. }, arena) = (self.kernels, self.arena);
        let arguments: [&dyn Argument; _] = [
            &self.rows,
            &self.blocks(),
            &arena.address(Drawn),
            &self.cached_tokens(),
            &arena.address(Embedding),
            &tokens.start,
            &tokens.end,
            &arena.address(Frequencies),
            rope_gain,
            &arena.copy(Norm, 0),
            &padded(shape.hidden),
            &(shape.hidden as f32).recip(),
            epsilon,
            &arena.address(Rotation),
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        embed.launch(*stream, [self.work.rows, 1, 1], self.norm_threads(), &arguments)
    }

    /// Adds the latest projection to the residual stream, and applies a norm.
    pub(crate) fn add_norm(&self, norm: usize) -> Result {
        self.norm(norm, Address::NULL, self.work.rows)
    }

    /// The same with the last norm, for the rows of some readouts, which come out side by side.
    pub(crate) fn gather_norm(&self, readouts: &Range<usize>) -> Result {
        self.norm(2 * self.kernels.shape.layers, self.readout(readouts.start), readouts.len())
    }

    fn norm(&self, norm: usize, readouts: Address, rows: usize) -> Result {
        let (Kernels { add_norm, stream, shape, epsilon, .. }, arena) = (self.kernels, self.arena);
        let arguments: [&dyn Argument; _] = [
            &readouts,
            &arena.address(Projected),
            &arena.copy(Norm, norm),
            &padded(shape.hidden),
            &(shape.hidden as f32).recip(),
            epsilon,
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        add_norm.launch(*stream, [rows, 1, 1], self.norm_threads(), &arguments)
    }

    pub(crate) fn rotate_and_cache(&self, layer: usize) -> Result {
        let (Kernels { rotate_and_cache, stream, shape, epsilon, .. }, arena) = (self.kernels, self.arena);
        let threads = (shape.heads + 2 * shape.kv_heads) * (shape.head_dim / (2 * VECTOR)).next_power_of_two();
        let grid = [self.work.rows, threads.div_ceil(SMALL_BLOCK), 1];
        let optional = |kind, is_there| if is_there { arena.copy(kind, layer) } else { Address::NULL };
        let arguments: [&dyn Argument; _] = [
            &self.rows,
            &self.blocks(),
            &self.cache(layer),
            &arena.address(Rotation),
            &optional(QkvBias, shape.qkv_bias),
            &optional(HeadNorm, shape.qk_norm),
            epsilon,
            &shape.heads,
            &shape.kv_heads,
            &arena.address(Qkv),
        ];
        rotate_and_cache.launch(*stream, grid, SMALL_BLOCK, &arguments)
    }

    pub(crate) fn attend(&self, layer: usize) -> Result {
        let (Kernels { attend_prefill, attend_decode, stream, shape, .. }, arena) = (self.kernels, self.arena);
        let (blocks, cache, qkv, attended) =
            (self.blocks(), self.cache(layer), arena.address(Qkv), arena.address(Attended));
        let (Work { tiles, decodes, .. }, Tokens(window)) = (self.work, self.kernels.windows[layer]);
        if tiles > 0 {
            let arguments: [&dyn Argument; _] =
                [&(self.rows + self.offsets.tiles), &blocks, &cache, &window, &qkv, &attended];
            attend_prefill.launch(*stream, [tiles, shape.kv_heads, 1], SMALL_BLOCK, &arguments)?;
        }
        if decodes > 0 {
            // The splits depend on the batch alone, since a graph cannot follow the lengths.
            let slices = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(16);
            let wanted = (self.kernels.multiprocessors * BLOCKS_A_MULTIPROCESSOR).div_ceil(decodes * slices);
            let splits = wanted.min(SPLIT_ROWS / decodes).clamp(1, MAX_SPLITS);
            let (partials, arrivals) = (arena.address(Partials), arena.address(Arrivals));
            let arguments: [&dyn Argument; _] =
                [&(self.rows + self.offsets.decodes), &blocks, &cache, &window, &qkv, &partials, &arrivals, &attended];
            attend_decode.launch(*stream, [decodes, slices, splits], SMALL_BLOCK, &arguments)?;
        }
        Ok(())
    }

    pub(crate) fn swiglu(&self) -> Result {
        let Kernels { swiglu, stream, shape, .. } = self.kernels;
        let width = padded(shape.intermediate);
        let grid = [self.work.rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        swiglu.launch(*stream, grid, SMALL_BLOCK, &[&width, &self.arena.address(GateUp)])
    }

    /// Answers the readouts whose logits are in the tile.
    pub(crate) fn read_out(&self, readouts: &Range<usize>) -> Result {
        let (Kernels { read_out, stream, shape, .. }, arena) = (self.kernels, self.arena);
        let arguments: [&dyn Argument; _] = [
            &self.readout(readouts.start),
            &self.rows,
            &self.blocks(),
            &self.cached_tokens(),
            &arena.address(Logits),
            &shape.vocab,
            &arena.buffer(Logits).width,
            &arena.address(Sampler),
            &arena.row(Drawn, 0, readouts.start),
            &arena.row(Alternatives, 0, readouts.start),
        ];
        read_out.launch(*stream, [readouts.len(), 1, 1], LARGEST_BLOCK, &arguments)
    }

    fn norm_threads(&self) -> usize {
        self.kernels.shape.hidden.div_ceil(VECTOR).next_multiple_of(WARP).min(LARGEST_BLOCK)
    }

    fn readout(&self, index: usize) -> Address {
        self.rows + self.offsets.readouts + size::<Readout>(index)
    }

    fn blocks(&self) -> Address {
        self.rows + self.offsets.blocks
    }

    fn cache(&self, layer: usize) -> Address {
        self.arena.row(CacheAddresses, 0, layer)
    }

    fn cached_tokens(&self) -> Address {
        self.cache(self.kernels.shape.layers)
    }
}
