//! Launches what LoRA adapters add, and writes them to their slots.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plimsoll_model::{Lora, LoraBlock, Value, padded};
use plimsoll_plan::BufferKind::{Adapters, Shrunk};
use plimsoll_plan::{Dtype, lora_splits};

use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::gemm::{Gemm, Operands};
use crate::step::batch::size;
use crate::step::decoder::Decoder;
use crate::step::launch::{Launcher, SMALL_BLOCK};

/// The outputs of a thread block of `lora_expand`.
const BLOCK_OUTPUTS: usize = 512;

/// Those of `kernels/lora.cu`.
pub(crate) struct LoraKernels {
    shrink: Function,
    look_up: Function,
    expand: Function,
}

impl LoraKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        let [shrink, look_up, expand] = ["lora_shrink", "lora_look_up", "lora_expand"].map(|it| module.function(it));
        Ok(Self { shrink: shrink?, look_up: look_up?, expand: expand? })
    }
}

/// Some of a step's sample requests, whose rows lie side by side, or else all its rows.
pub(crate) type Sampled<'a> = Option<&'a Range<usize>>;

impl Launcher<'_> {
    fn lora_kernels(&self) -> &LoraKernels {
        self.kernels.lora.as_ref().expect("the program takes adapters")
    }

    /// Adds the term of a GEMM that has run to its output.
    pub(crate) fn lora(&self, lora: &Lora, gemm: Gemm, operands: Operands, sampled: Sampled) -> Result {
        let splits = lora_splits(gemm.rows);
        let own: [&dyn Argument; _] = [&lora.sections, &lora.inputs, &operands.input, &gemm.input_pitch];
        self.on_tiles(&self.lora_kernels().shrink, sampled, (lora.a(), splits), &own)?;
        self.expand(lora, sampled, splits, (operands.output, gemm.output_pitch, gemm.epilogue.is_f32()))
    }

    pub(crate) fn embed_lora(&self, lora: &Lora) -> Result {
        let tokens = &self.program.tokens;
        let own: [&dyn Argument; _] = [&self.rows, &self.blocks(), &self.cached_tokens(), &tokens.start, &tokens.end];
        self.on_tiles(&self.lora_kernels().look_up, None, (lora.a(), 1), &own)?;
        self.expand(lora, None, 1, (self.arena.address(Value::Residual), padded(self.program.hidden), true))
    }

    fn expand(
        &self,
        lora: &Lora,
        sampled: Sampled,
        splits: usize,
        (output, pitch, is_f32): (Address, usize, bool),
    ) -> Result {
        let own: [&dyn Argument; _] =
            [&splits, &lora.ends[0], &lora.ends[1], &lora.outputs(), &output, &pitch, &usize::from(is_f32)];
        self.on_tiles(&self.lora_kernels().expand, sampled, (lora.b(), lora.outputs().div_ceil(BLOCK_OUTPUTS)), &own)
    }

    /// Launches some thread `blocks` for each tile, if there are any, on a `matrix` of each slot.
    fn on_tiles(
        &self,
        kernel: &Function,
        sampled: Sampled,
        (matrix, blocks): (Range<usize>, usize),
        own: &[&dyn Argument],
    ) -> Result {
        let (arena, kind, rows) = (self.arena, sampled.iter().len(), sampled.cloned().unwrap_or(0..self.counts.rows));
        let common: [&dyn Argument; _] = [
            &(self.rows + self.offsets.adapter_tiles[kind]),
            &rows.start,
            &rows.len(),
            &arena.address(Shrunk),
            &arena.buffer(Shrunk).width,
            &(arena.address(Adapters) + size::<u16>(matrix.start)),
            &arena.buffer(Adapters).width,
        ];
        match self.counts.adapter_tiles[kind] {
            0 => Ok(()),
            tiles => kernel.launch(self.queue, [tiles, blocks, 1], SMALL_BLOCK, &[&common, own].concat()),
        }
    }
}

impl Decoder {
    /// Writes `block` to its slot, after the steps that are queued.
    pub(crate) fn write_adapter(&self, LoraBlock { slot, place, values, .. }: &LoraBlock) -> Result {
        let (stream, to) = (self.kernels.gpu.stream, self.arena.row(Adapters, 0, *slot) + size::<u16>(place.start));
        let mut narrow = vec![0u16; values.len()];
        match self.kernels.formats.activation {
            _ if values.is_empty() => return stream.zero(to, size::<u16>(place.len())),
            Dtype::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(&mut narrow).convert_from_f32_slice(values),
            _ => bytemuck::cast_slice_mut::<_, f16>(&mut narrow).convert_from_f32_slice(values),
        }
        stream.write(to, &narrow)
    }
}
