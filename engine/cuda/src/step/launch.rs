//! Launches each of our own kernels on the arena's buffers. The arguments are in the order of `kernels/*.cu`.

use std::ops::Range;
use std::path::Path;

use plimsoll_model::Value::{Attended, GateUp, Logits, Normed, OutputGate, Projected, Qkv, Residual};
use plimsoll_model::{Attend, Heads, Normalize, Param, Program, Role};
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::{ComputeCapability, head_parts, padded};

use crate::compile::{self, Formats, Unit};
use crate::driver::arena::Arena;
use crate::driver::{Address, Argument, Function, Gpu, Queue};
use crate::error::Result;
use crate::gemm::{TiledKernels, WeightFormat};
use crate::parallel::exchange::Exchange;
use crate::step::batch::{LaunchCounts, Offsets, size, tile_queries};
use crate::step::delta::DeltaKernels;
use crate::step::experts::ExpertKernels;
use crate::step::records::SampleRequest;
use crate::step::splits::slices;

/// The 16-bit values in one 16-byte access.
pub(crate) const VECTOR: usize = 8;
pub(crate) const WARP: usize = 32;
pub(crate) const SMALL_BLOCK: usize = 128;
pub(crate) const LARGEST_BLOCK: usize = 1024;

/// The kernels, compiled for one model and loaded.
pub(crate) struct Kernels {
    embed: Function,
    rms_norm: Function,
    rotate_and_cache: Function,
    swiglu: Function,
    gate_output: Function,
    attend_prefill: Function,
    pub attend_prefill_wide: Option<Function>,
    attend_decode: Function,
    attend_decode_rope: Function,
    sample: Function,
    pub tiled: TiledKernels,
    pub experts: Option<ExpertKernels>,
    pub delta: Option<DeltaKernels>,
    pub exchange: Exchange,
    pub gpu: Gpu,
    pub program: Program,
    pub formats: Formats,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu, program: &Program, formats: Formats, cache: Option<&Path>) -> Result<Self> {
        let (load, capability) = (|unit| compile::load(gpu, &unit, cache), gpu.card().capability);
        let [pointwise, prefill, decode, sampler] = Unit::all(program, formats, capability);
        let (pointwise, prefill, decode) = (load(pointwise)?, load(prefill)?, load(decode)?);
        let head_dim = program.cache.heads.head_dim;
        let prefill = |name, is_wide| prefill.function(name)?.with_shared(prefill_shared_bytes(head_dim, is_wide));
        let has_wide = capability >= ComputeCapability(80) && head_parts(head_dim) == 1;
        let (has_range, weights) = (formats.activation == program.dtype, WeightFormat::of(program, formats.quantize));
        Ok(Self {
            embed: pointwise.function("embed")?,
            rms_norm: pointwise.function("rms_norm")?,
            rotate_and_cache: pointwise.function("rotate_and_cache")?,
            swiglu: pointwise.function("swiglu")?,
            gate_output: pointwise.function("gate_output")?,
            exchange: Exchange::new(&pointwise, gpu.stream, has_range.then_some(formats.activation))?,
            attend_prefill: prefill("attend_prefill", false)?,
            attend_prefill_wide: has_wide.then(|| prefill("attend_prefill_wide", true)).transpose()?,
            attend_decode: decode.function("attend_decode")?,
            attend_decode_rope: decode.function("attend_decode_rope")?,
            sample: load(sampler)?.function("sample")?,
            tiled: TiledKernels::load(program, weights, formats.activation, capability, load)?,
            experts: Unit::experts(program, capability).map(|unit| ExpertKernels::new(&load(unit)?)).transpose()?,
            delta: Unit::delta(program, formats.activation, capability)
                .map(|unit| DeltaKernels::new(&load(unit)?))
                .transpose()?,
            gpu: gpu.clone(),
            program: program.clone(),
            formats,
        })
    }

    /// For a step whose records are in the arena.
    pub(crate) fn on<'a>(&'a self, arena: &'a Arena, counts: LaunchCounts, is_programmatic: bool) -> Launcher<'a> {
        let (queue, rows) = (Queue { stream: self.gpu.stream, is_programmatic }, arena.address(StepInputs));
        Launcher { kernels: self, program: &self.program, arena, queue, counts, rows, offsets: counts.offsets() }
    }
}

