//! Qwen2, which biases its heads, and Qwen3, which normalises them: dense, with experts, and as the text of Qwen3-VL.

use serde_json::json;

use super::{Family, classifier, experts, llama, set_windows, sliding_layers};
use crate::config::{Config, ConfigError, within};
use crate::shape::{MAX_WIDTH, QK_NORM};
use crate::{Ffn, Mlp, Model, Moe, Names, Routing, Shared};

pub(super) const QWEN2: Family = Family { model_type: "qwen2", architecture: "Qwen2ForCausalLM", describe: qwen2 };
pub(super) const QWEN3: Family = Family { model_type: "qwen3", architecture: "Qwen3ForCausalLM", describe: qwen3 };
pub(super) const QWEN3_MOE: Family =
    Family { model_type: "qwen3_moe", architecture: "Qwen3MoeForCausalLM", describe: qwen3_moe };
pub(super) const QWEN3_VL: Family =
    Family { model_type: "qwen3_vl", architecture: "Qwen3VLForConditionalGeneration", describe: qwen3_vl };

fn decoder(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
    }));
    let mut model = llama::decoder(config)?;
    // In spite of its name, the first layer that has a window.
    let first: usize = config.peek("max_window_layers")?.unwrap_or(0);
    let slides = sliding_layers(config, &model, |layer| layer >= first)?;
    if config.get("use_sliding_window")? == Some(true) {
        set_windows(config, &mut model, |layer| slides[layer])?;
    }
    Ok(model)
}

fn qwen2(config: &mut Config) -> Result<Model, ConfigError> {
    let mut model = decoder(config)?;
    model.attentions_mut().for_each(|attention| attention.has_bias = true);
    Ok(model)
}

fn qwen3(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"head_dim": 128}));
    config.refuse(&["attention_bias"])?;
    let mut model = decoder(config)?;
    model.attentions_mut().for_each(|attention| attention.qk_norm = Some(QK_NORM));
    Ok(Model { classifier: classifier(config, model.hidden, &["score"], false)?, ..model })
}

/// For text, all three axes of its rotary embedding have one position, which makes it the ordinary one.
fn qwen3_vl(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"max_position_embeddings": 128_000, "rope_theta": 5e5}));
    qwen3(config)
}

fn qwen3_moe(config: &mut Config) -> Result<Model, ConfigError> {
    // transformers saves it under the one name, and Qwen under the other.
    let count = config.peek::<usize>("num_local_experts")?.unwrap_or(128);
    config.default_to(json!({
        "num_key_value_heads": 4, "head_dim": null,
        "num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }));
    let mut model = qwen3(config)?;
    if config.peek("use_sliding_window")? == Some(true) {
        set_windows(config, &mut model, |_| true)?;
    }
    let renormalizes = config.peek("norm_topk_prob")?.unwrap_or(false);
    with_experts(config, model, renormalizes, None)
}

/// With experts in every layer that the config does not keep dense.
pub(super) fn with_experts(
    config: &mut Config,
    mut model: Model,
    renormalizes: bool,
    shared: Option<Shared>,
) -> Result<Model, ConfigError> {
    config.default_to(json!({"decoder_sparse_step": 1}));
    let expert = Mlp {
        intermediate: within("moe_intermediate_size", config.require("moe_intermediate_size")?, MAX_WIDTH)?,
        gate_up: Names::Apart(["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"]),
        down: "mlp.experts.{}.down_proj",
    };
    let moe = Moe {
        stacked: Some(["mlp.experts.gate_up_proj$", "mlp.experts.down_proj$"]),
        routing: Routing { renormalizes, ..Routing::SOFTMAX },
        shared,
        ..experts(config, ["num_experts", "num_experts_per_tok"], "mlp.gate", expert)?
    };
    let dense: Vec<usize> = config.get("mlp_only_layers")?.unwrap_or_default();
    let every = within("decoder_sparse_step", config.require("decoder_sparse_step")?, MAX_WIDTH)?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if !dense.contains(&index) && (index + 1).is_multiple_of(every) {
            layer.ffn = Some(Ffn::Experts(moe));
        }
    }
    Ok(model)
}
