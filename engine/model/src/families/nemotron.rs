//! Nemotron-H, in which a layer is only one of Mamba-2, attention with no rotary embedding, an MLP, or experts.

use serde_json::{Value, json};

use super::{Family, deepseek, linear_heads, llama};
use crate::config::{Config, ConfigError, within};
use crate::shape::MAX_WIDTH;
use crate::{
    Attention, Ffn, Layer, LinearAttention, LinearInputs, LinearRule, Mixer, Mlp, Model, Moe, Names, Norms, Shared,
};

pub(super) const NEMOTRON_H: Family =
    Family { model_type: "nemotron_h", architecture: "NemotronHForCausalLM", describe };

const PATTERN: &str = "hybrid_override_pattern";

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    let pattern = pattern(config)?;
    config.set("num_hidden_layers", pattern.len().into());
    config.set("rms_norm_eps", config.peek("layer_norm_epsilon")?.unwrap_or(json!(1e-5)));
    config.default_to(json!({
        "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 4096, "mlp_hidden_act": "relu2",
        "n_groups": 8, "mamba_num_heads": 128, "ssm_state_size": 128, "mamba_head_dim": 64, "conv_kernel": 4,
        "n_group": 1, "topk_group": 1,
    }));
    config.refuse(&["attention_bias", "mlp_bias", "use_bias", "sliding_window"])?;
    for (key, only) in
        [("mlp_hidden_act", json!("relu2")), ("mamba_hidden_act", json!("silu")), ("use_conv_bias", json!(true))]
    {
        config.only(key, &[only])?;
    }
    // Infinity is no number in JSON.
    if config
        .peek::<[Value; 2]>("time_step_limit")?
        .is_some_and(|[least, most]| least.as_f64() != Some(0.0) || most.as_f64().is_some_and(|most| most < 1e30))
    {
        return Err(ConfigError::Unsupported("time_step_limit is supported only from 0 to infinity".into()));
    }
    let mut model = llama::without_rope(config, "mlp_hidden_act")?;
    model.ropes[0].frequencies.fill(0.0);

    let qkv = Names::Apart(["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"]);
    let attention = Attention { qkv, out: "mixer.o_proj", ..*model.attentions().next().expect("it has a layer") };
    let mamba = LinearAttention {
        heads: linear_heads(
            config,
            LinearRule::Mamba2,
            ["n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"],
        )?,
        inputs: LinearInputs::Mamba { all: "mixer.in_proj", skip: "mixer.D$" },
        convolution: "mixer.conv1d",
        decay: ["mixer.A_log$", "mixer.dt_bias$"],
        norm: "mixer.norm",
        out: "mixer.out_proj",
    };
    let dense = mlp(config, "intermediate_size", ["mixer.up_proj", "mixer.down_proj"])?;
    let experts = pattern.contains('E').then(|| moe(config, model.hidden)).transpose()?;
    for (layer, letter) in model.layers.iter_mut().zip(pattern.chars()) {
        let (mixer, ffn) = match letter {
            'M' => (Some(Mixer::Linear(mamba)), None),
            '*' => (Some(Mixer::Attention(attention)), None),
            '-' => (None, Some(Ffn::Dense(dense))),
            _ => (None, experts.map(Ffn::Experts)),
        };
        *layer = Layer { mixer, ffn, norms: Norms { before: ["norm"; 2], after: None }, ..*layer };
    }
    Ok(Model { embedding: "model.embeddings", norm: "model.norm_f", ..model })
}

/// A letter for each layer. transformers saves a list of names in its place.
fn pattern(config: &mut Config) -> Result<String, ConfigError> {
    let letter = |name: String| match &*name {
        "mamba" | "linear_attention" => 'M',
        "attention" | "full_attention" => '*',
        "mlp" => '-',
        "moe" => 'E',
        _ => '?',
    };
    if let Some(names) = config.peek::<Vec<String>>("layers_block_type")? {
        config.set(PATTERN, names.into_iter().map(letter).collect::<String>().into());
    }
    let pattern: String = config.require(PATTERN)?;
    let problem = format!("the layers {pattern:?} are not supported: only M, *, - and E are, with at least one *");
    let is_known = pattern.contains('*') && pattern.chars().all(|letter| "M*-E".contains(letter));
    is_known.then_some(pattern).ok_or(ConfigError::Unsupported(problem))
}

fn mlp(config: &mut Config, width: &str, [up, down]: [&'static str; 2]) -> Result<Mlp, ConfigError> {
    Ok(Mlp { intermediate: within(width, config.require(width)?, MAX_WIDTH)?, gate_up: Names::Fused(up), down })
}

fn moe(config: &mut Config, hidden: usize) -> Result<Moe, ConfigError> {
    let expert = mlp(config, "moe_intermediate_size", ["mixer.experts.{}.up_proj", "mixer.experts.{}.down_proj"])?;
    let shared = ["mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj"];
    let latent = config.get("moe_latent_size")?.map(|width| within("moe_latent_size", width, hidden)).transpose()?;
    Ok(Moe {
        shared: Some(Shared::Beside { mlp: mlp(config, "moe_shared_expert_intermediate_size", shared)?, gate: None }),
        latent: latent.map(|width| (width, ["mixer.fc1_latent_proj", "mixer.fc2_latent_proj"])),
        ..deepseek::routed(config, ["mixer.gate", "mixer.gate.e_score_correction_bias$"], expert)?
    })
}
