//! Llama, and the decoder that the other families change.

use super::Family;
use crate::config::{Config, ConfigError};
use crate::{Dtype, Gate, Model, ModelShape, Tokens, rope};

pub(super) const LLAMA: Family = Family { model_type: "llama", architecture: "LlamaForCausalLM", describe };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.refuse(&["attention_bias", "mlp_bias"])?;
    decoder(config)
}

/// With SwiGLU, and one rotary embedding over whole heads.
pub(super) fn decoder(config: &mut Config) -> Result<Model, ConfigError> {
    let mut model = without_rope(config, "hidden_act")?;
    let parameters = rope::Parameters::of_model(config)?;
    if parameters.is_partial() {
        return Err(ConfigError::Unsupported("partial_rotary_factor is not supported".into()));
    }
    parameters.give_to(&mut model)?;
    Ok(model)
}

/// Where a family has no default of its own, it is that of transformers' `LlamaConfig`.
pub(super) fn without_rope(config: &mut Config, activation_key: &str) -> Result<Model, ConfigError> {
    config.refuse(&["rope_interleaved"])?;
    let shape = shape(config)?;
    let gate = match config.peek::<String>(activation_key)?.as_deref() {
        None | Some("silu" | "swish") => Gate::Silu,
        Some("gelu_pytorch_tanh") => Gate::GeluTanh,
        Some("relu2") if activation_key == "mlp_hidden_act" => Gate::Relu2,
        Some(other) => {
            let known = r#"only "silu" and "gelu_pytorch_tanh" are"#;
            return Err(ConfigError::Unsupported(format!("{activation_key} {other:?} is not supported: {known}")));
        }
    };
    Ok(Model { gate, norm_epsilon: epsilon(config, "rms_norm_eps", 1e-6)?, ..shape.model() })
}

pub(super) fn epsilon(config: &Config, key: &str, default: f32) -> Result<f32, ConfigError> {
    match config.peek(key)?.unwrap_or(default) {
        epsilon @ 0.0..=1.0 => Ok(epsilon),
        other => Err(ConfigError::Invalid(format!("{key} is {other}, but must be from 0 to 1"))),
    }
}

pub(super) fn shape(config: &mut Config) -> Result<ModelShape, ConfigError> {
    let (hidden, heads): (usize, usize) = (config.require("hidden_size")?, config.require("num_attention_heads")?);
    let dtype: Option<String> = config.get("dtype")?.map_or_else(|| config.get("torch_dtype"), |it| Ok(Some(it)))?;
    let shape = ModelShape {
        layers: config.require("num_hidden_layers")?,
        hidden,
        intermediate: config.require("intermediate_size")?,
        heads,
        kv_heads: config.get("num_key_value_heads")?.unwrap_or(heads),
        head_dim: config.get("head_dim")?.unwrap_or(hidden / heads.max(1)),
        vocab: config.require("vocab_size")?,
        max_positions: Tokens(config.get("max_position_embeddings")?.unwrap_or(2048)),
        tied_embeddings: config.get("tie_word_embeddings")?.unwrap_or(false),
        dtype: match dtype.as_deref() {
            Some("bfloat16") => Dtype::Bf16,
            Some("float16") => Dtype::F16,
            _ => Dtype::F32,
        },
        qkv_bias: false,
        qk_norm: false,
        quantization_group: None,
    };
    shape.check().map(|()| shape)
}
