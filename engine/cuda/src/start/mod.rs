//! Start-up: the kernels and the buffers, tuning, the self-test, the weights, a warm-up, the graphs, the measurement,
//! and last the KV cache.
//!
//! Every rank ends a stage before any begins the next. Allocating, freeing or loading code can wait for all the GPUs,
//! so none of it may happen on one while another waits for it in a collective.

pub(crate) mod convert;
pub(crate) mod kept;
pub(crate) mod load;
pub(crate) mod rank;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use plimsoll_checkpoint::Weights;
use plimsoll_model::Value::Logits;
use plimsoll_model::{Model, Shard};
use plimsoll_plan::{
    Blocks, Bytes, GpuInfo, Layout, Limits, RuntimeMemory, SizingError, Tokens, check_for_gpu, graph_budget,
};
use plimsoll_protocol::DevicePhase::*;
use plimsoll_protocol::{Failure, KernelReport, Penalties, Progress, Sampling};
use plimsoll_scheduler::{Backend, Chunk, SampleRequest, Step, TokenSource};

use crate::compile::Formats;
use crate::error::Result;
use crate::parallel::peers::Link;
use crate::parallel::ranks::Ranks;
use crate::start::kept::Keeping;
use crate::start::rank::{Blueprint, Rank};
use crate::step::backend::{CudaBackend, Runner};
use crate::step::batch::{bucket, buckets};
use crate::step::decoder::Decoder;
use crate::tuning::rig::small_limits;
use crate::{Gpu, Settings, self_test};

/// A larger step runs for long enough that the host queues the next one in its shadow.
const MAX_GRAPH_SEQUENCES: usize = 512;
/// However few the sequences, their drafts can make a step of this many rows.
const GRAPH_ROWS_FOR_DRAFTS: usize = 64;
/// Steps this small are bound by their launches, so they get a graph whatever it takes.
const MIN_GRAPH_SEQUENCES: usize = 8;

/// All that it takes to start a back end.
pub struct Loader<'a> {
    /// Where it runs, or the first of the GPUs that share it.
    pub gpu: &'a Gpu,
    /// What it runs.
    pub model: &'a Model,
    /// Its weights.
    pub weights: &'a Weights,
    /// What to allocate on each GPU. It must be for the same model, and for these cards.
    pub layout: &'a Layout,
    /// The limits that the layout is for.
    pub limits: &'a Limits,
    /// How to run.
    pub settings: &'a Settings,
    /// How the weights outlive this process, if they do.
    pub keeping: Option<Keeping<'a>>,
    /// Called as the weights are read.
    pub on_progress: &'a mut dyn FnMut(Progress),
}

/// A back end that lacks only its KV cache.
pub struct WarmedUp {
    ranks: Ranks<Rank>,
    card: GpuInfo,
    kernels: KernelReport,
    runtime: RuntimeMemory,
    is_shared: bool,
}

