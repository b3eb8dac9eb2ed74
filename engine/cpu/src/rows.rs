//! The small operations that only some models have.

use plimsoll_model::{GateBy, Gating, GroupNorm, Program, ProjectHeads, Squares};

use crate::kernels::pointwise;
use crate::model::Machine;
use crate::simd::Simd;

impl<S: Simd> Machine<S> {
    pub(crate) fn gate(&mut self, program: &Program, &Gating { target, other, by }: &Gating, rows: usize) {
        let ([target, others], simd) = (self.values.get([target, other.operand]), self.simd);
        let (width, others) = (others.width(), &others[0]);
        target.for_rows(&mut self.pool, rows, |row, values| {
            let others = &others[row * width + other.first..];
            match by {
                GateBy::Activation => pointwise::gate(simd, program.gate, values, others),
                GateBy::Sigmoid => pointwise::gate_output(simd, others, values),
                GateBy::RowSigmoid => {
                    // Here the next GEMM applies the activation, which is linear in the up projection.
                    let (weight, up) = (pointwise::sigmoid(simd, others[0]), values.len() / 2);
                    values[up..].iter_mut().for_each(|value| *value *= weight);
                }
            }
        });
    }

    pub(crate) fn group_norm(&mut self, norm: &GroupNorm, rows: usize) {
        let &GroupNorm { input, output, groups, width, scales_pitch, epsilon, add, .. } = norm;
        assert_eq!(norm.squares, Squares::Own, "the CPU runs a whole model");
        let (scales, (outputs, others)) = (self.parameters.vector(norm.scales), self.values.split(output.operand));
        let (inputs, added) = (others(input.operand), add.map(&others));
        outputs.for_rows(&mut self.pool, rows, |row, outputs| {
            for (group, outputs) in outputs[output.first..].chunks_mut(width).take(groups).enumerate() {
                let start = |pitch: usize| row * pitch + group * width;
                let inputs = inputs.map(|(all, pitch)| &all[start(pitch) + input.first..][..width]);
                let squares: f32 = inputs.unwrap_or(outputs).iter().map(|value| value * value).sum();
                let factor = (squares / width as f32 + epsilon).sqrt().recip();
                for (index, (value, scale)) in outputs.iter_mut().zip(&scales[group * scales_pitch..]).enumerate() {
                    let added =
                        added.map_or(0.0, |other| other.map_or(*value, |(all, pitch)| all[start(pitch) + index]));
                    *value = inputs.map_or(*value, |inputs| inputs[index]) * factor * scale + added;
                }
            }
        });
    }

    pub(crate) fn project_heads(&mut self, project: &ProjectHeads, rows: usize) {
        let [input, output] = self.values.get(project.operands);
        self.parameters.multiply_heads(self.simd, &mut self.pool, project, input.input(rows, input.width()), output);
    }
}
