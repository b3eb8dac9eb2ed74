//! Linear attention, in one launch for the sequences that decode and two for the prompts.

use plimsoll_model::{LinearHeads, Recur, Value};
use plimsoll_plan::BufferKind::{CacheAddresses, Prepared, StepInputs};

use crate::driver::{Argument, Function, Module};
use crate::error::Result;
use crate::step::decoder::Decoder;
use crate::step::launch::{Launcher, SMALL_BLOCK, WARP};

/// The rows of a prompt that are taken at a time, and the value dimensions of a warp.
const TILE: usize = 16;

/// Those of `kernels/linear_prepare.cu` and `kernels/linear.cu`.
pub(crate) struct RecurKernels {
    prepare: Function,
    step: Function,
    chunked: Function,
}

impl RecurKernels {
    pub(crate) fn new([prepare, recurrence]: [Result<Module>; 2]) -> Result<Self> {
        let (prepare, recurrence) = (prepare?.function("recur_prepare")?, recurrence?);
        Ok(Self { prepare, step: recurrence.function("recur_step")?, chunked: recurrence.function("recur_chunked")? })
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
            &counts.recurrences,
            &arena.row(CacheAddresses, 0, program.cache.layers + 1 + recur.copy),
            &arena.address(Value::LinearIn),
            &arena.address(Value::LinearGates),
            &arena.param(recur.convolution),
            &arena.param(recur.bias),
            &arena.param(recur.decay),
            &arena.param(recur.norm),
            &program.norm_epsilon,
            &heads.key_heads,
            &heads.value_heads,
            &arena.buffer(Value::LinearGates).width,
            &arena.address(Prepared),
            &arena.address(Value::LinearOut),
        ];
        let RecurKernels { prepare, step, chunked } = self.kernels.recur.as_ref().expect("the program keeps a state");
        let (grid, threads) = ([counts.recurrences, heads.value_heads, 1], heads.value_dim / TILE * WARP);
        if counts.tiles > 0 {
            // At most one partial tile for each prompt. There are no more prompts than sequences, or than attention's tiles.
            let tiles = counts.rows / TILE + counts.tiles.min(counts.recurrences);
            prepare.launch(launch.queue, [tiles, heads.key_heads, 1], SMALL_BLOCK, &arguments)?;
            chunked.launch(launch.queue, grid, threads, &arguments)?;
        }
        if counts.decodes > 0 { step.launch(launch.queue, grid, threads, &arguments) } else { Ok(()) }
    }
}
