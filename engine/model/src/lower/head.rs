//! Lowers what follows the last layer.

use super::Lowering;
use crate::program::*;
use crate::{Activation, Pooler};

const HEAD: &str = "lm_head";

impl Lowering<'_> {
    pub(super) fn output_layer(&mut self, embedding: Param) -> OutputLayer {
        let (model, own_vocab) = (self.model, self.spec(embedding).rows);
        // The head is linear, so its norm's scales can carry the logits' too.
        let normalize = self.last_norm(model.logit_scale);
        let weights = match model.tied_embeddings {
            true => embedding,
            false => {
                let head = self.matrix(Projection::Head, own_vocab, model.hidden);
                self.read_vocabulary(HEAD, head)
            }
        };
        let tokens = self.tokens();
        let outputs = vec![(0..tokens.len(), tokens.start, 1)];
        let target =
            LoraTarget { module: HEAD.into(), whole: [model.vocab, model.hidden], inputs: 0..model.hidden, outputs };
        let head = Linear {
            kind: Projection::Head.into(),
            weights,
            input: Value::Normed.into(),
            inputs: model.hidden,
            output: self.value(Value::Logits, own_vocab * self.shard.gpus),
            epilogue: Epilogue::Store,
            lora: self.lora(vec![target], [own_vocab, model.hidden], None),
        };
        OutputLayer { normalize, head, cap: model.logit_cap }
    }

    /// Every shard does all of it.
    pub(super) fn pool(&mut self, pooler: &Pooler) -> Pool {
        let model = self.model;
        let normalize = model.encoder.is_none().then(|| self.last_norm(1.0));
        let mut inputs = pooler.pooling.len() * model.hidden;
        let pooled = self.value(Value::Pooled, inputs);
        let mut layers = Vec::new();
        for &(module, layer) in &pooler.dense {
            let weights = self.table(module, [layer.outputs, inputs], std::slice::from_ref(&(0..layer.outputs)));
            layers.push((weights, layer.has_bias.then(|| self.bias(module, layer.outputs)), layer.activation));
            inputs = layer.outputs;
        }
        if !pooler.score_tokens.is_empty() {
            let (head, first_part) = (if model.tied_embeddings { model.embedding } else { HEAD }, self.parts.len());
            let rows = Vec::from_iter(pooler.score_tokens.iter().map(|&token| token..token + 1));
            layers.push((self.table(head, [model.vocab, inputs], &rows), None, Activation::Identity));
            self.parts[first_part..].iter_mut().for_each(|part| part.affine[1] = model.logit_scale);
        }

        let (mut output, mut dense) = (pooled, Vec::new());
        for ((weights, bias, activation), value) in layers.into_iter().zip([Value::Dense, Value::Pooled].iter().cycle())
        {
            let input = std::mem::replace(&mut output, self.value(*value, self.spec(weights).rows));
            dense.push(Dense { weights, bias, activation, input, output });
        }
        Pool { normalize, pooling: pooler.pooling.clone(), dense, output, width: pooler.width(model.hidden) }
    }

    fn last_norm(&mut self, scale: f32) -> Normalize {
        Normalize { update: self.update.take(), norm: Some(self.norm(self.model.norm, scale)) }
    }
}
