//! Turns a model into the program of one shard. Each weight is declared where it is used, with its size and its tensor.

mod attention;
mod declare;
mod encoder;
mod ffn;
mod head;
mod linear;
mod lora;

use std::ops::Range;

use self::declare::Section;
use crate::program::*;
use crate::tensors::{Part, Place};
use crate::{Attention, Ffn, Heads, Layer, LayerInputs, Mixer, Model, Names, Shard, Tokens, padded};

impl Model {
    /// The program of all of it, on one device.
    pub fn program(&self) -> Program {
        self.lower(Shard::WHOLE)
    }

    /// The program of one shard.
    pub fn lower(&self, shard: Shard) -> Program {
        Lowering {
            model: self,
            shard,
            params: Vec::new(),
            values: Vec::new(),
            parts: Vec::new(),
            gemms: Vec::new(),
            expert_kinds: Vec::new(),
            ops: Vec::new(),
            layer: None,
            update: None,
            cached: Vec::new(),
            latent: None,
            state: None,
            adapted: Adapted::default(),
        }
        .program()
    }

    /// A window that no context outgrows is none, unless its layers need a group of their own for their size.
    fn window_of(&self, attention: &Attention) -> Option<Tokens> {
        let differs = || self.attentions().any(|other| other.heads != attention.heads);
        attention.window.filter(|&window| window < self.max_positions || differs())
    }
}

struct Lowering<'a> {
    model: &'a Model,
    shard: Shard,
    params: Vec<ParamSpec>,
    values: Vec<ValueSpec>,
    parts: Vec<Part>,
    /// One of each kind so far.
    gemms: Vec<Linear>,
    expert_kinds: Vec<[ParamKind; 2]>,
    /// Those of the layer that is being lowered, and its number.
    ops: Vec<Op>,
    layer: Option<usize>,
    /// What the next norm has to add to the residual stream first.
    update: Option<Update>,
    /// The layers of the cache so far.
    cached: Vec<(CacheGroup, Heads)>,
    latent: Option<usize>,
    state: Option<StateSpec>,
    adapted: Adapted,
}

const PLAIN_UPDATE: Update = Update { norm: None, scale: 1.0, bias: None, stream_scale: None };

