//! Launches each of our own kernels on the arena's buffers. The arguments are in the order of `kernels/*.cu`.

use std::ops::Range;

use plimsoll_model::Value::{Logits, Normed, Projected, Residual};
use plimsoll_model::{Normalize, Operand, Param, Program, Role};
use plimsoll_plan::BufferKind::*;
use plimsoll_plan::padded;

use crate::Settings;
use crate::compile::{self, Formats, Unit};
use crate::driver::arena::Arena;
use crate::driver::{Address, Argument, Function, Gpu, Queue};
use crate::error::Result;
use crate::gemm::TiledKernels;
use crate::parallel::exchange::Exchange;
use crate::step::attention::AttentionKernels;
use crate::step::batch::{LaunchCounts, Offsets, size};
use crate::step::encoder::EncoderKernels;
use crate::step::experts::ExpertKernels;
use crate::step::lora::LoraKernels;
use crate::step::pool::PoolKernels;
use crate::step::records::SampleRequest;
use crate::step::recur::RecurKernels;
use crate::step::rows::RowKernels;

/// The 16-bit values in one 16-byte access.
pub(crate) const VECTOR: usize = 8;
pub(crate) const WARP: usize = 32;
pub(crate) const SMALL_BLOCK: usize = 128;
pub(crate) const LARGEST_BLOCK: usize = 1024;

/// The kernels, compiled for one model and loaded.
pub(crate) struct Kernels {
    embed: Function,
    rms_norm: Function,
    swiglu: Function,
    sample: Function,
    pub checksum: Function,
    pub attention: Vec<AttentionKernels>,
    pub tiled: TiledKernels,
    pub experts: Option<ExpertKernels>,
    pub recur: Option<RecurKernels>,
    pub rows: Option<RowKernels>,
    pub encoder: Option<EncoderKernels>,
    pub pool: Option<PoolKernels>,
    pub lora: Option<LoraKernels>,
    pub exchange: Exchange,
    pub gpu: Gpu,
    pub program: Program,
    pub formats: Formats,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu, program: &Program, formats: Formats, settings: &Settings) -> Result<Self> {
        let (load, capability) = (|unit| compile::load(gpu, &unit, settings), gpu.card().capability);
        let (activation, on) = (formats.activation, (formats, capability));
        let pointwise = load(Unit::pointwise(program, activation, capability))?;
        let [experts, rows, pool, lora] =
            [Unit::experts, Unit::rows, Unit::pool, Unit::lora].map(|unit| unit(program, activation, capability));
        let attention = program.cache.distinct_heads().map(|heads| AttentionKernels::load(program, heads, on, load));
        Ok(Self {
            embed: pointwise.function("embed")?,
            rms_norm: pointwise.function("rms_norm")?,
            swiglu: pointwise.function("swiglu")?,
            exchange: Exchange::new(&pointwise, gpu.stream, (activation == program.dtype).then_some(activation))?,
            sample: load(Unit::sampler(capability))?.function("sample")?,
            checksum: load(Unit::checksum(capability))?.function("checksum")?,
            attention: attention.collect::<Result<_>>()?,
            tiled: TiledKernels::load(program, formats, capability, load)?,
            experts: experts.map(|unit| ExpertKernels::new(&load(unit)?)).transpose()?,
            recur: Unit::linear(program, activation, capability)
                .map(|units| RecurKernels::new(units.map(load)))
                .transpose()?,
            rows: rows.map(|unit| RowKernels::new(&load(unit)?)).transpose()?,
            encoder: Unit::encoder(program, activation, capability)
                .map(|units| EncoderKernels::new(program, units.map(load)))
                .transpose()?,
            pool: pool.map(|unit| PoolKernels::new(&load(unit)?)).transpose()?,
            lora: lora.map(|unit| LoraKernels::new(&load(unit)?)).transpose()?,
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

pub(crate) struct Launcher<'a> {
    pub(super) kernels: &'a Kernels,
    pub(super) program: &'a Program,
    pub(super) arena: &'a Arena,
    pub queue: Queue,
    pub counts: LaunchCounts,
    /// The first of the step's records.
    pub(super) rows: Address,
    pub(super) offsets: Offsets,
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
            &arena.param(update.and_then(|update| update.bias)),
            &arena.param(update.and_then(|update| update.stream_scale)),
            &arena.param(norm),
            &padded(program.hidden),
            &(program.hidden as f32).recip(),
            &program.norm_epsilon,
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        kernels.rms_norm.launch(self.queue, [rows, 1, 1], self.norm_threads(), &arguments)
    }

    pub(crate) fn swiglu(&self, operand: Operand, rows: usize) -> Result {
        let width = self.arena.buffer(operand).width / self.program.gate.inputs();
        let grid = [rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        self.kernels.swiglu.launch(self.queue, grid, SMALL_BLOCK, &[&width, &self.arena.address(operand)])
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

    pub(super) fn sample_request(&self, index: usize) -> Address {
        self.rows + self.offsets.sample_requests + size::<SampleRequest>(index)
    }

    pub(super) fn blocks(&self) -> Address {
        self.rows + self.offsets.blocks
    }

    pub(super) fn cache(&self, layer: usize) -> Address {
        self.arena.row(CacheAddresses, 0, layer)
    }

    pub(super) fn cached_tokens(&self) -> Address {
        self.cache(self.program.cache.layers)
    }
}
