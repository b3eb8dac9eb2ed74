//! The decoder's GEMMs: their buffers, their shapes, and how each variant runs one.

use std::collections::BTreeMap;

use plimsoll_model::{GemmKind, Linear, Operand, Param, ParamKind, Program, Value, WeightFormat};
use plimsoll_plan::{BufferKind, Processor, UNPACKED_ROWS, format_of};

use crate::error::Result;
use crate::gemm::{Epilogue, Gemm, Groups, Operands};
use crate::step::batch::{bucket, buckets};
use crate::step::decoder::Decoder;
use crate::step::launch::Launcher;
use crate::tuning::variants::Variant;

/// What all the GEMMs of one projection work on.
#[derive(Clone, Copy)]
pub(crate) struct GemmBuffers {
    pub weights: ParamKind,
    pub input: BufferKind,
    pub output: BufferKind,
    pub epilogue: Epilogue,
    /// For a grouped GEMM, how many experts its weights have.
    pub experts: Option<usize>,
}

pub(crate) fn gemms_of(program: &Program) -> BTreeMap<GemmKind, GemmBuffers> {
    let plain =
        program.linears().map(|&Linear { kind: projection, weights, input, output, epilogue, lora, .. }| {
            let epilogue = match epilogue {
                plimsoll_model::Epilogue::Store if output.value.is_f32() => Epilogue::StoreF32,
                plimsoll_model::Epilogue::Store => Epilogue::Store,
                plimsoll_model::Epilogue::Accumulate => Epilogue::Accumulate,
                // The gate must wait for what adapters add.
                plimsoll_model::Epilogue::Gate if lora.is_some() => Epilogue::Store,
                plimsoll_model::Epilogue::Gate => Epilogue::Swiglu,
            };
            let (input, output) = (input.into(), output.into());
            (projection, GemmBuffers { weights: weights.kind, input, output, epilogue, experts: None })
        });
    let grouped = program.experts().flat_map(|experts| {
        use BufferKind::{ExpertHidden, ExpertOutput};
        let of = |weights: Param, input, output, epilogue| GemmBuffers {
            weights: weights.kind,
            input,
            output,
            epilogue,
            experts: Some(experts.count),
        };
        let gate_up = of(experts.gate_up, experts.input.into(), ExpertHidden, Epilogue::Swiglu);
        experts.gemms().into_iter().zip([gate_up, of(experts.down, ExpertHidden, ExpertOutput, Epilogue::StoreF32)])
    });
    plain.chain(grouped).collect()
}

impl Decoder {
    /// Those that are not grouped.
    pub(crate) fn projections(&self) -> impl Iterator<Item = GemmKind> {
        self.gemms.iter().filter(|(_, buffers)| buffers.experts.is_none()).map(|(projection, _)| *projection)
    }

    pub(crate) fn weight_format(&self, projection: GemmKind) -> WeightFormat {
        format_of(self.program().spec(self.gemms[&projection].weights), self.kernels.formats.quantize, Processor::Gpu)
    }

    pub(crate) fn most_rows(&self, projection: GemmKind) -> usize {
        self.arena.buffer(self.gemms[&projection].output).rows
    }

    /// If it is grouped, that of one expert.
    pub(crate) fn gemm(&self, projection: GemmKind, rows: usize) -> Gemm {
        let GemmBuffers { weights, input, output, epilogue, experts } = self.gemms[&projection];
        let (input_pitch, outputs) =
            (self.arena.buffer(input).width, self.arena.buffer(weights).rows / experts.unwrap_or(1));
        // SwiGLU leaves its result in the first half of each row.
        let is_gated = matches!(input, BufferKind::Value(Operand { value: Value::GateUp, .. }));
        let inputs = input_pitch / if is_gated { self.program().gate.inputs() } else { 1 };
        // A shard's logits are narrower than their buffer.
        Gemm {
            rows,
            inputs,
            outputs,
            input_pitch,
            output_pitch: outputs.min(self.arena.buffer(output).width),
            epilogue,
        }
    }

    /// With one `copy` of the weights.
    pub(crate) fn operands(&self, projection: GemmKind, copy: usize) -> Operands {
        let (GemmBuffers { weights, input, output, .. }, arena) = (self.gemms[&projection], &self.arena);
        Operands { weights: arena.copy(weights, copy), input: arena.address(input), output: arena.address(output) }
    }

    /// What cuBLASLt does of a GEMM, each with its first output: all at once, or what the tile holds unpacked.
    /// The rows that fill up a bucket hold whatever was there before. They affect no other row.
    pub(crate) fn parts(&self, projection: GemmKind, rows: usize) -> impl Iterator<Item = (usize, Gemm)> + use<> {
        let whole = self.gemm(projection, bucket(rows, self.most_rows(projection)));
        let at_once = match self.weight_format(projection).is_quantized() {
            true => self.arena.buffer(BufferKind::Unpacked).width / whole.inputs / UNPACKED_ROWS * UNPACKED_ROWS,
            false => whole.outputs,
        };
        let part = move |first| (first, Gemm { outputs: at_once.min(whole.outputs - first), ..whole });
        (0..whole.outputs).step_by(at_once).map(part)
    }

    /// Finds cuBLASLt's algorithms for every GEMM that a step can have.
    pub(crate) fn prepare_gemms(&mut self) -> Result {
        for projection in self.projections().collect::<Vec<_>>() {
            for rows in buckets(self.most_rows(projection)) {
                self.parts(projection, rows).try_for_each(|(_, part)| self.blas.prepare(part))?;
            }
        }
        Ok(())
    }

    pub(crate) fn project(
        &self,
        launch: &Launcher,
        projection: GemmKind,
        variant: Variant,
        copy: usize,
        rows: usize,
    ) -> Result {
        let (Self { arena, blas, .. }, tiled) = (self, &self.kernels.tiled);
        let (GemmBuffers { weights, output, epilogue, .. }, whole) =
            (self.gemms[&projection], self.operands(projection, copy));
        if let Variant::Tiled(tiling, splits) = variant {
            return tiled.multiply(
                launch.queue,
                arena,
                self.gemm(projection, rows),
                (tiling, splits),
                whole,
                Groups::none(rows),
            );
        }
        for (first, part) in self.parts(projection, rows) {
            let mut operands = Operands { output: whole.output + arena.buffer(output).value_size * first, ..whole };
            if self.weight_format(projection).is_quantized() {
                operands.weights = arena.address(BufferKind::Unpacked);
                tiled.unpack(
                    launch.queue,
                    part,
                    (self.weight_format(projection), arena.row(weights, copy, first)),
                    operands.weights,
                )?;
            }
            blas.multiply(part, variant.algorithm(), operands)?;
        }
        match (epilogue, output) {
            (Epilogue::Swiglu, BufferKind::Value(operand)) => launch.swiglu(operand, rows),
            _ => Ok(()),
        }
    }
}
