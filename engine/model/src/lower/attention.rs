//! Lowers attention, plain and latent.

use std::ops::Range;

use super::{Lowering, Section};
use crate::program::*;
use crate::tensors::Place;
use crate::{Attention, Heads, LatentAttention, Names, padded};

/// In transformers, the norms of the compressed queries and keys have this whatever the config says.
const LATENT_EPSILON: f32 = 1e-6;

impl Lowering<'_> {
    /// Returns the output projection, and its bias.
    pub(super) fn attention(&mut self, attention: &Attention) -> (Linear, Option<Param>) {
        let (whole, own, hidden) = (attention.heads, self.shard.heads(attention.heads), self.model.hidden);
        let (queries, keys) = (self.shard.range(own.query_width(), whole.query_width()), self.shard.keys(whole));
        let (rope, dim, spread) =
            (&self.model.ropes[attention.rope], whole.head_dim, 1 + usize::from(attention.has_output_gate));
        // Where the query projection has each head's query, or after `skipped` outputs its gate.
        let heads =
            |skipped| queries.clone().step_by(dim).map(move |at| spread * at + skipped..spread * at + skipped + dim);
        let of_queries = |runs| Section { outputs: spread * whole.query_width(), runs, first_row: 0 };
        let cached = |runs: Vec<Range<usize>>| if attention.caches { runs } else { Vec::new() };
        let sections = [
            of_queries(if spread == 1 {
                rope.paired(&queries)
            } else {
                heads(0).flat_map(|it| rope.paired(&it)).collect()
            }),
            Section { outputs: whole.kv_width(), runs: cached(rope.paired(&keys)), first_row: own.query_width() },
            Section {
                outputs: whole.kv_width(),
                runs: cached(vec![keys]),
                first_row: own.query_width() + own.kv_width(),
            },
        ];
        let weights = self.matrix(Projection::Qkv, own.qkv_width(), hidden);
        self.merge(attention.qkv, &sections, hidden, weights);
        let qkv = self.multiply(Projection::Qkv, weights, Value::Qkv, Epilogue::Store);
        let bias = attention.has_bias.then(|| self.column(Role::Bias, own.qkv_width(), attention.qkv, &sections));

        let qk_norm = match attention.qk_norm {
            Some(modules) if attention.norm_spans_heads => {
                self.norm_all_heads(modules, &sections, qkv);
                None
            }
            Some(modules) => {
                let paired = rope.paired(&(0..dim));
                let sections = [(0, paired.clone()), (dim, cached(paired))].map(|(first_row, runs)| Section {
                    outputs: dim,
                    runs,
                    first_row,
                });
                Some(self.scales(Role::HeadNorm, 2 * dim, Names::Apart(modules), &sections, 1.0))
            }
            None => None,
        };
        let own_heads = Section::of(whole.heads, self.shard.range(own.heads, whole.heads));
        let sinks = attention.sinks.map(|name| self.column(Role::Scalars, own.heads, Names::Fused(name), &[own_heads]));
        let &Attention { rope, query_scale, normalizes_values, .. } = attention;
        let attend = self.attend(own, qkv, self.model.window_of(attention), attention.caches);
        self.ops.push(Op::Attend(Attend { bias, qk_norm, sinks, rope, query_scale, normalizes_values, ..attend }));
        if attention.has_output_gate {
            let Names::Apart([module, ..]) = attention.qkv else { unreachable!("no family fuses gated heads") };
            let weights = self.matrix(Projection::OutputGate, own.query_width(), hidden);
            self.merge(Names::Fused(module), &[of_queries(heads(dim).collect())], hidden, weights);
            let other = self.multiply(Projection::OutputGate, weights, Value::OutputGate, Epilogue::Store).into();
            self.ops.push(Op::Gate(Gating { target: attend.attended, other, by: GateBy::Sigmoid }));
        }

        let out = self.output(Projection::Out, attention.out, attend.attended, own.query_width(), whole.query_width());
        (out, attention.has_out_bias.then(|| self.bias(attention.out, hidden)))
    }

    /// One norm of all the queries, and one of all the keys.
    fn norm_all_heads(&mut self, modules: [&'static str; 2], sections: &[Section; 3], qkv: Operand) {
        let norms = [0, 1].map(|which| {
            let (section, first) = (Section { first_row: 0, ..sections[which].clone() }, sections[which].first_row);
            let (width, columns) = (section.runs.iter().map(Range::len).sum(), Columns { operand: qkv, first });
            let scales = self.scales(Role::GroupNorm, width, Names::Fused(modules[which]), &[section], 1.0);
            self.group_norm(columns, columns, width, scales)
        });
        let pass = |squares: fn(usize) -> Squares| {
            [0, 1].map(|at| Op::GroupNorm(GroupNorm { squares: squares(at), ..norms[at] }))
        };
        if self.shard.gpus == 1 {
            return self.ops.extend(norms.map(Op::GroupNorm));
        }
        let sum = Op::AllReduce(self.value(Value::Squares, 2));
        self.ops.extend(pass(Squares::Store).into_iter().chain([sum]).chain(pass(Squares::Load)));
    }

    /// A plain one, in the next layer of its group, or if it `caches` nothing in the latest.
    fn attend(&mut self, heads: Heads, qkv: Operand, window: Option<crate::Tokens>, caches: bool) -> Attend {
        let group = if window.is_some() { CacheGroup::Window } else { CacheGroup::Paged };
        self.cached.extend(caches.then_some((group, heads)));
        let layer = self.cached.iter().rposition(|(own, _)| *own == group).expect("a layer before it has cached");
        Attend {
            heads,
            qkv,
            attended: self.value(Value::Attended, heads.query_width()),
            layer,
            group,
            copy: self.cached[..layer].iter().filter(|(own, _)| *own == group).count(),
            caches,
            bias: None,
            qk_norm: None,
            normalizes_values: false,
            sinks: None,
            rope: 0,
            query_scale: 1.0,
            window: window.unwrap_or(Attend::NO_WINDOW),
            latent: None,
        }
    }

    /// The queries are taken to the compressed keys and the output back, so all heads attend to one cached vector.
    pub(super) fn latent_attention(&mut self, latent: &LatentAttention) -> Linear {
        let &LatentAttention { heads: all, query_rank, rank, nope_dim, rope_dim, value_dim, query_scale } = latent;
        let (hidden, query_dim) = (self.model.hidden, nope_dim + rope_dim);
        let heads = Heads { heads: all / self.shard.gpus, kv_heads: 1, head_dim: rank + rope_dim };
        let own = self.shard.range(heads.heads, all);

        let (whole, first) = (|outputs| Section::of(outputs, 0..outputs), padded(query_rank));
        let weights = self.matrix(Projection::LatentIn, first + heads.head_dim, hidden);
        let sections = [whole(query_rank), Section { first_row: first, ..whole(heads.head_dim) }];
        self.merge(Names::Apart(["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"]), &sections, hidden, weights);
        let operand = self.multiply(Projection::LatentIn, weights, Value::LatentIn, Epilogue::Store);
        let (key, compressed) = (Columns { operand, first }, self.value(Value::QueryLatent, query_rank));
        // The queries are linear in their norm, so its scales can carry the scores' too.
        let scale = query_scale * (heads.head_dim as f32 / query_dim as f32).sqrt();
        for (module, width, scale, [input, output]) in [
            ("self_attn.q_a_layernorm", query_rank, scale, [operand, compressed].map(Columns::from)),
            ("self_attn.kv_a_layernorm", rank, 1.0, [key; 2]),
        ] {
            let scales = self.scales(Role::GroupNorm, width, Names::Fused(module), &[whole(width)], scale);
            self.ops.push(Op::GroupNorm(GroupNorm {
                epsilon: LATENT_EPSILON,
                ..self.group_norm(input, output, width, scales)
            }));
        }

        let weights = self.matrix(Projection::QueryUp, heads.heads * query_dim, query_rank);
        let section = Section::of(all * query_dim, own.start * query_dim..own.end * query_dim);
        self.merge(Names::Fused("self_attn.q_b_proj"), &[section], query_rank, weights);
        let queries = self.value(Value::Queries, heads.heads * query_dim);
        self.linear(Projection::QueryUp, weights, (compressed, query_rank), queries, Epilogue::Store);

        // One tensor has both, a head after a head. The first is read transposed.
        let (module, stored) = ("self_attn.kv_b_proj", nope_dim + value_dim);
        let key_up = self.matrix(Projection::KeyUp, heads.heads * rank, nope_dim);
        let value_up = self.matrix(Projection::ValueUp, heads.heads * value_dim, rank);
        for (index, head) in own.enumerate() {
            let place = Place { param: key_up, first_row: index * rank };
            self.read(module, [all * rank, stored], [head * rank..(head + 1) * rank, 0..nope_dim], place).transposed =
                Some(rank);
            let place = Place { param: value_up, first_row: index * value_dim };
            self.read(module, [all * stored, rank], [head * stored + nope_dim..(head + 1) * stored, 0..rank], place);
        }

        let (qkv, outputs) =
            (self.value(Value::Qkv, heads.qkv_width()), self.value(Value::LatentOut, heads.heads * value_dim));
        let attend = self.attend(heads, qkv, None, true);
        let ends = Latent { rank, key, queries: Columns { operand: queries, first: nope_dim }, query_pitch: query_dim };
        let project = |weights, operands, widths, pitches| {
            Op::ProjectHeads(ProjectHeads { weights, heads: heads.heads, operands, widths, pitches })
        };
        self.latent = Some(rank);
        self.ops.extend([
            project(key_up, [queries, qkv], [nope_dim, rank], [query_dim, heads.head_dim]),
            Op::Attend(Attend { latent: Some(ends), ..attend }),
            project(value_up, [attend.attended, outputs], [rank, value_dim], [heads.head_dim, value_dim]),
        ]);
        self.output(Projection::Out, "self_attn.o_proj", outputs, heads.heads * value_dim, all * value_dim)
    }
}
