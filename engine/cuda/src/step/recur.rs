//! Linear attention, in one launch for the sequences that decode and one for the prompts.

use plimsoll_model::{LinearHeads, Recur, Value};
use plimsoll_plan::BufferKind::{CacheAddresses, StepInputs};

use crate::driver::{Argument, Function, Module};
use crate::error::Result;
use crate::step::decoder::Decoder;
use crate::step::launch::{Launcher, WARP};

/// The value dimensions of a warp.
const TILE: usize = 16;

/// Those of `kernels/linear.cu`.
pub(crate) struct RecurKernels {
    step: Function,
    chunked: Function,
}

impl RecurKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        Ok(Self { step: module.function("recur_step")?, chunked: module.function("recur_chunked")? })
    }
}

impl Decoder {
    pub(crate) fn linear_heads(&self) -> LinearHeads {
        self.program().cache.state.expect("the program keeps a state").heads
    }

    pub(crate) fn recur(&self, launch: &Launcher, recur: &Recur) -> Result {
        let (arena, program, heads, counts) = (&self.arena, self.program(), self.linear_heads(), launch.counts);
        let arguments: [&dyn Argument; _] = [
            &(arena.address(StepInputs) + counts.offsets().recurrences),
            &arena.row(CacheAddresses, 0, program.cache.layers + 1 + recur.copy),
            &arena.address(Value::LinearIn),
            &arena.address(Value::LinearGates),
            &arena.param(recur.convolution),
            &arena.param(recur.bias),
            &arena.param(recur.decay),
            &arena.param(recur.norm),
            &program.norm_epsilon,
            &heads.key_heads,
            &arena.buffer(Value::LinearGates).width,
            &arena.address(Value::LinearOut),
        ];
        let RecurKernels { step, chunked } = self.kernels.recur.as_ref().expect("the program keeps a state");
        let (grid, threads) = ([counts.recurrences, heads.value_heads, 1], heads.value_dim / TILE * WARP);
        let mut needed = [(chunked, counts.tiles), (step, counts.decodes)].into_iter().filter(|(_, count)| *count > 0);
        needed.try_for_each(|(kernel, _)| kernel.launch(launch.queue, grid, threads, &arguments))
    }
}
