//! A tiny random checkpoint, and what it computes.

use std::collections::BTreeMap;
use std::fs;

use half::bf16;
use plimsoll_checkpoint::Weights;
use plimsoll_model::{Model, ModelShape};
use plimsoll_packed::{PANEL, int8};
use plimsoll_plan::{HostLimit, Planned, Quantization, Sizing, Tokens};
use plimsoll_protocol::{Failure, TokenId};
use plimsoll_scheduler::Backend;
use safetensors::tensor::TensorView;
use serde_json::json;

use super::reference::{add, attend, dot, gated, rms_norm, rotate};
use super::{INT8, RAGGED};
use crate::self_test::values::random;
use crate::{Gpu, Loader, Settings, WarmedUp};

pub(super) struct Checkpoint {
    pub model: Model,
    pub weights: Weights,
    quantize: Option<Quantization>,
    /// Each with its dimensions.
    tensors: BTreeMap<String, (Vec<usize>, Vec<f64>)>,
}

impl Checkpoint {
    pub(super) fn new() -> Self {
        Self::edited(|_| {})
    }

    /// To be rounded as a GPU loads it. What it computes is then that of the rounded weights.
    pub(super) fn in_int8() -> Self {
        let mut model = Self { quantize: INT8, ..Self::new() };
        for (_, (dimensions, values)) in model.tensors.iter_mut().filter(|(name, _)| name.contains("_proj")) {
            for row in values.chunks_mut(dimensions[1]) {
                let mut panel = vec![[0; PANEL]; int8::vectors(row.len())];
                int8::set_output(&mut panel, 0, row, |value| value as f32);
                (0..row.len()).for_each(|input| row[input] = int8::weight(&panel, 0, input).into());
            }
        }
        model
    }

    /// With `edit` applied to the embedding table.
    pub(super) fn edited(edit: impl Fn(&mut [f64])) -> Self {
        let ModelShape { layers, hidden, intermediate, heads, kv_heads, head_dim, vocab, .. } = RAGGED;
        let (query, kv) = (RAGGED.attention().query_width(), RAGGED.attention().kv_width());
        let (rng, mut tensors) = (&mut fastrand::Rng::with_seed(11), BTreeMap::new());
        let mut add = |name: &str, dimensions: &[usize], scale| {
            let mut values = random(rng, dimensions.iter().product(), scale);
            if name == "model.embed_tokens" {
                edit(&mut values);
            }
            tensors.insert(format!("{name}.weight"), (dimensions.to_vec(), values));
        };
        add("model.embed_tokens", &[vocab, hidden], 1.0);
        add("model.norm", &[hidden], 2.0);
        add("lm_head", &[vocab, hidden], 0.25);
        for layer in 0..layers {
            let mut add =
                |part, dimensions: &[usize], scale| add(&format!("model.layers.{layer}.{part}"), dimensions, scale);
            add("input_layernorm", &[hidden], 2.0);
            add("self_attn.q_proj", &[query, hidden], 0.25);
            add("self_attn.k_proj", &[kv, hidden], 0.25);
            add("self_attn.v_proj", &[kv, hidden], 0.25);
            add("self_attn.o_proj", &[hidden, query], 0.125);
            add("post_attention_layernorm", &[hidden], 2.0);
            add("mlp.gate_proj", &[intermediate, hidden], 0.25);
            add("mlp.up_proj", &[intermediate, hidden], 0.25);
            add("mlp.down_proj", &[hidden, intermediate], 0.125);
        }

        let folder = tempfile::tempdir().unwrap();
        let config = json!({
            "model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden, "dtype": "bfloat16",
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "vocab_size": vocab,
            "intermediate_size": intermediate,
        });
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let narrow = |(_, values): &(_, Vec<f64>)| values.iter().map(|&value| bf16::from_f64(value)).collect();
        let stored: Vec<Vec<bf16>> = tensors.values().map(narrow).collect();
        let views = tensors.iter().zip(&stored).map(|((name, (dimensions, _)), stored)| {
            (name, TensorView::new(safetensors::Dtype::BF16, dimensions.clone(), bytemuck::cast_slice(stored)).unwrap())
        });
        fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
        let (model, weights) = plimsoll_checkpoint::open(folder.path(), &Sizing::default()).unwrap();
        Self { model, weights, quantize: None, tensors }
    }

    /// Its steps hold more sample requests than the logits tile, and its cache is small enough to fill.
    pub(super) fn plan(&self, gpu: Option<&Gpu>) -> Planned {
        let (max_step_tokens, kv_tokens) = (Some(Tokens(300)), Some(Tokens(448)));
        let sizing = Sizing {
            max_sequences: Some(12),
            max_step_tokens,
            kv_tokens,
            quantize: self.quantize,
            ..Sizing::default()
        };
        plimsoll_plan::plan_on(&self.model, &sizing, HostLimit::Unknown, gpu.map(Gpu::card)).unwrap()
    }

    pub(super) fn warm_up(&self, gpu: &Gpu, settings: &Settings) -> Result<WarmedUp, Failure> {
        let (Self { model, weights, .. }, Planned { plan, layout, .. }) = (self, &self.plan(Some(gpu)));
        Loader { gpu, model, weights, layout, limits: &plan.limits, settings, keeping: None, on_progress: &mut |_| {} }
            .load()
    }

    /// With no warning, or a broken variant would go unseen behind the plain one.
    pub(super) fn load(&self, gpu: &Gpu, settings: &Settings) -> Result<Box<dyn Backend>, Failure> {
        let warm = self.warm_up(gpu, settings)?;
        assert_eq!(warm.kernels().warnings, [""; 0]);
        warm.allocate_cache(&self.plan(Some(gpu)).layout)
    }

    /// The logits after each of `tokens`.
    pub(super) fn logits(&self, tokens: &[TokenId]) -> Vec<Vec<f64>> {
        let (shape, Model { norm_epsilon, ropes, gate: activation, .. }) = (RAGGED, &self.model);
        let tensor = |name: &str| &self.tensors[&format!("{name}.weight")].1;
        let norm = |name: &str, input: &[f64]| rms_norm(input, tensor(name), *norm_epsilon);
        let project = |name: &str, input: &[f64]| -> Vec<f64> {
            tensor(name).chunks(input.len()).map(|row| dot(row, input)).collect()
        };
        let mut cache = vec![(Vec::new(), Vec::new()); shape.layers];
        let run = |(position, &token): (usize, &TokenId)| {
            let mut residual = tensor("model.embed_tokens")[token as usize * shape.hidden..][..shape.hidden].to_vec();
            for (layer, (keys, values)) in cache.iter_mut().enumerate() {
                let name = |part| format!("model.layers.{layer}.{part}");
                let normed = norm(&name("input_layernorm"), &residual);
                let turned = |part| rotate(&project(&name(part), &normed), position, &ropes[0].frequencies);
                keys.push(turned("self_attn.k_proj"));
                values.push(project(&name("self_attn.v_proj"), &normed));
                let attended = attend(&turned("self_attn.q_proj"), keys, values, shape.head_dim, &[]);
                residual = add(&residual, &project(&name("self_attn.o_proj"), &attended));

                let normed = norm(&name("post_attention_layernorm"), &residual);
                let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|part| project(&name(part), &normed));
                residual = add(&residual, &project(&name("mlp.down_proj"), &gated(*activation, &gate, &up)));
            }
            project("lm_head", &norm("model.norm", &residual))
        };
        tokens.iter().enumerate().map(run).collect()
    }
}
