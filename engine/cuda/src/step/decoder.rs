//! Runs a program's operations: the work of one step, from the step's records to its tokens.

use std::collections::BTreeMap;
use std::iter::repeat;

use plimsoll_model::{Attend, GemmKind, Linear, Op, OutputLayer, Program, Rope, Value};
use plimsoll_plan::BufferKind::{Frequencies, GemmWorkspace};
use plimsoll_plan::Layout;

use crate::driver::arena::Arena;
use crate::error::Result;
use crate::gemm::Blas;
use crate::parallel::peers::Peers;
use crate::step::batch::{Batcher, LaunchCounts};
use crate::step::launch::{Kernels, Launcher};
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
        let Kernels { gpu, program, formats, .. } = &kernels;
        let arena = Arena::fixed(gpu.stream, layout, guard_buffers)?;
        let workspace = (arena.address(GemmWorkspace), arena.buffer(GemmWorkspace).size());
        let blas = Blas::new(gpu.stream, formats.activation, workspace)?;
        let window = program.attends().map(|attend| attend.window).max().unwrap_or(Attend::NO_WINDOW);
        let (batcher, gemms) = (Batcher::new(&program.cache, window, gpu.multiprocessors()), gemms_of(program));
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
        self.kernels.gpu.stream.write(self.arena.address(Frequencies), &self.frequencies().concat())
    }

    /// For kernels that do not overlap.
    pub(crate) fn launcher(&self, counts: LaunchCounts) -> Launcher<'_> {
        self.kernels.on(&self.arena, counts, false)
    }

    /// Queues a step through the first `layers` layers. Only start-up stops short of them all.
    pub(crate) fn enqueue(&self, choices: &Choices, counts: LaunchCounts, layers: usize) -> Result {
        let is_programmatic = choices.get(Operation::Launch, counts.rows) == Variant::Programmatic;
        let (launch, program) = (self.kernels.on(&self.arena, counts, is_programmatic), self.program());
        let mut ops = program.embed.iter().chain(program.layers.iter().take(layers).flatten());
        ops.try_for_each(|op| self.run(&launch, choices, op))?;
        let tile = self.arena.buffer(Value::Logits).rows;
        for sample_requests in
            (0..counts.sample_requests).step_by(tile).map(|first| first..counts.sample_requests.min(first + tile))
        {
            launch.gather_norm(&program.output_layer.normalize, &sample_requests)?;
            let (OutputLayer { head, cap, .. }, rows) = (program.output_layer, sample_requests.len());
            self.project(&launch, head.kind, choices.get(Operation::Gemm(head.kind), rows), head.weights.copy, rows)?;
            self.gather_logits(rows)?;
            cap.map(|cap| launch.cap_logits(cap, rows)).transpose()?;
            launch.sample(&sample_requests)?;
        }
        Ok(())
    }

    pub(crate) fn run(&self, launch: &Launcher, choices: &Choices, op: &Op) -> Result {
        let (rows, chosen) = (launch.counts.rows, |operation| choices.get(operation, launch.counts.rows));
        match op {
            Op::Embed { scale, norm } => launch.embed(*scale, *norm),
            Op::EmbedLayers { scale } => launch.embed_layers(*scale),
            Op::Normalize(normalize) => launch.norm(normalize),
            Op::GroupNorm(norm) => launch.group_norm(norm),
            Op::Linear(Linear { kind, weights, .. }) => {
                self.project(launch, *kind, chosen(Operation::Gemm(*kind)), weights.copy, rows)
            }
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
