//! The operations that only an encoder has.

use plimsoll_model::{Bidirectional, LayerNorm, Param, Program, Role, Value};
use plimsoll_scheduler::Step;

use crate::kernels::{bidirectional, pointwise};
use crate::model::Machine;
use crate::simd::Simd;

impl<S: Simd> Machine<S> {
    pub(crate) fn embed_input(&mut self, &Program { hidden, .. }: &Program, step: &Step, tables: [Param; 2]) {
        let ([residual], [positions, types]) =
            (self.values.get([Value::Residual]), tables.map(|it| self.parameters.vector(it)));
        self.parameters.embed(&mut self.pool, Role::Embedding, &step.tokens, 1.0, residual);
        residual.for_rows(&mut self.pool, step.tokens.len(), |row, values| {
            let (chunk, position) = step.locate(row);
            pointwise::add(&types[chunk.token_type(position) * hidden..][..hidden], values);
            pointwise::add(&positions[position * hidden..][..hidden], values);
        });
    }

    pub(crate) fn layer_norm(
        &mut self,
        program: &Program,
        &LayerNorm { bias, scales, shifts }: &LayerNorm,
        rows: usize,
    ) {
        let weights = [bias, Some(scales), Some(shifts)].map(|it| self.parameters.optional(it));
        let ([residual], simd) = (self.values.get([Value::Residual]), self.simd);
        residual.for_rows(&mut self.pool, rows, |_, row| {
            pointwise::layer_norm(simd, weights, program.hidden, program.norm_epsilon, row);
        });
    }

    pub(crate) fn attend_both_ways(&mut self, &Bidirectional { heads, bias }: &Bidirectional, step: &Step) {
        let ([qkv, attended], bias) = (self.values.get([Value::Qkv, Value::Attended]), self.parameters.vector(bias));
        let attention = bidirectional::Bidirectional { shape: heads, step, qkv: &qkv[0], bias };
        attention.attend(self.simd, &mut self.pool, &mut attended[0]);
    }
}
