//! Phi-3 and Phi-4: Llama with fused tensors, and a rotary embedding that may cover only part of a head.

use serde_json::json;

use super::{Family, llama, set_windows};
use crate::config::{Config, ConfigError};
use crate::{Ffn, Model, Names, rope};

pub(super) const PHI3: Family = Family { model_type: "phi3", architecture: "Phi3ForCausalLM", describe };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut model = llama::without_rope(config, "hidden_act")?;
    rope::Parameters::of_model(config)?.with_alias("yarn", "longrope").give_to(&mut model)?;
    set_windows(config, &mut model, |_| true)?;
    model.attentions_mut().for_each(|attention| attention.qkv = Names::Fused("self_attn.qkv_proj"));
    for layer in &mut model.layers {
        if let Some(Ffn::Dense(mlp)) = &mut layer.ffn {
            mlp.gate_up = Names::Fused("mlp.gate_up_proj");
        }
    }
    Ok(model)
}
