//! Qwen3.5 and its successors, dense and with experts, and Qwen3-Next. Most layers are gated DeltaNet.

use serde_json::json;

use super::{Family, LayerType, layers_of, linear_heads, llama, qwen};
use crate::config::{Config, ConfigError, within};
use crate::shape::{MAX_WIDTH, QK_NORM};
use crate::{LinearAttention, LinearInputs, LinearRule, MAX_POSITIONS, Mixer, Mlp, Model, Names, Shared, rope};

pub(super) const QWEN3_5: Family =
    Family { model_type: "qwen3_5", architecture: "Qwen3_5ForConditionalGeneration", describe: dense };
pub(super) const QWEN3_5_TEXT: Family =
    Family { model_type: "qwen3_5_text", architecture: "Qwen3_5ForCausalLM", describe: dense };
pub(super) const QWEN3_5_MOE: Family =
    Family { model_type: "qwen3_5_moe", architecture: "Qwen3_5MoeForConditionalGeneration", describe: moe };
pub(super) const QWEN3_5_MOE_TEXT: Family =
    Family { model_type: "qwen3_5_moe_text", architecture: "Qwen3_5MoeForCausalLM", describe: moe };
pub(super) const QWEN3_NEXT: Family =
    Family { model_type: "qwen3_next", architecture: "Qwen3NextForCausalLM", describe: next };

const SIZES: [&str; 5] = [
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
];
const APART: LinearInputs = LinearInputs::Apart {
    qkv: "linear_attn.in_proj_qkv",
    z: "linear_attn.in_proj_z",
    gates: ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
};

fn dense(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"num_key_value_heads": 4}));
    hybrid(config, APART)
}

fn moe(config: &mut Config) -> Result<Model, ConfigError> {
    // No layer is dense, so its configs have no such width.
    config.default_to(json!({"num_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 512}));
    with_experts(config, APART, true)
}

fn next(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({"num_experts": 512, "num_experts_per_tok": 10}));
    let inputs = LinearInputs::ByKeyHead { qkvz: "linear_attn.in_proj_qkvz", gates: "linear_attn.in_proj_ba" };
    with_experts(config, inputs, config.peek("norm_topk_prob")?.unwrap_or(true))
}

fn with_experts(config: &mut Config, inputs: LinearInputs, renormalizes: bool) -> Result<Model, ConfigError> {
    const WIDTHS: [&str; 2] = ["shared_expert_intermediate_size", "moe_intermediate_size"];
    config.default_to(json!({"num_key_value_heads": 2, WIDTHS[0]: 512, WIDTHS[1]: 512}));
    let model = hybrid(config, inputs)?;
    let intermediate = within(WIDTHS[0], config.require(WIDTHS[0])?, MAX_WIDTH)?;
    let gate_up = Names::Apart(["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"]);
    let mlp = Mlp { intermediate, gate_up, down: "mlp.shared_expert.down_proj" };
    let shared = Shared::Expert { mlp, gate: Some("mlp.shared_expert_gate") };
    let shared = if intermediate == config.require::<usize>(WIDTHS[1])? { shared } else { shared.apart() };
    qwen::with_experts(config, model, renormalizes, Some(shared))
}

/// For text, all three axes of its rotary embedding have one position, which makes it the ordinary one.
fn hybrid(config: &mut Config, inputs: LinearInputs) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    }));
    config.refuse(&["attention_bias"])?;
    config.only("attn_output_gate", &[json!(true)])?;
    for activation in ["hidden_act", "output_gate_type"] {
        config.only(activation, &[json!("silu"), json!("swish")])?;
    }
    let mut model = llama::without_rope(config, "hidden_act")?;
    rope::Parameters::of_model(config)?.give_to(&mut model)?;
    model.attentions_mut().for_each(|it| (it.qk_norm, it.has_output_gate) = (Some(QK_NORM), true));

    let delta = LinearAttention {
        heads: linear_heads(config, LinearRule::GatedDelta, SIZES)?,
        inputs,
        convolution: "linear_attn.conv1d",
        decay: ["linear_attn.A_log$", "linear_attn.dt_bias$"],
        norm: "linear_attn.norm",
        out: "linear_attn.out_proj",
    };
    let every = within("full_attention_interval", config.require("full_attention_interval")?, MAX_POSITIONS)?;
    let is_linear = layers_of(config, &model, LayerType::LinearAttention, |layer| !(layer + 1).is_multiple_of(every))?;
    if is_linear.iter().all(|&it| it) {
        return Err(ConfigError::Unsupported("layer_types with no full_attention is not supported".into()));
    }
    model
        .layers
        .iter_mut()
        .zip(is_linear)
        .filter(|(_, it)| *it)
        .for_each(|(it, _)| it.mixer = Some(Mixer::Linear(delta)));
    Ok(Model { norm_offset: 1.0, ..model })
}
