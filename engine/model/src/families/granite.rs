//! Granite, which is Llama with four multipliers, dense and with experts.

use super::{Family, experts, llama, with_experts_everywhere};
use crate::config::{Config, ConfigError};
use crate::{Mlp, Model, Names};

pub(super) const GRANITE: Family = Family { model_type: "granite", architecture: "GraniteForCausalLM", describe };
pub(super) const GRANITE_MOE: Family =
    Family { model_type: "granitemoe", architecture: "GraniteMoeForCausalLM", describe: with_experts };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.refuse(&["attention_bias", "mlp_bias"])?;
    let mut model = llama::decoder(config)?;
    // It takes a buffer, so the plan depends on it.
    config.get::<f32>("residual_multiplier")?;
    let (of_scores, of_outputs) = (config.factor("attention_multiplier")?, config.factor("residual_multiplier")?);
    model.attentions_mut().for_each(|it| it.query_scale = of_scores * (it.heads.head_dim as f32).sqrt());
    model.layers.iter_mut().for_each(|layer| layer.residual_scale = of_outputs);
    let (embedding_scale, logit_scale) =
        (config.factor("embedding_multiplier")?, config.factor("logits_scaling")?.recip());
    Ok(Model { embedding_scale, logit_scale, ..model })
}

fn with_experts(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(serde_json::json!({"num_local_experts": 8, "num_experts_per_tok": 2}));
    let model = describe(config)?;
    let expert = Mlp {
        gate_up: Names::Fused("block_sparse_moe.input_linear"),
        down: "block_sparse_moe.output_linear",
        intermediate: config.require("intermediate_size")?,
    };
    Ok(with_experts_everywhere(
        model,
        experts(config, ["num_local_experts", "num_experts_per_tok"], "block_sparse_moe.router.layer", expert)?,
    ))
}