impl Lowering<'_> {
    fn program(mut self) -> Program {
        let (model, shard, hidden) = (self.model, self.shard, self.model.hidden);
        self.value(Value::Residual, hidden);
        self.value(Value::Normed, hidden);
        let embedding = self.vector(Role::Embedding, self.own_vocab(), hidden);
        self.read_vocabulary(model.embedding, embedding);
        match &model.encoder {
            Some(encoder) => self.embed_input(encoder),
            None => self.embed(embedding),
        }
        let embed = std::mem::take(&mut self.ops);
        let mut lower = |(index, layer)| {
            self.layer = Some(index);
            match &model.encoder {
                Some(encoder) => self.encoder_layer(encoder, layer),
                None => self.layer(index, layer),
            }
            std::mem::take(&mut self.ops)
        };
        let layers = model.layers.iter().enumerate().map(&mut lower).collect();

        self.layer = None;
        let head = match &model.pooler {
            Some(pooler) => Head::Pool(self.pool(pooler)),
            None => Head::Logits(self.output_layer(embedding)),
        };
        let heads_of = |group| {
            let cached = self.cached.iter().find(|(own, _)| *own == group).or(self.cached.first());
            cached.map(|it| it.1).or(model.attentions().next().map(|it| it.heads)).expect("a model has attention")
        };
        let tokens = self.tokens();
        Program {
            cache: CacheSpec {
                layers: self.cached.len(),
                window_layers: self.cached.iter().filter(|(group, _)| *group == CacheGroup::Window).count(),
                heads: [CacheGroup::Paged, CacheGroup::Window].map(heads_of),
                window: model.attentions().filter_map(|attention| model.window_of(attention)).max(),
                latent: self.latent,
                state: self.state,
            },
            params: self.params,
            values: self.values,
            embed,
            layers,
            head,
            adapted: self.adapted,
            shard,
            tokens,
            vocab: model.vocab,
            hidden,
            ropes: model.ropes.clone(),
            gate: model.gate,
            norm_epsilon: model.norm_epsilon,
            dtype: model.dtype,
            is_weight_only: model.is_weight_only,
            parts: self.parts,
        }
    }

    /// The rows of the shard's embedding table, in whole vectors.
    fn own_vocab(&self) -> usize {
        padded(self.model.vocab.div_ceil(self.shard.gpus))
    }

    fn tokens(&self) -> Range<usize> {
        self.shard.range(self.own_vocab(), self.model.vocab)
    }

    /// Fills a matrix that has a row for each of the shard's tokens.
    fn read_vocabulary(&mut self, module: &'static str, param: Param) -> Param {
        let &Model { vocab, hidden, .. } = self.model;
        self.read(module, [vocab, hidden], [self.tokens(), 0..hidden], Place { param, first_row: 0 });
        param
    }

    fn embed(&mut self, embedding: Param) {
        self.layer = Some(0);
        let norm = self.norm(self.model.layers[0].norms.before[0], 1.0);
        self.ops.push(Op::Embed { scale: self.model.embedding_scale, norm });
        self.embedding_lora(embedding);
        // Only one shard has a token's row, so the norm is taken again, of the sum.
        self.all_reduce(Value::Residual.into());
        self.model.layer_inputs.inspect(|inputs| self.layer_inputs(inputs));
        self.ops.extend((self.ops.len() > 1).then_some(Op::Normalize(Normalize { update: None, norm: Some(norm) })));
    }

    fn layer(&mut self, index: usize, layer: &Layer) {
        let update = |lowering: &mut Self, which: usize| {
            let norm = layer.norms.after.map(|norms| lowering.norm(norms[which], 1.0));
            Update { norm, scale: layer.residual_scale, ..PLAIN_UPDATE }
        };
        // The embedding has taken the very first norm.
        if let Some(mixer) = &layer.mixer {
            (index > 0).then(|| self.normalize(Some(layer.norms.before[0]), 1.0));
            let (out, bias) = match mixer {
                Mixer::Attention(attention) => self.attention(attention),
                Mixer::Latent(latent) => (self.latent_attention(latent), None),
                Mixer::Linear(linear) => (self.linear_attention(linear), None),
            };
            let update = Update { bias, ..update(self, 0) };
            self.add_to_stream(Some(out), true, update);
        }
        if let Some(ffn) = &layer.ffn {
            (index > 0 || layer.mixer.is_some()).then(|| self.normalize(Some(layer.norms.before[1]), 1.0));
            let (down, is_partial) = match ffn {
                Ffn::Dense(mlp) => (Some(self.mlp(mlp)), true),
                Ffn::Experts(moe) => (None, self.experts(moe)),
            };
            let update = update(self, 1);
            self.add_to_stream(down, is_partial, update);
        }
        self.model.layer_inputs.inspect(|inputs| self.add_layer_input(index, inputs));
        if let Some(name) = layer.stream_scale {
            let scale = self.column(Role::Scalars, 1, Names::Fused(name), &[Section::of(1, 0..1)]);
            self.update.as_mut().expect("such a layer ends in a norm").stream_scale = Some(scale);
        }
    }

    /// Ends a mixer or an FFN. Its `last` GEMM adds to the stream itself if it can. With none, its output is there already.
    fn add_to_stream(&mut self, last: Option<Linear>, is_partial: bool, update: Update) {
        if let Some(linear) = last.filter(|_| self.shard.gpus == 1 && update == PLAIN_UPDATE) {
            return self.push(linear);
        }
        let output = self.value(Value::Projected, self.model.hidden);
        last.inspect(|&linear| self.push(Linear { output, epilogue: Epilogue::Store, ..linear }));
        is_partial.then(|| self.all_reduce(output));
        self.update = Some(update);
    }

    /// The mean of a token's row of their table and of a norm of a projection of its embedding, times `sqrt(2)`.
    fn layer_inputs(&mut self, &LayerInputs { width, table, projection: [matrix, norm], .. }: &LayerInputs) {
        let (&Model { hidden, vocab, norm_epsilon, .. }, groups, share) =
            (self.model, self.model.layers.len(), 0.5f32.sqrt());
        self.layer = None;
        let param = self.vector(Role::LayerEmbedding, padded(vocab), groups * width);
        self.read(table, [vocab, groups * width], [0..vocab, 0..groups * width], Place { param, first_row: 0 });
        let inputs = self.value(Value::LayerInputs, groups * width);
        self.ops.push(Op::EmbedLayers { scale: share * (width as f32).sqrt() });
        self.normalize(None, 1.0);
        let weights = self.whole_matrix(Projection::LayerInputs, matrix, groups * width, hidden);
        let projected = self.multiply(Projection::LayerInputs, weights, Value::LayerProjected, Epilogue::Store);
        let scales = self.scales(Role::GroupNorm, width, Names::Fused(norm), &[Section::of(width, 0..width)], share);
        // The projection is to be divided by `sqrt(hidden)`, which under a norm matters only beside the epsilon.
        let (epsilon, norm) =
            (norm_epsilon * hidden as f32, self.group_norm(projected.into(), inputs.into(), width, scales));
        self.ops.push(Op::GroupNorm(GroupNorm { groups, epsilon, add: Some(inputs), ..norm }));
    }

    /// Every shard does all of it.
    fn add_layer_input(&mut self, layer: usize, &LayerInputs { width, in_layer: [gate, out, norm], .. }: &LayerInputs) {
        self.normalize(None, 1.0);
        let weights = self.whole_matrix(Projection::LayerGate, gate, width, self.model.hidden);
        let target = self.multiply(Projection::LayerGate, weights, Value::LayerGate, Epilogue::Store);
        let other = Columns { operand: Value::LayerInputs.into(), first: layer * width };
        self.ops.push(Op::Gate(Gating { target, other, by: GateBy::Activation }));
        let weights = self.whole_matrix(Projection::LayerOut, out, self.model.hidden, width);
        let update = Update { norm: Some(self.norm(norm, 1.0)), ..PLAIN_UPDATE };
        self.add_to_stream(Some(self.accumulating(Projection::LayerOut, weights, target, width)), false, update);
    }

    fn normalize(&mut self, module: Option<&'static str>, scale: f32) {
        let normalize = Normalize { update: self.update.take(), norm: module.map(|module| self.norm(module, scale)) };
        self.ops.push(Op::Normalize(normalize));
    }

    fn norm(&mut self, module: &'static str, scale: f32) -> Param {
        let (width, param) = (self.model.hidden, self.vector(Role::Norm, 1, padded(self.model.hidden)));
        self.read(module, [1, width], [0..1, 0..width], Place { param, first_row: 0 }).affine =
            [self.model.norm_offset, scale];
        param
    }
}
