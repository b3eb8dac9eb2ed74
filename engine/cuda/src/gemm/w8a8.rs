//! Launches the kernel of `kernels/w8a8.cuh`, which quantises a GEMM's input to FP8.

use plimsoll_plan::BufferKind::Unpacked;

use super::{Gemm, Operands};
use crate::driver::arena::Arena;
use crate::driver::{Function, Module, Queue};
use crate::error::Result;
use crate::step::launch::{SMALL_BLOCK, VECTOR};

/// The inputs that share a scale.
pub(crate) const INPUT_GROUP: usize = 128;

pub(crate) struct Quantizer(Function);

/// Of a row of quants and scales, in the 16 bits that a GEMM counts in.
fn pitch(inputs: usize) -> usize {
    (inputs.div_ceil(INPUT_GROUP) * (INPUT_GROUP + size_of::<f32>()) / size_of::<u16>()).next_multiple_of(VECTOR)
}

impl Quantizer {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        module.function("quantize_rows").map(Self)
    }

    /// Whether the input of `gemm` fits where weights are unpacked, which is free meanwhile.
    pub(crate) fn fits(arena: &Arena, gemm: Gemm) -> bool {
        arena.has(Unpacked) && gemm.rows * pitch(gemm.inputs) <= arena.buffer(Unpacked).width
    }

    /// Queues the quantising of the first `rows` of the input, and returns the GEMM that reads them.
    pub(crate) fn quantize(
        &self,
        queue: Queue,
        arena: &Arena,
        (gemm, operands): (Gemm, Operands),
        rows: usize,
    ) -> Result<(Gemm, Operands)> {
        let (input, input_pitch) = (arena.address(Unpacked), pitch(gemm.inputs));
        let grid = [rows, gemm.inputs.div_ceil(VECTOR * SMALL_BLOCK), 1];
        self.0.launch(
            queue,
            grid,
            SMALL_BLOCK,
            &[&operands.input, &gemm.input_pitch, &gemm.inputs, &input, &input_pitch],
        )?;
        Ok((Gemm { input_pitch, ..gemm }, Operands { input, ..operands }))
    }
}
