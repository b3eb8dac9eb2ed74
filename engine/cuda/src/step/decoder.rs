//! Runs a program's operations: the work of one step, from the step's records to its tokens.

use std::collections::BTreeMap;

use plimsoll_model::{Attend, Heads, Linear, Op, Program, Projection, Value};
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
    pub gemms: BTreeMap<Projection, GemmBuffers>,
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

    pub(crate) fn heads(&self) -> Heads {
        self.program().cache.heads
    }

    pub(crate) fn write_frequencies(&self) -> Result {
        let frequencies: Vec<f32> = self.program().ropes.iter().flat_map(|rope| rope.frequencies.clone()).collect();
        self.kernels.gpu.stream.write(self.arena.address(Frequencies), &frequencies)
    }

    /// For kernels that do not overlap.
    pub(crate) fn launcher(&self, counts: LaunchCounts) -> Launcher<'_> {
        self.kernels.on(&self.arena, counts, false)
    }

    /// Queues a step through the first `layers` layers. Only start-up stops short of them all.
    pub(crate) fn enqueue(&self, choices: &Choices, counts: LaunchCounts, layers: usize) -> Result {
        let is_programmatic = choices.get(Operation::Launch, counts.rows) == Variant::Programmatic;
        let fuses_rope = counts.tiles == 0 && choices.get(Operation::Decode, counts.rows) == Variant::FusedRope;
        let (launch, program) = (self.kernels.on(&self.arena, counts, is_programmatic), self.program());
        let project = |&Linear { projection, weights, .. }: &Linear, rows| {
            self.project(&launch, projection, choices.get(Operation::Gemm(projection), rows), weights.copy, rows)
        };
        for op in program.embed.iter().chain(program.layers.iter().take(layers).flatten()) {
            match op {
                Op::Embed { scale, norm } => launch.embed(*scale, *norm),
                Op::Normalize(normalize) => launch.norm(normalize),
                Op::Linear(linear) => project(linear, counts.rows),
                Op::Attend(attend) => launch.attend(attend, fuses_rope),
                Op::GateOutput => launch.gate_output(),
                Op::Delta(delta) => self.run_delta(&launch, delta),
                Op::Experts(experts) => {
                    self.run_experts(&launch, experts, choices.get(Operation::Experts, counts.rows))
                }
                Op::AllReduce(value) => self.sum(*value, counts.rows),
            }?;
        }
        let tile = self.arena.buffer(Value::Logits).rows;
        for sample_requests in
            (0..counts.sample_requests).step_by(tile).map(|first| first..counts.sample_requests.min(first + tile))
        {
            launch.gather_norm(&program.output_layer.normalize, &sample_requests)?;
            project(&program.output_layer.head, sample_requests.len())?;
            self.gather_logits(sample_requests.len())?;
            launch.sample(&sample_requests)?;
        }
        Ok(())
    }
}
