//! What the lowering of every kind of layer is written in: it declares buffers, and says which tensors fill them.

use std::ops::Range;

use plimsoll_packed::WeightFormat;

use super::Lowering;
use crate::program::*;
use crate::tensors::{Part, Place};
use crate::{Names, padded};

/// A part of weights that stay in `f32` is read at once, so it has no more values than this.
const VECTOR_PART: usize = 1 << 18;

/// One of several matrices that are multiplied as one: its outputs in all, and the runs of them that the shard takes.
#[derive(Clone)]
pub(super) struct Section {
    pub outputs: usize,
    pub runs: Vec<Range<usize>>,
    /// The row of the merged matrix where they go, end to end.
    pub first_row: usize,
}

impl Section {
    /// With one run, which goes first.
    pub(super) fn of(outputs: usize, run: Range<usize>) -> Self {
        Self { outputs, runs: vec![run], first_row: 0 }
    }
}

impl Lowering<'_> {
    pub(super) fn format(&self, projection: Projection) -> WeightFormat {
        self.model.format_of(projection, self.layer)
    }

    pub(super) fn spec(&self, param: Param) -> &ParamSpec {
        self.params.iter().find(|spec| spec.kind == param.kind).expect("it has been declared")
    }

    /// One more matrix, in this layer's format for it.
    pub(super) fn matrix(&mut self, projection: Projection, outputs: usize, inputs: usize) -> Param {
        self.param(Role::Matrix(projection), padded(outputs), inputs, self.format(projection))
    }

    /// The same, filled with a tensor that every shard has all of.
    pub(super) fn whole_matrix(
        &mut self,
        projection: Projection,
        module: &'static str,
        outputs: usize,
        inputs: usize,
    ) -> Param {
        let param = self.matrix(projection, outputs, inputs);
        self.read(module, [outputs, inputs], [0..outputs, 0..inputs], Place { param, first_row: 0 });
        param
    }

    /// One more of weights that are never quantised.
    pub(super) fn vector(&mut self, role: Role, rows: usize, width: usize) -> Param {
        self.param(role, rows, width, WeightFormat::Dense)
    }

    /// The same for a column, filled with `sections`.
    pub(super) fn column<const N: usize>(
        &mut self,
        role: Role,
        rows: usize,
        names: Names<N>,
        sections: &[Section; N],
    ) -> Param {
        let param = self.vector(role, rows, 1);
        self.merge(names, sections, 1, param);
        param
    }

    /// The same for the scales of a norm, times `scale`.
    pub(super) fn scales<const N: usize>(
        &mut self,
        role: Role,
        rows: usize,
        names: Names<N>,
        sections: &[Section; N],
        scale: f32,
    ) -> Param {
        let first_part = self.parts.len();
        let param = self.column(role, rows, names, sections);
        self.parts[first_part..].iter_mut().for_each(|part| part.affine = [self.model.norm_offset, scale]);
        param
    }

    /// The same for a small matrix, filled with some `rows` of a tensor.
    pub(super) fn table(&mut self, module: &'static str, whole: [usize; 2], rows: &[Range<usize>]) -> Param {
        let (width, mut first_row) = (whole[1], 0);
        let param = self.vector(Role::Table, rows.iter().map(Range::len).sum(), width);
        let at_once = VECTOR_PART.div_ceil(width);
        for run in rows.iter().flat_map(|run| run.clone().step_by(at_once).map(|at| at..run.end.min(at + at_once))) {
            self.read(module, whole, [run.clone(), 0..width], Place { param, first_row });
            first_row += run.len();
        }
        param
    }

    /// The same for a module's bias, which goes on to whole vectors.
    pub(super) fn bias(&mut self, module: &'static str, outputs: usize) -> Param {
        self.column(Role::Bias, padded(outputs), Names::Fused(module), &[Section::of(outputs, 0..outputs)])
    }

    fn param(&mut self, role: Role, rows: usize, width: usize, format: WeightFormat) -> Param {
        let is_it =
            |spec: &ParamSpec| (spec.kind.role, spec.rows, spec.width, spec.format) == (role, rows, width, format);
        let kind = ParamKind { role, variant: self.params.iter().filter(|spec| spec.kind.role == role).count() };
        let spec = match self.params.iter().position(is_it) {
            Some(known) => &mut self.params[known],
            None => self.params.push_mut(ParamSpec { kind, copies: 0, rows, width, format }),
        };
        spec.copies += 1;
        Param { kind: spec.kind, copy: spec.copies - 1 }
    }

    pub(super) fn value(&mut self, value: Value, width: usize) -> Operand {
        let mut alike = self.values.iter().filter(|spec| spec.operand.value == value);
        let next = ValueSpec { operand: Operand { value, variant: alike.clone().count() }, width: padded(width) };
        match alike.find(|spec| spec.width == next.width) {
            Some(known) => known.operand,
            None => self.values.push_mut(next).operand,
        }
    }

    pub(super) fn merge<const N: usize>(
        &mut self,
        names: Names<N>,
        sections: &[Section; N],
        width: usize,
        param: Param,
    ) {
        let outputs = |sections: &[Section]| sections.iter().map(|section| section.outputs).sum::<usize>();
        for (index, section) in sections.iter().enumerate() {
            let (module, rows, skipped, step) = match names {
                Names::Apart(modules) => (modules[index], section.outputs, 0, 1),
                Names::Fused(module) => (module, outputs(sections), outputs(&sections[..index]), 1),
                Names::Interleaved(module) => (module, outputs(sections), index, N),
            };
            let mut first_row = section.first_row;
            for run in &section.runs {
                let start = skipped + run.start * step;
                self.read(module, [rows, width], [start..start + run.len(), 0..width], Place { param, first_row })
                    .step = step;
                first_row += run.len();
            }
        }
    }

    pub(super) fn read(
        &mut self,
        module: &'static str,
        whole: [usize; 2],
        window: [Range<usize>; 2],
        place: Place,
    ) -> &mut Part {
        let ([rows, columns], layer) = (window, self.layer);
        self.parts.push_mut(Part {
            module,
            stack: self.model.stack,
            layer,
            whole,
            rows,
            step: 1,
            columns,
            transposed: None,
            place,
            affine: [0.0, 1.0],
            experts: None,
        })
    }

    /// A GEMM of the residual stream's norm, into a `value` as wide as its outputs.
    pub(super) fn multiply(
        &mut self,
        projection: Projection,
        weights: Param,
        value: Value,
        epilogue: Epilogue,
    ) -> Operand {
        let output = self.value(value, self.spec(weights).rows);
        self.linear(projection, weights, (Value::Normed.into(), self.model.hidden), output, epilogue);
        output
    }

    pub(super) fn linear(
        &mut self,
        projection: Projection,
        weights: Param,
        (input, inputs): (Operand, usize),
        output: Operand,
        epilogue: Epilogue,
    ) {
        self.push(Linear { kind: projection.into(), weights, input, inputs, output, epilogue, lora: None });
    }

    /// Adds a GEMM to the layer, with the variant of those that are like it.
    pub(super) fn push(&mut self, mut linear: Linear) {
        let in_first_layer = |it: &Linear, kind| Linear { kind, weights: Param { copy: 0, ..it.weights }, ..*it };
        let alike = self.gemms.iter().filter(|it| it.kind.projection == linear.kind.projection);
        linear.kind.variant = alike.take_while(|it| **it != in_first_layer(&linear, it.kind)).count();
        if self.gemms.iter().all(|it| it.kind != linear.kind) {
            self.gemms.push(in_first_layer(&linear, linear.kind));
        }
        let lora = self.lora_of(&linear);
        self.ops.push(Op::Linear(Linear { lora, ..linear }));
    }

    /// A GEMM that adds to the residual stream. It is not yet part of the layer.
    pub(super) fn accumulating(&self, projection: Projection, weights: Param, input: Operand, inputs: usize) -> Linear {
        Linear {
            kind: projection.into(),
            weights,
            input,
            inputs,
            output: Value::Residual.into(),
            epilogue: Epilogue::Accumulate,
            lora: None,
        }
    }

    /// The same for a mixer's output projection, of whose `whole` inputs the shard has its `own`.
    pub(super) fn output(
        &mut self,
        projection: Projection,
        module: &'static str,
        input: Operand,
        own: usize,
        whole: usize,
    ) -> Linear {
        let (hidden, param) = (self.model.hidden, self.matrix(projection, self.model.hidden, own));
        self.read(module, [hidden, whole], [0..hidden, self.shard.range(own, whole)], Place { param, first_row: 0 });
        self.accumulating(projection, param, input, own)
    }

    /// A norm of one group. It is not yet part of the layer.
    pub(super) fn group_norm(&self, input: Columns, output: Columns, width: usize, scales: Param) -> GroupNorm {
        let epsilon = self.model.norm_epsilon;
        GroupNorm {
            input,
            output,
            groups: 1,
            width,
            scales,
            scales_pitch: 0,
            epsilon,
            add: None,
            squares: Squares::Own,
        }
    }

    pub(super) fn all_reduce(&mut self, operand: Operand) {
        self.ops.extend((self.shard.gpus > 1).then_some(Op::AllReduce(operand)));
    }
}