impl Loader<'_> {
    /// Allocates all but the KV cache, reads the weights in, and makes the driver take all that it ever will.
    pub fn load(self) -> Result<WarmedUp, Failure> {
        self.load_with(&[])
    }

    /// The same, shared with `others`: the rest of what [`Gpu::open_several`] gave.
    pub fn load_with(self, others: &[Gpu]) -> Result<WarmedUp, Failure> {
        let Self { gpu, model, weights, layout, limits, settings, keeping, on_progress } = self;
        let gpus: Vec<Gpu> = [gpu].into_iter().chain(others).cloned().collect();
        check_for_gpu(&model.program(), layout.quantize)?;
        let activation = gpu.card().capability.format_for(weights.matrix_dtype());
        let formats = Formats { activation, cached: layout.kv_dtype, quantize: layout.quantize };
        tracing::info!(gpus = gpus.len(), weights = %activation, kv_cache = %layout.kv_dtype, "loading onto {gpu}");

        let part = |rank| {
            let program = model.lower(Shard::new(model, rank, gpus.len()).map_err(SizingError::from)?);
            weights.of_shard(&program).map(|weights| (program, weights))
        };
        let parts: Vec<_> = (0..gpus.len()).map(part).collect::<Result<_, _>>()?;
        let total_bytes = parts.iter().map(|(_, weights)| weights.size()).sum();
        let (settings, is_shared) = (settings.clone(), settings.is_shared);
        let (has_graphs, limits, one_block) = (
            settings.graphs && model.pooler.is_none(),
            *limits,
            layout.with_cache(&limits.with_pools_within(Blocks(1).tokens())),
        );
        let mut keeping = keeping.filter(|_| !settings.guard_buffers);
        let kept = keeping.as_mut().map(|Keeping { earlier, spare, .. }| {
            // The KV cache comes last, and until then only the self-test has a small one.
            let room = *spare + layout.total() - layout.with_cache(&small_limits(&limits)).total();
            (Mutex::new(earlier.drain(..).map(Some).collect()), room)
        });
        let blueprint = Arc::new(Blueprint { parts, layout: layout.clone(), limits, formats, settings, kept });

        let graph_budget = graph_budget(&blueprint.parts[0].0);
        let link = (gpus.len() > 1).then(|| Link::new(gpus.len())).transpose()?;
        let mut ranks = Ranks::start(gpus, link.clone(), move |gpu| Rank::new(gpu, &blueprint))?;
        if let Some(link) = link {
            ranks.each(Connecting, move |rank| rank.connect(&link))?;
        }
        let kernels = choose_kernels(&mut ranks)?;
        read_weights(&mut ranks, total_bytes, on_progress)?;
        let exported: Option<Vec<_>> = ranks.each(LoadingWeights, Rank::export_weights)?.into_iter().collect();
        keeping.into_iter().zip(exported).for_each(|(keeping, all)| (keeping.on_loaded)(all));
        ranks.each(WarmingUp, move |rank| rank.allocate_cache(&one_block))?;
        ranks.each(WarmingUp, move |rank| warm_up(&mut rank.runner, &limits))?;
        let graphs = if has_graphs { capture_graphs(&mut ranks, &limits, graph_budget, is_shared)? } else { Bytes(0) };
        let (cards, runtimes): (Vec<_>, Vec<_>) = ranks.each(WarmingUp, Rank::measure)?.into_iter().unzip();
        let (card, runtime) = (GpuInfo::tightest(cards).unwrap_or(gpu.card()), runtimes.into_iter().max());
        Ok(WarmedUp {
            ranks,
            card,
            kernels,
            is_shared,
            runtime: RuntimeMemory { driver: runtime.unwrap_or_default() - graphs, graphs },
        })
    }
}

impl WarmedUp {
    /// The card that has the least room, with what other processes hold of it now.
    pub fn card(&self) -> GpuInfo {
        self.card
    }

    /// The most that the context, the kernels, cuBLASLt, NCCL and the graphs have taken of any card.
    pub fn runtime(&self) -> RuntimeMemory {
        self.runtime
    }

    /// What was tuned and tested, and what serves.
    pub fn kernels(&self) -> &KernelReport {
        &self.kernels
    }

    /// Makes the last allocation. `layout` may differ from the loader's only in the size of its cache.
    pub fn allocate_cache(self, layout: &Layout) -> Result<Box<dyn Backend>, Failure> {
        let (mut ranks, layout) = (self.ranks, layout.clone());
        ranks.each(AllocatingCache, move |rank| rank.allocate_cache(&layout))?;
        Ok(Box::new(CudaBackend { ranks, pooled: Default::default(), is_shared: self.is_shared }))
    }
}

/// It comes before the weights, so that a card that is broken is found in seconds.
fn choose_kernels(ranks: &mut Ranks<Rank>) -> Result<KernelReport, Failure> {
    ranks.each(Tuning, |rank| rank.runner.decoder.prepare_gemms().and_then(|()| rank.tune()))?;
    ranks.each(SelfTesting, Rank::test_kernels)?;
    let reports = ranks.each(SelfTesting, |rank| {
        let Runner { decoder, stream, .. } = &rank.runner;
        self_test::check_exchanges(decoder)?;
        decoder.arena.zero(*stream).map(|()| rank.report.clone())
    })?;
    let warnings = reports.iter().flat_map(|report| report.warnings.clone()).collect();
    let failed = reports.iter().flat_map(|report| report.failed.clone()).collect();
    Ok(KernelReport { warnings, failed, ..reports[0].clone() })
}

fn read_weights(
    ranks: &mut Ranks<Rank>,
    total_bytes: Bytes,
    on_progress: &mut dyn FnMut(Progress),
) -> Result<(), Failure> {
    let done = Arc::new(AtomicU64::new(0));
    let (shared, mut told) = (Arc::clone(&done), 0);
    let mut tell = || {
        let done = done.load(Ordering::Relaxed);
        if std::mem::replace(&mut told, done) != done {
            on_progress(Progress { done_bytes: Bytes(done), total_bytes });
        }
    };
    let read = move |rank: &mut Rank| {
        let mut counted = 0;
        rank.load_weights(&mut |Progress { done_bytes, .. }| {
            shared.fetch_add(done_bytes.0 - std::mem::replace(&mut counted, done_bytes.0), Ordering::Relaxed);
        })
    };
    ranks.each_watched(LoadingWeights, read, &mut tell).map(|_| tell())
}

