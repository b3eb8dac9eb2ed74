//! Lowers attention.

use super::{Lowering, Section, accumulating};
use crate::program::*;
use crate::tensors::Place;
use crate::{Attention, Names, padded};

impl Lowering<'_> {
    /// Returns the output projection.
    pub(super) fn attention(&mut self, attention: &Attention) -> Linear {
        let (whole, own, hidden) = (attention.heads, self.shard.heads(attention.heads), self.model.hidden);
        let (queries, keys) = (self.shard.range(own.query_width(), whole.query_width()), self.shard.keys(whole));
        let rope = &self.model.ropes[attention.rope];
        let (dim, spread) = (whole.head_dim, 1 + usize::from(attention.has_output_gate));
        // Where the query projection has each head's query, or after `skipped` outputs its gate.
        let heads =
            |skipped| queries.clone().step_by(dim).map(move |at| spread * at + skipped..spread * at + skipped + dim);
        let of_queries = |runs| Section { outputs: spread * whole.query_width(), runs, first_row: 0 };
        let sections = [
            of_queries(if spread == 1 {
                rope.paired(&queries)
            } else {
                heads(0).flat_map(|it| rope.paired(&it)).collect()
            }),
            Section { outputs: whole.kv_width(), runs: rope.paired(&keys), first_row: own.query_width() },
            Section { outputs: whole.kv_width(), runs: vec![keys], first_row: own.query_width() + own.kv_width() },
        ];
        let weights = self.param(Role::Matrix(Projection::Qkv), padded(own.qkv_width()), hidden);
        self.merge(attention.qkv, &sections, hidden, weights);
        let output = self.value(Value::Qkv, own.qkv_width());
        self.multiply(Projection::Qkv, weights, output, Epilogue::Store);

        let bias = attention.has_bias.then(|| self.param(Role::QkvBias, own.qkv_width(), 1));
        bias.inspect(|&bias| self.merge(attention.qkv, &sections, 1, bias));
        let qk_norm = attention.qk_norm.map(|modules| {
            let (param, first_part) = (self.param(Role::HeadNorm, 2 * dim, 1), self.parts.len());
            let sections = [0, dim].map(|first_row| Section { outputs: dim, runs: rope.paired(&(0..dim)), first_row });
            self.merge(Names::Apart(modules), &sections, 1, param);
            self.parts[first_part..].iter_mut().for_each(|part| part.affine[0] = self.model.norm_offset);
            param
        });
        let (rope, query_scale) = (attention.rope, attention.query_scale);
        let (group, window) = match self.model.window_of(attention) {
            Some(window) => (CacheGroup::Window, window),
            None => (CacheGroup::Paged, Attend::NO_WINDOW),
        };
        let (layer, copy) = (self.cached.iter().sum(), self.cached[group as usize]);
        self.cached[group as usize] += 1;
        self.ops.push(Op::Attend(Attend { layer, group, copy, bias, qk_norm, rope, query_scale, window }));
        if attention.has_output_gate {
            let Names::Apart([module, ..]) = attention.qkv else { unreachable!("no family fuses gated heads") };
            let weights = self.param(Role::Matrix(Projection::OutputGate), padded(own.query_width()), hidden);
            self.merge(Names::Fused(module), &[of_queries(heads(dim).collect())], hidden, weights);
            let output = self.value(Value::OutputGate, own.query_width());
            self.multiply(Projection::OutputGate, weights, output, Epilogue::Store);
            self.ops.push(Op::GateOutput);
        }

        let weights = self.param(Role::Matrix(Projection::Out), padded(hidden), own.query_width());
        let place = Place { param: weights, first_row: 0 };
        self.read(attention.out, [hidden, whole.query_width()], [0..hidden, queries], place);
        accumulating(Projection::Out, weights, self.value(Value::Attended, own.query_width()), own.query_width())
    }
}
