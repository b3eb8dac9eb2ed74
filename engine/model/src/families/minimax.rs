//! MiniMax-M2: Mixtral's experts under a sigmoid router, and a norm over all the query heads and one over all the keys.

use serde_json::json;

use super::{Family, llama, mistral, with_experts_everywhere};
use crate::config::{Config, ConfigError};
use crate::shape::QK_NORM;
use crate::{Model, Moe, Routing, rope};

pub(super) const MINIMAX_M2: Family =
    Family { model_type: "minimax_m2", architecture: "MiniMaxM2ForCausalLM", describe };

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 196_608, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8,
    }));
    let turning = config.peek::<f64>("rotary_dim")?.zip(config.peek::<f64>("head_dim")?);
    config.default_to(json!({"partial_rotary_factor": turning.map(|(turning, all)| turning / all)}));
    config.only("qk_norm_type", &[json!("per_layer")])?;
    config.only("scoring_func", &[json!("sigmoid")])?;
    config.only("shared_intermediate_size", &[json!(0)])?;
    let mut model = llama::without_rope(config, "hidden_act")?;
    rope::Parameters::of_model(config)?.give_to(&mut model)?;
    model.attentions_mut().for_each(|it| (it.qk_norm, it.norm_spans_heads) = (Some(QK_NORM), true));
    let choice_bias = Some("block_sparse_moe.e_score_correction_bias$");
    let routing = Routing { is_sigmoid: true, choice_bias, ..Routing::SOFTMAX };
    Ok(with_experts_everywhere(model, Moe { routing, ..mistral::mixtral_experts(config)? }))
}