/// Runs the largest step of each kind. Layers that only repeat the kernels of others are left out.
fn warm_up(runner: &mut Runner, limits: &Limits) -> Result {
    runner.decoder.prepare_exchanges()?;
    let Decoder { arena, .. } = &runner.decoder;
    let (rows, tile) = (limits.max_step_tokens.0, if arena.has(Logits) { arena.buffer(Logits).rows } else { 1 });
    let sequences = limits.max_sequences.min(rows);
    let length = rows.div_ceil(sequences).max(2).min(limits.max_context.0);
    runner
        .start(&blank_step(rows.min(sequences * length), length, tile), runner.decoder.program().distinct_layers())?;
    run(runner, &blank_step(sequences, 1, 1))
}

fn run(runner: &mut Runner, step: &Step) -> Result {
    runner.start(step, runner.decoder.program().distinct_layers())?;
    runner.stream.wait()
}

/// Smallest first, for as long as the next is likely to keep them within their `budget`: what a graph takes depends on
/// the driver, and the KV cache is worth more than the largest ones. Returns the most that they took of any card.
fn capture_graphs(ranks: &mut Ranks<Rank>, limits: &Limits, budget: Bytes, is_shared: bool) -> Result<Bytes, Failure> {
    let largest =
        bucket(limits.max_sequences.clamp(GRAPH_ROWS_FOR_DRAFTS, MAX_GRAPH_SEQUENCES), limits.max_step_tokens.0);
    let before = ranks.each(CapturingGraphs, |rank| rank.runtime())?;
    let taken = |now: Vec<Bytes>| now.into_iter().zip(&before).map(|(now, &before)| now - before).max();
    let (mut last, mut of_others) = (Bytes(0), Bytes(0));
    for (count, sequences) in (1..).zip(buckets(largest)) {
        let now = ranks.each(CapturingGraphs, move |rank| {
            rank.runner.capture(sequences)?;
            rank.runner.stream.wait()?;
            rank.runtime()
        })?;
        let now = taken(now).unwrap_or_default();
        let jump = now - std::mem::replace(&mut last, now);
        // No one graph takes the whole budget: that is another model as it loads.
        if is_shared && jump > budget {
            of_others = of_others + jump;
        }
        // The driver takes memory in large pages, so the mean says more of the next graph than the last one does.
        let has_room = (now - of_others) * (count + 1) <= budget * count;
        if !has_room && (MIN_GRAPH_SEQUENCES..largest).contains(&sequences) {
            tracing::info!("the graphs' {budget} are used, so steps of over {sequences} sequences have no graph");
            break;
        }
    }
    // The driver may set more up at the first launch of any graph.
    let now = ranks.each(CapturingGraphs, |rank| {
        run(&mut rank.runner, &blank_step(1, 1, 1))?;
        rank.runtime()
    })?;
    Ok(taken(now).unwrap_or_default())
}

/// A step of `rows` in sequences of `length`, which all share block 0 and slot 0. Its first sample has every filter.
fn blank_step(rows: usize, length: usize, sample_requests: usize) -> Step {
    let blocks = Tokens(length).blocks().0;
    let chunk = |first: usize| Chunk {
        rows: first..rows.min(first + length),
        tables: [0..blocks, 0..blocks],
        ..Chunk::default()
    };
    let penalties = Penalties { repetition: 1.1, ..Penalties::NONE };
    let sampling = Sampling { penalties, temperature: 1.0, top_k: 50, top_p: 0.9, ..Sampling::GREEDY };
    let choice = TokenSource::Sample { sampling, uniform: 0.5, prompt_length: 1 };
    let first = SampleRequest { row: 0, choice, logprobs: Some(1) };
    let others =
        (1..sample_requests.min(rows)).map(|row| SampleRequest { row, choice: TokenSource::Given(0), logprobs: None });
    Step {
        tokens: vec![0; rows],
        chunks: (0..rows).step_by(length).map(chunk).collect(),
        blocks: vec![0; blocks],
        sample_requests: [first].into_iter().chain(others).collect(),
        ..Step::default()
    }
}
