//! Runs a program's operations: the work of one step, from the step's records to its tokens.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::ops::Range;

use plimsoll_model::{Attend, Epilogue, GemmKind, Head, Linear, Op, OutputLayer, Program, Rope, Value};
use plimsoll_plan::BufferKind::{Adapters, Frequencies, GemmWorkspace};
use plimsoll_plan::Layout;

use crate::driver::arena::Arena;
use crate::error::Result;
use crate::gemm::Blas;
use crate::parallel::peers::Peers;
use crate::step::batch::{Batcher, LaunchCounts};
use crate::step::launch::{Kernels, Launcher};
use crate::step::lora::Sampled;
use crate::step::projection::{GemmBuffers, gemms_of};
use crate::tuning::variants::{Choices, Operation, Variant};

pub(crate) struct Decoder {
    pub kernels: Kernels,
    pub batcher: Batcher,
    pub blas: Blas,
    pub arena: Arena,
    /// The other GPUs that share the model, if there are any.
    pub peers: Option<Peers>,
    pub gemms: BTreeMap<GemmKind, GemmBuffers>,
}

impl Decoder {
    /// Allocates all of `layout` but the KV cache.
    pub(crate) fn new(kernels: Kernels, layout: &Layout, guard_buffers: bool) -> Result<Self> {
        Self::within(Arena::fixed(kernels.gpu.stream, layout, guard_buffers)?, kernels)
    }

    pub(crate) fn within(arena: Arena, kernels: Kernels) -> Result<Self> {
        let Kernels { gpu, program, formats, .. } = &kernels;
        let workspace = (arena.address(GemmWorkspace), arena.buffer(GemmWorkspace).size());
        let blas = Blas::new(gpu.stream, formats.activation, workspace)?;
        let window = program.attends().map(|attend| attend.window).max().unwrap_or(Attend::NO_WINDOW);
        let slots = if arena.has(Adapters) { arena.buffer(Adapters).rows } else { 0 };
        let (batcher, gemms) = (Batcher::new(&program.cache, window, slots, gpu.multiprocessors()), gemms_of(program));
        Ok(Self { kernels, batcher, blas, arena, peers: None, gemms })
    }

    pub(crate) fn program(&self) -> &Program {
        &self.kernels.program
    }

    /// Those of each rotary embedding, filled up with zeros to as many as the widest has.
    pub(crate) fn frequencies(&self) -> Vec<Vec<f32>> {
        let filled = |rope: &Rope| {
            rope.frequencies.iter().copied().chain(repeat(0.0)).take(self.program().rotation_width() / 2).collect()
        };
        self.program().ropes.iter().map(filled).collect()
    }

    pub(crate) fn write_frequencies(&self) -> Result {
        match &self.frequencies().concat()[..] {
            [] => Ok(()),
            all => self.kernels.gpu.stream.write(self.arena.address(Frequencies), all),
        }
    }

    /// For kernels that do not overlap.
    pub(crate) fn launcher(&self, counts: LaunchCounts) -> Launcher<'_> {
        self.kernels.on(&self.arena, counts, false)
    }

    /// Queues a step through the first `layers` layers. Only start-up stops short of them all.
    pub(crate) fn enqueue(&self, choices: &Choices, counts: LaunchCounts, layers: usize) -> Result {
        self.enqueue_layers(choices, counts, layers)?;
        self.enqueue_head(choices, counts)
    }

    pub(crate) fn enqueue_layers(&self, choices: &Choices, counts: LaunchCounts, layers: usize) -> Result {
        let (launch, program) = (self.chosen_launcher(choices, counts), self.program());
        let mut ops = program.embed.iter().chain(program.layers.iter().take(layers).flatten());
        ops.try_for_each(|op| self.run(&launch, choices, op))
    }

    pub(crate) fn enqueue_head(&self, choices: &Choices, counts: LaunchCounts) -> Result {
        let launch = self.chosen_launcher(choices, counts);
        match &self.program().head {
            Head::Logits(layer) => self.sample(&launch, choices, layer),
            Head::Pool(pool) => launch.pool(pool),
        }
    }

    fn chosen_launcher(&self, choices: &Choices, counts: LaunchCounts) -> Launcher<'_> {
        self.kernels.on(&self.arena, counts, choices.get(Operation::Launch, counts.rows) == Variant::Programmatic)
    }

    /// Passes the sample requests through the head and the sampler, a tile at a time.
    fn sample(
        &self,
        launch: &Launcher,
        choices: &Choices,
        OutputLayer { normalize, head, cap }: &OutputLayer,
    ) -> Result {
        let (tile, count) = (self.arena.buffer(Value::Logits).rows, launch.counts.sample_requests);
        for sample_requests in (0..count).step_by(tile).map(|first| first..count.min(first + tile)) {
            launch.gather_norm(normalize, &sample_requests)?;
            self.linear(launch, choices, head, Some(&sample_requests))?;
            self.gather_logits(sample_requests.len())?;
            cap.map(|cap| launch.cap_logits(cap, sample_requests.len())).transpose()?;
            launch.sample(&sample_requests)?;
        }
        Ok(())
    }

    fn linear(&self, launch: &Launcher, choices: &Choices, linear: &Linear, sampled: Sampled) -> Result {
        let (&Linear { kind, weights, output, epilogue, .. }, rows) =
            (linear, sampled.map_or(launch.counts.rows, Range::len));
        self.project(launch, kind, choices.get(Operation::Gemm(kind), rows), weights.copy, rows)?;
        let Some(lora) = &linear.lora else { return Ok(()) };
        launch.lora(lora, self.gemm(kind, rows), self.operands(kind, weights.copy), sampled)?;
        if epilogue == Epilogue::Gate { launch.swiglu(output, rows) } else { Ok(()) }
    }

    pub(crate) fn run(&self, launch: &Launcher, choices: &Choices, op: &Op) -> Result {
        let (rows, chosen) = (launch.counts.rows, |operation| choices.get(operation, launch.counts.rows));
        match op {
            Op::Embed { scale, norm } => launch.embed(*scale, *norm),
            Op::EmbedLayers { scale } => launch.embed_layers(*scale),
            Op::Normalize(normalize) => launch.norm(normalize),
            Op::GroupNorm(norm) => launch.group_norm(norm),
            Op::Linear(linear) => self.linear(launch, choices, linear, None),
            Op::EmbedLora(lora) => launch.embed_lora(lora),
            Op::EmbedInput { positions, types } => launch.embed_input(*positions, *types),
            Op::LayerNorm(norm) => launch.layer_norm(norm),
            Op::Bidirectional(attention) => launch.attend_both_ways(attention),
            Op::Activate(activate) => launch.activate(activate),
            Op::ProjectHeads(project) => launch.project_heads(project),
            Op::Attend(attend) => {
                launch.attend(attend, launch.counts.tiles == 0 && chosen(Operation::Decode) == Variant::FusedRope)
            }
            Op::Gate(gating) => launch.gate(gating),
            Op::Recur(recur) => self.recur(launch, recur),
            Op::Experts(experts) => self.run_experts(launch, experts, chosen(Operation::Experts(experts.variant))),
            Op::AllReduce(operand) => self.sum(*operand, rows),
        }
    }
}
