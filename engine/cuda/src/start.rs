//! Start-up: the kernels, the weights and the scratch, a warm-up, the graphs, the measurement, and last the KV cache.

use plimsoll_checkpoint::{ModelConfig, Weights};
use plimsoll_plan::BufferKind::{Frequencies, GemmWorkspace, Logits};
use plimsoll_plan::{Blocks, Bytes, Card, Layout, Limits, Tokens};
use plimsoll_protocol::DevicePhase::*;
use plimsoll_protocol::{Failure, Penalties, Progress, Sampling};
use plimsoll_scheduler::{Backend, Choice, Chunk, Readout, Step};

use crate::arena::Arena;
use crate::backend::{CudaBackend, Runner};
use crate::batch::{bucket, buckets};
use crate::blas::Blas;
use crate::compile::Formats;
use crate::decoder::Decoder;
use crate::driver::free_memory;
use crate::error::{Result, during};
use crate::launch::Kernels;
use crate::load::load_weights;
use crate::{Gpu, Settings, check_shape};

/// A larger step runs for long enough that the host queues the next one in its shadow.
const MAX_GRAPH_SEQUENCES: usize = 512;

/// All that it takes to start a back end.
pub struct Loader<'a> {
    /// Where it runs.
    pub gpu: &'a Gpu,
    /// The model's config.
    pub config: &'a ModelConfig,
    /// Its weights.
    pub weights: &'a Weights,
    /// What to allocate. It must be for the same shape, and for this card.
    pub layout: &'a Layout,
    /// The limits that the layout is for.
    pub limits: &'a Limits,
    /// How to run.
    pub settings: &'a Settings,
    /// Called after each tensor.
    pub on_progress: &'a mut dyn FnMut(Progress),
}

/// A back end that lacks only its KV cache.
pub struct WarmedUp {
    runner: Runner,
    card: Card,
    runtime: Bytes,
    guard_buffers: bool,
}

impl Loader<'_> {
    /// Allocates all but the KV cache, reads the weights in, and makes the driver take all that it ever will.
    pub fn load(self) -> Result<WarmedUp, Failure> {
        let Self { gpu, config, weights, layout, limits, settings, on_progress } = self;
        let (card, stream, guard_buffers) = (gpu.card(), gpu.stream, settings.guard_buffers);
        check_shape(&config.shape)?;
        let activation = card.architecture.format_for(weights.matrix_dtype());
        let formats = Formats { activation, cached: layout.kv_dtype };
        tracing::info!(weights = %activation, kv_cache = %layout.kv_dtype, "loading onto {gpu}");

        let kernels = during(LoadingKernels, || {
            Blas::check(gpu)?;
            Kernels::load(gpu, config, formats, settings.kernel_cache.as_deref())
        })?;
        let mut runner = during(Allocating, || {
            let arena = Arena::fixed(stream, layout, guard_buffers)?;
            let workspace = (arena.address(GemmWorkspace), arena.buffer(GemmWorkspace).size());
            let blas = Blas::new(stream, activation, workspace)?;
            Runner::new(stream, Decoder { kernels, blas, arena }, config.shape)
        })?;
        // Loading takes minutes and no device memory, so whatever changes meanwhile is another process's doing.
        let held_by_others = during(LoadingWeights, || {
            let free_before = free_memory()?;
            stream.write(runner.decoder.arena.address(Frequencies), &config.rope_frequencies)?;
            load_weights(stream, &runner.decoder.arena, weights, activation, on_progress)?;
            Ok(card.held_by_others + free_before - free_memory()?)
        })?;

        let one_block = layout.with_cache(Blocks(1).tokens());
        let cache = during(WarmingUp, || runner.decoder.arena.attach_cache(stream, &one_block, guard_buffers))?;
        during(WarmingUp, || warm_up(&mut runner, limits))?;
        if settings.graphs {
            during(CapturingGraphs, || capture_graphs(&mut runner, limits))?;
        }
        drop(cache);

        let free = during(WarmingUp, free_memory)?;
        let runtime = card.memory - held_by_others - free - runner.decoder.arena.size();
        Ok(WarmedUp { runner, card: Card { held_by_others, ..card }, runtime, guard_buffers })
    }
}

impl WarmedUp {
    /// The card, with what other processes hold of it now.
    pub fn card(&self) -> Card {
        self.card
    }

    /// What the context, the kernels, cuBLASLt and the graphs have taken of the card.
    pub fn runtime(&self) -> Bytes {
        self.runtime
    }

    /// Makes the last allocation. `layout` may differ from the loader's only in the size of its cache.
    pub fn allocate_cache(self, layout: &Layout) -> Result<Box<dyn Backend>, Failure> {
        let Self { runner, guard_buffers, .. } = self;
        let cache =
            during(AllocatingCache, || runner.decoder.arena.attach_cache(runner.stream, layout, guard_buffers))?;
        Ok(Box::new(CudaBackend { runner, _cache: cache }))
    }
}

/// Runs the largest step of each kind. Every layer has the same kernels and shapes, so one stands for them all.
fn warm_up(runner: &mut Runner, limits: &Limits) -> Result {
    runner.decoder.prepare_products()?;
    let (rows, tile) = (limits.max_step_tokens.0, runner.decoder.arena.buffer(Logits).rows);
    let sequences = limits.max_sequences.min(rows);
    let length = rows.div_ceil(sequences).max(2).min(limits.max_context.0);
    runner.start(&blank_step(rows.min(sequences * length), length, tile), 1)?;
    runner.start(&blank_step(sequences, 1, 1), 1)?;
    runner.stream.wait()
}

fn capture_graphs(runner: &mut Runner, limits: &Limits) -> Result {
    let largest = bucket(limits.max_sequences.min(MAX_GRAPH_SEQUENCES), limits.max_step_tokens.0);
    buckets(largest).try_for_each(|sequences| runner.capture(sequences))?;
    // The driver may set more up at the first launch of any graph.
    runner.start(&blank_step(1, 1, 1), 1)?;
    runner.stream.wait()
}

/// A step of `rows` in sequences of `length`, which all share block 0. Its first readout draws with every filter.
fn blank_step(rows: usize, length: usize, readouts: usize) -> Step {
    let blocks = Tokens(length).blocks().0;
    let chunk = |first: usize| Chunk { rows: first..rows.min(first + length), position: 0, blocks: 0..blocks };
    let penalties = Penalties { repetition: 1.1, ..Penalties::NONE };
    let sampling = Sampling { penalties, temperature: 1.0, top_k: 50, top_p: 0.9, ..Sampling::GREEDY };
    let choice = Choice::Sample { sampling, uniform: 0.5, prompt_length: 1 };
    let first = Readout { row: 0, choice, logprobs: Some(1) };
    let others = (1..readouts.min(rows)).map(|row| Readout { row, choice: Choice::Given(0), logprobs: None });
    Step {
        tokens: vec![0; rows],
        carried: Vec::new(),
        chunks: (0..rows).step_by(length).map(chunk).collect(),
        blocks: vec![0; blocks],
        readouts: [first].into_iter().chain(others).collect(),
        steering: Vec::new(),
    }
}
