//! Gemma 4's text: dense, with experts beside the MLP, and the E models, whose layers have inputs of their own and
//! whose last layers cache nothing. The layers that have no window have wider heads.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Family, experts, gemma3, llama, set_windows, sliding_layers};
use crate::config::{Config, ConfigError, within};
use crate::shape::{MAX_HEAD_DIM, MAX_WIDTH, QK_NORM};
use crate::{Ffn, Heads, LayerInputs, Mlp, Model, Moe, Names, Routing, Shared, rope};

pub(super) const GEMMA4_TEXT: Family =
    Family { model_type: "gemma4_text", architecture: "Gemma4ForCausalLM", describe };
pub(super) const GEMMA4: Family =
    Family { model_type: "gemma4", architecture: "Gemma4ForConditionalGeneration", describe };
pub(super) const GEMMA4_UNIFIED_TEXT: Family =
    Family { model_type: "gemma4_unified_text", architecture: "Gemma4UnifiedForCausalLM", describe: unified };
pub(super) const GEMMA4_UNIFIED: Family =
    Family { model_type: "gemma4_unified", architecture: "Gemma4UnifiedForConditionalGeneration", describe: unified };

/// The 12B, whose text is the dense model's.
fn unified(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"sliding_window": 1024, "max_position_embeddings": 262_144}));
    config.set("hidden_size_per_layer_input", 0.into());
    describe(config)
}

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "vocab_size": 262_144, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144, "num_kv_shared_layers": 0,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
    }));
    config.refuse(&["attention_bias"])?;
    config.only("use_bidirectional_attention", &[json!("vision")])?;
    let mut model = llama::without_rope(config, "hidden_activation")?;
    let mut slides = sliding_layers(config, &model, |layer| !(layer + 1).is_multiple_of(6))?;
    slides[model.layers.len() - 1] = false;
    config.require::<usize>("sliding_window")?;
    set_windows(config, &mut model, |layer| slides[layer])?;

    let keys_are_values = config.get("attention_k_eq_v")? == Some(true);
    let local = model.attentions().next().expect("it has a layer").heads;
    let global = global_heads(config, local, keys_are_values, &slides)?;
    let [of_global, of_local] = rope::Parameters::by_layer_type(config)?;
    model.ropes = vec![of_global.plain_for(global.head_dim, &model)?, of_local.plain_for(local.head_dim, &model)?];
    let caching = slides.len().saturating_sub(config.require("num_kv_shared_layers")?);
    if slides.iter().any(|kind| !slides[..caching].contains(kind)) {
        return Err(ConfigError::Invalid("num_kv_shared_layers leaves a layer no earlier one of its type".into()));
    }
    for (layer, (attention, &slides)) in model.attentions_mut().zip(&slides).enumerate() {
        attention.heads = if slides { local } else { global };
        if keys_are_values && !slides {
            attention.qkv = Names::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"]);
        }
        (attention.qk_norm, attention.normalizes_values, attention.caches) = (Some(QK_NORM), true, layer < caching);
        (attention.rope, attention.query_scale) = (slides.into(), (attention.heads.head_dim as f32).sqrt());
    }

    let is_doubled = config.get("use_double_wide_mlp")? == Some(true);
    let moe = (config.get("enable_moe_block")? == Some(true)).then(|| moe(config)).transpose()?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let Some(Ffn::Dense(mut mlp)) = layer.ffn else { unreachable!("it starts as Llama") };
        mlp.intermediate *= 1 + usize::from(is_doubled && index >= caching);
        let norms = [
            "router.scale$",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        ];
        let beside = |moe| Ffn::Experts(Moe { shared: Some(Shared::Normed { mlp, norms }), ..moe });
        (layer.ffn, layer.norms) = (Some(moe.map_or(Ffn::Dense(mlp), beside)), gemma3::NORMS);
        layer.stream_scale = Some("layer_scalar$");
    }
    let logit_cap = config.peek::<f32>("final_logit_softcapping")?.map(|_| config.factor("final_logit_softcapping"));
    let layer_inputs = layer_inputs(config, &model)?;
    Ok(Model {
        embedding_scale: (model.hidden as f32).sqrt(),
        logit_cap: logit_cap.transpose()?,
        layer_inputs,
        ..model
    })
}

/// Google's configs have two keys for them, and transformers saves a map of the layers that differ.
fn global_heads(
    config: &mut Config,
    local: Heads,
    keys_are_values: bool,
    slides: &[bool],
) -> Result<Heads, ConfigError> {
    const KEYS: [&str; 2] = ["global_head_dim", "num_global_key_value_heads"];
    if let Some(layers) = config.peek::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? {
        let own = layers.values().next().cloned().unwrap_or_default();
        let is_full = |layer: &String| layer.parse().is_ok_and(|layer: usize| slides.get(layer) == Some(&false));
        let is_usual = layers.iter().all(|(layer, it)| is_full(layer) && *it == own)
            && (own.is_empty() || layers.len() == slides.iter().filter(|slides| !**slides).count())
            && own.keys().all(|key| ["head_dim", "num_key_value_heads"].contains(&&**key));
        if !is_usual {
            return Err(ConfigError::Unsupported(
                "per_layer_config may only give all full layers the same heads".into(),
            ));
        }
        config.set(KEYS[0], own.get("head_dim").cloned().unwrap_or(local.head_dim.into()));
        config.set(KEYS[1], own.get("num_key_value_heads").cloned().unwrap_or_default());
    }
    let head_dim = within(KEYS[0], config.require(KEYS[0])?, MAX_HEAD_DIM)?;
    let kv_heads = config.get(KEYS[1])?.filter(|_| keys_are_values).unwrap_or(local.kv_heads);
    let problem = format!("{} is {kv_heads}, which does not divide num_attention_heads", KEYS[1]);
    local
        .heads
        .is_multiple_of(kv_heads)
        .then_some(Heads { kv_heads, head_dim, ..local })
        .ok_or(ConfigError::Invalid(problem))
}

fn moe(config: &mut Config) -> Result<Moe, ConfigError> {
    let expert = Mlp {
        intermediate: within("moe_intermediate_size", config.require("moe_intermediate_size")?, MAX_WIDTH)?,
        gate_up: Names::Apart(["experts.{}.gate_proj", "experts.{}.up_proj"]),
        down: "experts.{}.down_proj",
    };
    Ok(Moe {
        stacked: Some(["experts.gate_up_proj$", "experts.down_proj$"]),
        routing: Routing { expert_scales: Some("router.per_expert_scale$"), ..Routing::SOFTMAX },
        ..experts(config, ["num_experts", "top_k_experts"], "router.proj", expert)?
    })
}

fn layer_inputs(config: &mut Config, model: &Model) -> Result<Option<LayerInputs>, ConfigError> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    let Some(width) = config.get::<usize>(WIDTH)?.filter(|&width| width > 0) else { return Ok(None) };
    if !width.is_multiple_of(crate::LANES) || config.get("vocab_size_per_layer_input")? != Some(model.vocab) {
        let problem = format!("{WIDTH} must be a multiple of 16, and vocab_size_per_layer_input must be vocab_size");
        return Err(ConfigError::Unsupported(problem));
    }
    Ok(Some(LayerInputs {
        width: within(WIDTH, width, MAX_WIDTH / model.layers.len())?,
        table: "model.embed_tokens_per_layer",
        projection: ["model.per_layer_model_projection", "model.per_layer_projection_norm"],
        in_layer: ["per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"],
    }))
}
