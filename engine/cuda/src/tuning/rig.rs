//! Runs one operation by itself on a made-up step, to time it or to test it.

use plimsoll_model::Op;
use plimsoll_model::Value::{GateUp, Logits};
use plimsoll_plan::BufferKind::{Arrivals, StepInputs};
use plimsoll_plan::{Blocks, Bytes, Layout, Limits, Tokens, Window};
use plimsoll_protocol::Sampling;
use plimsoll_scheduler::{Chunk, SampleRequest, StateSlots, Step, TokenSource};

use crate::Settings;
use crate::driver::arena::Arena;
use crate::error::{Error, Result};
use crate::step::batch::LaunchCounts;
use crate::step::decoder::Decoder;
use crate::step::launch::Kernels;
use crate::tuning::variants::{Choices, Operation, Variant};

/// Enough for several splits of one sequence, and far less than any plan's cache.
const SMALL_CACHE: Tokens = Tokens(320);
/// Well over any card's L2 cache. An operation is timed on as many layers as read this much.
const COLD_BYTES: Bytes = Bytes::mib(192);
const MOST_LAYERS_TIMED: usize = 16;
/// The first has no norm of its own, so it takes two to have every pair of kernels follow each other.
pub(crate) const LAYERS_OF_A_STEP: usize = 2;

/// The first position of a sequence's rows in a step, and how many there are.
pub type Span = (usize, usize);

/// A step of `spans`, cut down to what `limits` allow, in blocks that are scattered over the cache.
pub(crate) fn step_within(limits: &Limits, spans: &[Span]) -> Step {
    let mut step = Step::default();
    for &(position, length) in spans.iter().take(limits.max_sequences) {
        let (row, block) = (step.tokens.len(), step.blocks.len());
        let room =
            if limits.has_cache() { limits.kv_tokens.0.saturating_sub(Blocks(block).tokens().0) } else { length };
        let context = limits.max_context.0.min(room);
        let length = length.min(limits.max_step_tokens.0 - row).min(context);
        if length == 0 {
            break;
        }
        let position = if limits.has_cache() { position.min(context - length) } else { 0 };
        let blocks = block..block + Tokens(position + length).blocks().0.min(limits.table_blocks());
        step.tokens.resize(row + length, 0);
        step.blocks.extend(blocks.clone().map(|block| block as u32));
        let slot = (step.chunks.len() % limits.state_slots.max(1)) as u32;
        let state = StateSlots { from: (position > 0).then_some(slot), to: slot, copies: [None; 2] };
        step.chunks.push(Chunk {
            rows: row..row + length,
            position,
            tables: [blocks.clone(), blocks],
            state,
            ..Chunk::default()
        });
    }
    fastrand::Rng::with_seed(1).shuffle(&mut step.blocks);
    // Where the records have room, a window has tables of its own, so that a kernel that takes the wrong ones shows.
    if step.chunks.iter().all(|chunk| chunk.tables[0].len() <= limits.window_span().0) {
        let all = step.blocks.len();
        step.blocks.extend_from_within(..);
        step.blocks[all..].rotate_left(all.min(1));
        step.chunks
            .iter_mut()
            .for_each(|Chunk { tables: [paged, window], .. }| *window = all + paged.start..all + paged.end);
    }
    step
}

/// Those of [`Rig::small`].
pub(crate) fn small_limits(limits: &Limits) -> Limits {
    let least = limits.window.map_or(limits.kv_tokens, |window| window.kv_tokens);
    limits.with_pools_within(least.min(SMALL_CACHE))
}

/// A decoder, with a KV cache of its own for as long as this lasts. Its groups have pools of one size.
pub(crate) struct Rig<'a> {
    pub decoder: &'a Decoder,
    pub cache: Arena,
    pub limits: Limits,
    has_graphs: bool,
}

