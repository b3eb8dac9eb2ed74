//! Turns a model into the program of one shard. Each weight is declared where it is used, with its size and its tensor.

use std::ops::Range;

use crate::program::*;
use crate::tensors::{Part, Place};
use crate::{Attention, Ffn, Layer, Mixer, Mlp, Model, Moe, Names, Shard, Tokens, padded};

impl Model {
    /// The program of all of it, on one device.
    pub fn program(&self) -> Program {
        self.lower(Shard::WHOLE)
    }

    /// The program of one shard.
    pub fn lower(&self, shard: Shard) -> Program {
        let (params, values, parts) = (Vec::new(), Vec::new(), Vec::new());
        Lowering {
            model: self,
            shard,
            params,
            values,
            parts,
            ops: Vec::new(),
            layer: None,
            update: None,
            cached: [0; 2],
        }
        .program()
    }

    /// A window that no context outgrows is none.
    fn window_of(&self, attention: &Attention) -> Option<Tokens> {
        attention.window.filter(|&window| window < self.max_positions)
    }
}

struct Lowering<'a> {
    model: &'a Model,
    shard: Shard,
    params: Vec<ParamSpec>,
    values: Vec<ValueSpec>,
    parts: Vec<Part>,
    /// Those of the layer that is being lowered, and its number.
    ops: Vec<Op>,
    layer: Option<usize>,
    /// What the next norm has to add to the residual stream first.
    update: Option<Update>,
    /// The layers so far in each group of the cache.
    cached: [usize; 2],
}

/// One of several matrices that are multiplied as one: its outputs in all, and the runs of them that the shard takes.
struct Section {
    outputs: usize,
    runs: Vec<Range<usize>>,
    /// The row of the merged matrix where they go, end to end.
    first_row: usize,
}

