//! gpt-oss: attention with sinks and a short window in every other layer, and experts with biases everywhere.

use serde_json::json;

use super::{Family, experts, llama, set_windows, sliding_layers, with_experts_everywhere};
use crate::config::{Config, ConfigError};
use crate::{Gate, Mlp, Model, Moe, Names, Routing};

pub(super) const GPT_OSS: Family = Family { model_type: "gpt_oss", architecture: "GptOssForCausalLM", describe };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "num_local_experts": 128, "num_experts_per_tok": 4,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
        // OpenAI's configs name none.
        "torch_dtype": "bfloat16",
    }));
    config.only("attention_bias", &[json!(true)])?;
    config.only("swiglu_limit", &[json!(7), json!(7.0)])?;
    config.only("swiglu_alpha", &[json!(1.702)])?;
    let mut model = llama::decoder(config)?;
    let slides = sliding_layers(config, &model, |layer| layer.is_multiple_of(2))?;
    set_windows(config, &mut model, |layer| slides[layer])?;
    for attention in model.attentions_mut() {
        (attention.has_bias, attention.has_out_bias, attention.sinks) = (true, true, Some("self_attn.sinks$"));
    }
    let expert = Mlp {
        intermediate: config.require("intermediate_size")?,
        gate_up: Names::Interleaved("mlp.experts.gate_up_proj$"),
        down: "mlp.experts.down_proj$",
    };
    let moe = Moe {
        is_transposed: true,
        biases: Some(["mlp.experts.gate_up_proj_bias$", "mlp.experts.down_proj_bias$"]),
        routing: Routing { logit_bias: Some("mlp.router.bias$"), ..Routing::SOFTMAX },
        ..experts(config, ["num_local_experts", "num_experts_per_tok"], "mlp.router", expert)?
    };
    Ok(Model { gate: Gate::ClampedSwiglu, ..with_experts_everywhere(model, moe) })
}
