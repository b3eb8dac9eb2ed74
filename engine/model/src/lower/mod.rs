//! Turns a model into the program of one shard. Each weight is declared where it is used, with its size and its tensor.

mod attention;
mod delta;
mod ffn;

use std::ops::Range;

use crate::program::*;
use crate::tensors::{Part, Place};
use crate::{Attention, Ffn, Layer, Mixer, Model, Names, Shard, Tokens, padded};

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
            state: None,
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
    state: Option<StateSpec>,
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
            self.mixer_and_ffn(layer);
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
        let heads = model.attentions().next().expect("a model has attention").heads;
        let windows = || model.attentions().filter_map(|attention| model.window_of(attention));
        Program {
            params: self.params,
            values: self.values,
            cache: CacheSpec {
                layers: model.attentions().count(),
                heads: shard.heads(heads),
                window_layers: windows().count(),
                window: windows().max(),
                state: self.state,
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

    fn mixer_and_ffn(&mut self, layer: &Layer) {
        let after = |which: usize| layer.norms.after.map(|norms| norms[which]);
        let out = match &layer.mixer {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::Delta(delta) => self.delta(delta),
        };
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
        let (width, place) = (self.model.hidden, Place { param, first_row: 0 });
        self.read(module, [1, width], [0..1, 0..width], place).affine = [self.model.norm_offset, scale];
        param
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