impl<'a> Rig<'a> {
    pub(crate) fn new(decoder: &'a Decoder, layout: &Layout, limits: &Limits, settings: &Settings) -> Result<Self> {
        let window = limits.window.map(|window| Window { kv_tokens: limits.kv_tokens, ..window });
        let (stream, limits) = (decoder.kernels.gpu.stream, &Limits { window, ..*limits });
        let cache = decoder.arena.attach_cache(
            stream,
            decoder.program(),
            &layout.with_cache(limits),
            settings.guard_buffers,
        )?;
        cache.zero(stream)?;
        Ok(Self { decoder, cache, limits: *limits, has_graphs: settings.graphs })
    }

    /// With a cache that fits wherever the plan's own will.
    pub(crate) fn small(decoder: &'a Decoder, layout: &Layout, limits: &Limits, settings: &Settings) -> Result<Self> {
        Self::new(decoder, layout, &small_limits(limits), settings)
    }

    /// Sends the records of `step`, filled up to those of `counts`.
    pub(crate) fn send(&self, step: &Step, counts: LaunchCounts) -> Result {
        let Decoder { arena, batcher, kernels, .. } = self.decoder;
        // Of `u64`, to be aligned for any record.
        let mut words = vec![0u64; arena.buffer(StepInputs).size().as_usize().div_ceil(8)];
        let bytes = bytemuck::cast_slice_mut(&mut words);
        let length = batcher.pack(step, counts, bytes);
        kernels.gpu.stream.write(arena.address(StepInputs), &bytes[..length])
    }

    /// Something that queues what `enqueue` does, as a decode step would be: from a graph, unless those are off.
    pub(crate) fn replay(&self, enqueue: impl Fn() -> Result) -> Result<impl Fn() -> Result> {
        let graph = self.has_graphs.then(|| self.decoder.kernels.gpu.stream.capture(&enqueue)).transpose()?;
        Ok(move || graph.as_ref().map_or_else(&enqueue, |graph| graph.launch()))
    }

    /// What went wrong with a variant, if the card can go on without it. Any other error is given back, with its name.
    pub(crate) fn survive(&self, operation: Operation, variant: Variant, error: Error) -> Result<String> {
        let Decoder { kernels: Kernels { gpu, .. }, .. } = self.decoder;
        let (stream, name, is_plain) = (gpu.stream, self.decoder.name(operation, variant), variant == Variant::Plain);
        let problem = match error {
            Error::WrongResult(problem) if is_plain => {
                return Err(Error::WrongResult(format!("{name} is wrong on {gpu}: {problem}")));
            }
            Error::WrongResult(problem) => problem,
            // A sticky error would fail the wait too.
            Error::Call { call, status } if !is_plain && stream.wait().is_ok() => format!("{call} gave {status}"),
            Error::Call { call, status } => {
                let way_out = if is_plain { "" } else { ", which PLIMSOLL_CUDA_KERNELS=plain avoids" };
                return Err(Error::Call { call, status: format!("{status}, in {name}{way_out}") });
            }
            other => return Err(other),
        };
        // It may have left splits counted, and every kernel that has splits counts from zero.
        let counters = self.decoder.arena.buffer(Arrivals);
        stream.zero(self.decoder.arena.address(Arrivals), counters.size()).map(|()| problem)
    }

    /// Gets ready to time `operation` on `spans`. Its results are of no use, so sequences may share blocks.
    pub(crate) fn stage(
        &self,
        choices: &Choices,
        operation: Operation,
        variant: Variant,
        spans: &[Span],
    ) -> Result<Staged<'_>> {
        let rows = spans.iter().map(|(_, length)| length).sum();
        let kv_tokens = Tokens(if self.limits.has_cache() { usize::MAX } else { 0 });
        let mut step = step_within(&Limits { kv_tokens, ..self.limits }, spans);
        step.blocks.iter_mut().for_each(|block| *block %= self.limits.kv_tokens.blocks().0 as u32);
        let mut choices = choices.clone();
        choices.0.insert((operation, rows), variant);
        if operation == Operation::Sample {
            let sampling = Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY };
            let choice = TokenSource::Sample { sampling, uniform: 0.5, prompt_length: 1 };
            let sampled = 0..step.tokens.len().min(self.decoder.arena.buffer(Logits).rows);
            step.sample_requests = sampled.map(|row| SampleRequest { row, choice, logprobs: None }).collect();
        }
        // Where the limits allow fewer sequences, the rest of the rows are idle.
        let counts = LaunchCounts { rows, ..self.decoder.batcher.counts(&step, variant) };
        // A GEMM reads no records.
        if !matches!(operation, Operation::Gemm(_)) {
            self.send(&step, counts)?;
        }
        Ok(Staged { rig: self, choices, operation, variant, counts })
    }
}