/// The dynamic shared memory in which a prefill kernel keeps its tile of values, and the wide one its queries too.
pub(crate) fn prefill_shared_bytes(head_dim: usize, is_wide: bool) -> usize {
    const KEYS: usize = 64;
    let queries = if is_wide { tile_queries(true) * head_dim } else { 0 };
    (KEYS * (head_dim / head_parts(head_dim) + VECTOR) + queries) * size_of::<u16>()
}

pub(crate) struct Launcher<'a> {
    kernels: &'a Kernels,
    program: &'a Program,
    arena: &'a Arena,
    pub queue: Queue,
    pub counts: LaunchCounts,
    /// The first of the step's records.
    rows: Address,
    offsets: Offsets,
}

impl Launcher<'_> {
    /// Fills the residual stream and the rotation, and applies the first norm.
    pub(crate) fn embed(&self, scale: f32, norm: Param) -> Result {
        let Self { kernels, program, arena, .. } = self;
        let arguments: [&dyn Argument; _] = [
            &self.rows,
            &self.blocks(),
            &arena.address(Sampled),
            &self.cached_tokens(),
            &arena.address(Role::Embedding),
            &program.tokens.start,
            &program.tokens.end,
            &scale,
            &arena.address(Frequencies),
            &program.ropes.len(),
            &program.ropes[0].gain,
            &arena.param(norm),
            &padded(program.hidden),
            &(program.hidden as f32).recip(),
            &program.norm_epsilon,
            &arena.address(Rotation),
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        // It follows the copy of the records, which every kernel may read before it waits.
        kernels.embed.launch(self.queue.stream.into(), [self.counts.rows, 1, 1], self.norm_threads(), &arguments)
    }

    pub(crate) fn norm(&self, normalize: &Normalize) -> Result {
        self.rms_norm(normalize, Address::NULL, self.counts.rows)
    }

    /// The same for the rows of some sample requests, which come out side by side.
    pub(crate) fn gather_norm(&self, normalize: &Normalize, sample_requests: &Range<usize>) -> Result {
        self.rms_norm(normalize, self.sample_request(sample_requests.start), sample_requests.len())
    }

    fn rms_norm(&self, &Normalize { update, norm }: &Normalize, sample_requests: Address, rows: usize) -> Result {
        let Self { kernels, program, arena, .. } = self;
        let arguments: [&dyn Argument; _] = [
            &sample_requests,
            &update.map_or(Address::NULL, |_| arena.address(Projected)),
            &arena.param(update.and_then(|update| update.norm)),
            &update.map_or(0.0, |update| update.scale),
            &arena.param(norm),
            &padded(program.hidden),
            &(program.hidden as f32).recip(),
            &program.norm_epsilon,
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        kernels.rms_norm.launch(self.queue, [rows, 1, 1], self.norm_threads(), &arguments)
    }

    pub(crate) fn rotate_and_cache(&self, attend: &Attend) -> Result {
        let Heads { heads, kv_heads, head_dim } = self.program.cache.heads;
        let threads = (heads + 2 * kv_heads) * (head_dim / (2 * VECTOR)).next_power_of_two();
        let grid = [self.counts.rows, threads.div_ceil(SMALL_BLOCK), 1];
        self.launch_on_heads(&self.kernels.rotate_and_cache, grid, self.rows, attend, &[])
    }

    /// Attention, for all the rows of the step. With `fuses_rope`, the step must have no prefill.
    pub(crate) fn attend(&self, attend: &Attend, fuses_rope: bool) -> Result {
        let (Self { kernels, arena, counts, .. }, heads) = (self, self.program.cache.heads);
        let (window, attended, parts) = (attend.window.0, arena.address(Attended), head_parts(heads.head_dim));
        if !fuses_rope {
            self.rotate_and_cache(attend)?;
        }
        if counts.tiles > 0 {
            let kernel =
                kernels.attend_prefill_wide.as_ref().filter(|_| counts.is_wide).unwrap_or(&kernels.attend_prefill);
            let (tiles, cache, qkv) = (self.rows + self.offsets.tiles, self.cache(attend.layer), arena.address(Qkv));
            let arguments: [&dyn Argument; _] =
                [&tiles, &self.blocks(), &cache, &(attend.group as usize), &window, &qkv, &attended];
            kernel.launch(self.queue, [counts.tiles * parts, heads.kv_heads, 1], SMALL_BLOCK, &arguments)?;
        }
        if counts.decodes > 0 {
            let kernel = if fuses_rope { &kernels.attend_decode_rope } else { &kernels.attend_decode };
            let own: [&dyn Argument; _] = [&window, &arena.address(Partials), &arena.address(Arrivals), &attended];
            let grid = [counts.decodes * parts, slices(heads), 1];
            self.launch_on_heads(kernel, grid, self.rows + self.offsets.decodes, attend, &own)?;
        }
        Ok(())
    }

    /// Launches a kernel that can rotate and cache the heads of its `records`, with its `own` arguments last.
    fn launch_on_heads(
        &self,
        kernel: &Function,
        grid: [usize; 3],
        records: Address,
        attend: &Attend,
        own: &[&dyn Argument],
    ) -> Result {
        let Self { program, arena, .. } = self;
        let common: [&dyn Argument; _] = [
            &records,
            &self.blocks(),
            &self.cache(attend.layer),
            &(attend.group as usize),
            &arena.address(Qkv),
            &arena.row(Rotation, 0, attend.rope),
            &arena.param(attend.bias),
            &arena.param(attend.qk_norm),
            &program.norm_epsilon,
            &attend.query_scale,
            &program.ropes.len(),
            &program.cache.heads.heads,
            &program.cache.heads.kv_heads,
        ];
        kernel.launch(self.queue, grid, SMALL_BLOCK, &[&common, own].concat())
    }

    pub(crate) fn swiglu(&self, rows: usize) -> Result {
        let width = self.arena.buffer(GateUp).width / 2;
        let grid = [rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        self.kernels.swiglu.launch(self.queue, grid, SMALL_BLOCK, &[&width, &self.arena.address(GateUp)])
    }

    pub(crate) fn gate_output(&self) -> Result {
        let (width, [logits, attended]) =
            (self.arena.buffer(Attended).width, [OutputGate, Attended].map(|it| self.arena.address(it)));
        let grid = [self.counts.rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        self.kernels.gate_output.launch(self.queue, grid, SMALL_BLOCK, &[&width, &logits, &attended])
    }

    /// Answers the sample requests whose logits are in the tile.
    pub(crate) fn sample(&self, sample_requests: &Range<usize>) -> Result {
        let Self { kernels, program, arena, .. } = self;
        let arguments: [&dyn Argument; _] = [
            &self.sample_request(sample_requests.start),
            &self.rows,
            &self.blocks(),
            &self.cached_tokens(),
            &arena.address(Logits),
            &program.vocab,
            &arena.buffer(Logits).width,
            &arena.address(Sampler),
            &arena.row(Sampled, 0, sample_requests.start),
            &arena.row(Alternatives, 0, sample_requests.start),
        ];
        kernels.sample.launch(self.queue, [sample_requests.len(), 1, 1], LARGEST_BLOCK, &arguments)
    }

    fn norm_threads(&self) -> usize {
        self.program.hidden.div_ceil(VECTOR).next_multiple_of(WARP).min(LARGEST_BLOCK)
    }

    fn sample_request(&self, index: usize) -> Address {
        self.rows + self.offsets.sample_requests + size::<SampleRequest>(index)
    }

    fn blocks(&self) -> Address {
        self.rows + self.offsets.blocks
    }

    fn cache(&self, layer: usize) -> Address {
        self.arena.row(CacheAddresses, 0, layer)
    }

    fn cached_tokens(&self) -> Address {
        self.cache(self.program.cache.layers)
    }
}