impl Lowering<'_> {
    fn program(mut self) -> Program {
        let (model, shard) = (self.model, self.shard);
        let (hidden, own_vocab) = (model.hidden, padded(model.vocab.div_ceil(shard.gpus)));
        let tokens = shard.range(own_vocab, model.vocab);
        let table = |lowering: &mut Self, role, module| {
            let param = lowering.param(role, own_vocab, hidden);
            lowering.read(module, [model.vocab, hidden], [tokens.clone(), 0..hidden], Place { param, first_row: 0 });
            param
        };
        self.value(Value::Residual, hidden);
        self.value(Value::Normed, hidden);
        let embedding = table(&mut self, Role::Embedding, "model.embed_tokens");

        let (mut embed, mut layers) = (Vec::new(), Vec::new());
        for (index, layer) in model.layers.iter().enumerate() {
            self.layer = Some(index);
            let normalize = self.normalize(layer.norms.before[0], 1.0);
            if index > 0 {
                self.ops.push(Op::Normalize(normalize));
            } else {
                embed.push(Op::Embed { scale: model.embedding_scale, norm: normalize.norm });
                // Only one shard has a token's row, so the norm is taken again, of the sum.
                let summed = [Op::AllReduce(Value::Residual), Op::Normalize(normalize)];
                embed.extend(summed.into_iter().filter(|_| shard.gpus > 1));
            }
            self.mixer_and_ffn(index, layer);
            layers.push(std::mem::take(&mut self.ops));
        }

        self.layer = None;
        // The head is linear, so its norm's scales can carry the logits' too.
        let normalize = self.normalize("model.norm", model.logit_scale);
        let weights =
            if model.tied_embeddings { embedding } else { table(&mut self, Role::Matrix(Projection::Head), "lm_head") };
        let (input, output) = (Value::Normed, self.value(Value::Logits, own_vocab * shard.gpus));
        let head =
            Linear { projection: Projection::Head, weights, input, inputs: hidden, output, epilogue: Epilogue::Store };
        let heads = model.attentions().next().expect("a model has a layer").heads;
        let windows = || model.attentions().filter_map(|attention| model.window_of(attention));
        Program {
            params: self.params,
            values: self.values,
            cache: CacheSpec {
                layers: layers.len(),
                heads: shard.heads(heads),
                window_layers: windows().count(),
                window: windows().max(),
            },
            embed,
            layers,
            output_layer: OutputLayer { normalize, head },
            shard,
            tokens,
            vocab: model.vocab,
            hidden,
            ropes: model.ropes.clone(),
            gate: model.gate,
            norm_epsilon: model.norm_epsilon,
            dtype: model.dtype,
            int4_group: model.int4_group,
            parts: self.parts,
        }
    }

    fn mixer_and_ffn(&mut self, index: usize, layer: &Layer) {
        let after = |which: usize| layer.norms.after.map(|norms| norms[which]);
        let Mixer::Attention(attention) = &layer.mixer;
        let out = self.attention(index, attention);
        self.add_to_stream(Some(out), after(0), layer.residual_scale);

        let normalize = self.normalize(layer.norms.before[1], 1.0);
        self.ops.push(Op::Normalize(normalize));
        let down = match &layer.ffn {
            Ffn::Dense(mlp) => Some(self.mlp(mlp)),
            Ffn::Experts(moe) => {
                self.experts(moe);
                None
            }
        };
        self.add_to_stream(down, after(1), layer.residual_scale);
    }

    /// Ends a mixer or an FFN. Its `last` GEMM adds to the stream itself if it can. With none, its output is there already.
    fn add_to_stream(&mut self, last: Option<Linear>, norm: Option<&'static str>, scale: f32) {
        if let Some(linear) = last.filter(|_| self.shard.gpus == 1 && norm.is_none() && scale == 1.0) {
            return self.ops.push(Op::Linear(linear));
        }
        let output = self.value(Value::Projected, self.model.hidden);
        self.ops.extend(last.map(|linear| Op::Linear(Linear { output, epilogue: Epilogue::Store, ..linear })));
        self.ops.extend((self.shard.gpus > 1).then_some(Op::AllReduce(output)));
        self.update = Some(Update { norm: norm.map(|module| self.norm(module, 1.0)), scale });
    }

    /// Returns the output projection.
    fn attention(&mut self, layer: usize, attention: &Attention) -> Linear {
        let (whole, own, hidden) = (attention.heads, self.shard.heads(attention.heads), self.model.hidden);
        let (queries, keys) = (self.shard.range(own.query_width(), whole.query_width()), self.shard.keys(whole));
        let rope = &self.model.ropes[attention.rope];
        let sections = [
            Section { outputs: whole.query_width(), runs: rope.paired(&queries), first_row: 0 },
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
            let param = self.param(Role::HeadNorm, 2, whole.head_dim);
            for (first_row, module) in modules.into_iter().enumerate() {
                self.read_norm(module, whole.head_dim, Place { param, first_row }, 1.0);
            }
            param
        });
        let (rope, query_scale) = (attention.rope, attention.query_scale);
        let (group, window) = match self.model.window_of(attention) {
            Some(window) => (CacheGroup::Window, window),
            None => (CacheGroup::Paged, Attend::NO_WINDOW),
        };
        let copy = self.cached[group as usize];
        self.cached[group as usize] += 1;
        self.ops.push(Op::Attend(Attend { layer, group, copy, bias, qk_norm, rope, query_scale, window }));

        let weights = self.param(Role::Matrix(Projection::Out), padded(hidden), own.query_width());
        let place = Place { param: weights, first_row: 0 };
        self.read(attention.out, [hidden, whole.query_width()], [0..hidden, queries], place);
        accumulating(Projection::Out, weights, self.value(Value::Attended, own.query_width()), own.query_width())
    }

    /// Returns the down projection.
    fn mlp(&mut self, mlp: &Mlp) -> Linear {
        let ([gate_up, down], intermediate) = self.mlp_weights(mlp, [Projection::GateUp, Projection::Down], None);
        let gated = self.value(Value::GateUp, 2 * padded(intermediate));
        self.multiply(Projection::GateUp, gate_up, gated, Epilogue::Gate);
        accumulating(Projection::Down, down, gated, intermediate)
    }

    fn experts(&mut self, &Moe { router, expert, count, top_k, renormalizes }: &Moe) {
        let hidden = self.model.hidden;
        let param = self.param(Role::Matrix(Projection::Router), padded(count), hidden);
        self.read(router, [count, hidden], [0..count, 0..hidden], Place { param, first_row: 0 });
        let logits = self.value(Value::RouterLogits, count);
        self.multiply(Projection::Router, param, logits, Epilogue::Store);

        let projections = [Projection::ExpertGateUp, Projection::ExpertDown];
        let ([gate_up, down], intermediate) = self.mlp_weights(&expert, projections, Some(count));
        self.ops.push(Op::Experts(Experts { gate_up, down, intermediate, count, top_k, renormalizes }));
    }

    /// The two matrices of an MLP, or of each of so many `experts`, and the shard's inner width.
    fn mlp_weights(&mut self, mlp: &Mlp, projections: [Projection; 2], experts: Option<usize>) -> ([Param; 2], usize) {
        let (hidden, whole, copies) = (self.model.hidden, mlp.intermediate, experts.unwrap_or(1));
        let own = whole.div_ceil(self.shard.gpus).next_multiple_of(self.model.int4_group.unwrap_or(1));
        let (range, first_part) = (self.shard.range(own, whole), self.parts.len());
        let gate_up = self.param(Role::Matrix(projections[0]), copies * 2 * padded(own), hidden);
        let sections =
            [0, padded(own)].map(|first_row| Section { outputs: whole, runs: vec![range.clone()], first_row });
        self.merge(mlp.gate_up, &sections, hidden, gate_up);
        let down = self.param(Role::Matrix(projections[1]), copies * padded(hidden), own);
        self.read(mlp.down, [hidden, whole], [0..hidden, range], Place { param: down, first_row: 0 });
        for part in &mut self.parts[first_part..] {
            let pitch = if part.place.param == down { padded(hidden) } else { 2 * padded(own) };
            part.experts = experts.map(|count| (count, pitch));
        }
        ([gate_up, down], own)
    }

    /// A GEMM of the residual stream's norm.
    fn multiply(&mut self, projection: Projection, weights: Param, output: Value, epilogue: Epilogue) {
        let (input, inputs) = (Value::Normed, self.model.hidden);
        self.ops.push(Op::Linear(Linear { projection, weights, input, inputs, output, epilogue }));
    }

    fn normalize(&mut self, module: &'static str, scale: f32) -> Normalize {
        Normalize { update: self.update.take(), norm: self.norm(module, scale) }
    }

    fn norm(&mut self, module: &'static str, scale: f32) -> Param {
        let param = self.param(Role::Norm, 1, padded(self.model.hidden));
        self.read_norm(module, self.model.hidden, Place { param, first_row: 0 }, scale);
        param
    }

    fn read_norm(&mut self, module: &'static str, width: usize, place: Place, scale: f32) {
        self.read(module, [1, width], [0..1, 0..width], place).affine = [self.model.norm_offset, scale];
    }

    fn merge<const N: usize>(&mut self, names: Names<N>, sections: &[Section; N], width: usize, param: Param) {
        let outputs = |sections: &[Section]| sections.iter().map(|section| section.outputs).sum::<usize>();
        for (index, section) in sections.iter().enumerate() {
            let (module, rows, skipped) = match names {
                Names::Apart(modules) => (modules[index], section.outputs, 0),
                Names::Fused(module) => (module, outputs(sections), outputs(&sections[..index])),
            };
            let mut first_row = section.first_row;
            for run in &section.runs {
                let window = [skipped + run.start..skipped + run.end, 0..width];
                self.read(module, [rows, width], window, Place { param, first_row });
                first_row += run.len();
            }
        }
    }

    fn read(&mut self, module: &'static str, whole: [usize; 2], window: [Range<usize>; 2], place: Place) -> &mut Part {
        let ([rows, columns], layer) = (window, self.layer);
        self.parts.push_mut(Part { module, layer, whole, rows, columns, place, affine: [0.0, 1.0], experts: None })
    }

    /// One more matrix of `role`.
    fn param(&mut self, role: Role, rows: usize, width: usize) -> Param {
        let spec = match self.params.iter().position(|spec| spec.role == role) {
            Some(known) => &mut self.params[known],
            None => self.params.push_mut(ParamSpec { role, copies: 0, rows, width }),
        };
        assert_eq!((spec.rows, spec.width), (rows, width), "a family gives all its {role:?} one shape");
        spec.copies += 1;
        Param { role, copy: spec.copies - 1 }
    }

    fn value(&mut self, value: Value, width: usize) -> Value {
        if self.values.iter().all(|spec| spec.value != value) {
            self.values.push(ValueSpec { value, width: padded(width) });
        }
        value
    }
}

fn accumulating(projection: Projection, weights: Param, input: Value, inputs: usize) -> Linear {
    Linear { projection, weights, input, inputs, output: Value::Residual, epilogue: Epilogue::Accumulate }
}