/// An operation whose records are on the device.
pub(crate) struct Staged<'a> {
    rig: &'a Rig<'a>,
    /// For the other operations of a whole step.
    choices: Choices,
    operation: Operation,
    variant: Variant,
    counts: LaunchCounts,
}

impl Staged<'_> {
    /// With the weights of a `layer`, which is counted among those that have the operation.
    fn enqueue(&self, layer: usize) -> Result {
        let &Self { rig: &Rig { decoder, .. }, operation, variant, counts, .. } = self;
        let (launch, program) = (decoder.launcher(counts), decoder.program());
        let is_own = |op: &&Op| match (operation, op) {
            (Operation::Embed, Op::Embed { .. }) | (Operation::Norm, Op::Normalize(_)) => true,
            (Operation::Rope | Operation::Prefill | Operation::Decode, Op::Attend(_)) => true,
            (Operation::RecurStep | Operation::RecurChunked, Op::Recur(_)) => true,
            (Operation::Experts(variant), Op::Experts(experts)) => experts.variant == variant,
            _ => Operation::of(op) == Some(operation),
        };
        match (operation, program.ops().filter(is_own).cycle().nth(layer)) {
            (Operation::Rope, Some(Op::Attend(attend))) => launch.rotate_and_cache(attend),
            (_, Some(op)) => decoder.run(&launch, &self.choices, op),
            (Operation::Swiglu, _) => launch.swiglu(GateUp.into(), counts.rows),
            (Operation::Sample, _) => launch.sample(&(0..counts.sample_requests)),
            (Operation::CapLogits, _) => launch.cap_logits(program.logit_cap().unwrap_or(1.0), counts.rows),
            (Operation::Gemm(projection), _) => decoder.project(&launch, projection, variant, layer, counts.rows),
            (Operation::Launch, _) => decoder.enqueue(&self.choices, counts, LAYERS_OF_A_STEP),
            (_, None) => unreachable!("the program has no {operation}"),
        }
    }

    /// Runs it once, and waits.
    pub(crate) fn run(&self) -> Result {
        self.enqueue(0)?;
        self.rig.decoder.kernels.gpu.stream.wait()
    }

    /// The least time of a few runs. It stops early once that is clearly more than `to_beat`.
    pub(crate) fn seconds(&self, to_beat: f64) -> Result<f64> {
        let (decoder, stream) = (self.rig.decoder, self.rig.decoder.kernels.gpu.stream);
        let layers = match self.operation {
            Operation::Gemm(projection) => {
                let weights = decoder.arena.buffer(decoder.gemms[&projection].weights);
                weights.copies.min(COLD_BYTES.0.div_ceil(weights.size().0) as usize)
            }
            Operation::Experts(variant) => decoder.arena.buffer(decoder.experts_of(variant).down).copies,
            Operation::Launch => 1,
            _ => decoder.program().layers.len(),
        };
        let layers = layers.min(MOST_LAYERS_TIMED);
        // The first run may load code, which a capture must not.
        self.run()?;
        let replay = self.rig.replay(|| (0..layers).try_for_each(|layer| self.enqueue(layer)))?;
        let mut least = f64::INFINITY;
        for run in 0..4 {
            least = least.min(stream.time(&replay)? / layers as f64);
            if run > 0 && least > 1.25 * to_beat {
                break;
            }
        }
        Ok(least)
    }
}
