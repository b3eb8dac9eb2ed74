//! Mistral, which is Llama with a sliding window, and Mixtral, which has experts for its MLP.

use serde_json::json;

use super::{Family, experts, llama, set_windows, sliding_layers, with_experts_everywhere};
use crate::config::{Config, ConfigError};
use crate::{Mlp, Model, Moe, Names};

pub(super) const MISTRAL: Family = Family { model_type: "mistral", architecture: "MistralForCausalLM", describe };
pub(super) const MIXTRAL: Family =
    Family { model_type: "mixtral", architecture: "MixtralForCausalLM", describe: mixtral };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}));
    let mut model = llama::decoder(config)?;
    let slides = sliding_layers(config, &model, |_| true)?;
    set_windows(config, &mut model, |layer| slides[layer])?;
    Ok(model)
}

fn mixtral(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let model = describe(config)?;
    Ok(with_experts_everywhere(model, mixtral_experts(config)?))
}

pub(super) fn mixtral_experts(config: &mut Config) -> Result<Moe, ConfigError> {
    let expert = Mlp {
        gate_up: Names::Apart(["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"]),
        down: "block_sparse_moe.experts.{}.w2",
        intermediate: config.require("intermediate_size")?,
    };
    experts(config, ["num_local_experts", "num_experts_per_tok"], "block_sparse_moe.gate", expert)
}
