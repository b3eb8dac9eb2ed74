//! Gated DeltaNet, in one launch for the sequences that decode and one for the prompts.

use plimsoll_model::{Delta, DeltaHeads, Value};
use plimsoll_plan::BufferKind::{CacheAddresses, StepInputs};

use crate::driver::{Argument, Function, Module};
use crate::error::Result;
use crate::step::decoder::Decoder;
use crate::step::launch::{Launcher, WARP};

/// The value dimensions of a warp.
const TILE: usize = 16;

/// Those of `kernels/delta.cu`.
pub(crate) struct DeltaKernels {
    step: Function,
    chunked: Function,
}

impl DeltaKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        Ok(Self { step: module.function("delta_step")?, chunked: module.function("delta_chunked")? })
    }
}

impl Decoder {
    pub(crate) fn delta_heads(&self) -> DeltaHeads {
        self.program().cache.state.expect("the program keeps a state").heads
    }

    pub(crate) fn run_delta(&self, launch: &Launcher, delta: &Delta) -> Result {
        let (arena, program, heads, counts) = (&self.arena, self.program(), self.delta_heads(), launch.counts);
        let arguments: [&dyn Argument; _] = [
            &(arena.address(StepInputs) + counts.offsets().recurrences),
            &arena.row(CacheAddresses, 0, program.cache.layers + 1 + delta.copy),
            &arena.address(Value::DeltaIn),
            &arena.address(Value::DeltaGates),
            &arena.param(delta.convolution),
            &arena.param(delta.decay),
            &arena.param(delta.norm),
            &program.norm_epsilon,
            &heads.key_heads,
            &arena.buffer(Value::DeltaGates).width,
            &arena.address(Value::DeltaOut),
        ];
        let DeltaKernels { step, chunked } = self.kernels.delta.as_ref().expect("the program keeps a state");
        let (grid, threads) = ([counts.recurrences, heads.value_heads, 1], heads.value_dim / TILE * WARP);
        let mut needed = [(chunked, counts.tiles), (step, counts.decodes)].into_iter().filter(|(_, count)| *count > 0);
        needed.try_for_each(|(kernel, _)| kernel.launch(launch.queue, grid, threads, &arguments))
    }
}
