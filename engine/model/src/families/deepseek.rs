//! DeepSeek-V3 and R1: latent attention, and after a few dense layers, experts that are chosen by groups.

use serde_json::json;

use super::{Family, experts, llama};
use crate::config::{Config, ConfigError, within};
use crate::shape::{MAX_HEAD_DIM, MAX_WIDTH};
use crate::{Ffn, LatentAttention, Mixer, Mlp, Model, Moe, Names, Routing, Shared, rope};

pub(super) const DEEPSEEK_V3: Family =
    Family { model_type: "deepseek_v3", architecture: "DeepseekV3ForCausalLM", describe };

/// A warp's lanes rank them.
const MAX_GROUPS: usize = 32;

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1,
        "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
    }));
    config.refuse(&["attention_bias"])?;
    for (key, only) in
        [("rope_interleave", json!(true)), ("moe_layer_freq", json!(1)), ("scoring_func", json!("sigmoid"))]
    {
        config.only(key, &[only])?;
    }
    // The rotary embedding is for the ends of the heads alone.
    let rope_dim = within("qk_rope_head_dim", config.require("qk_rope_head_dim")?, MAX_HEAD_DIM / 2)?;
    config.set("head_dim", rope_dim.into());
    let mut model = llama::decoder(config)?;
    let latent = LatentAttention {
        heads: config.require("num_attention_heads")?,
        query_rank: within("q_lora_rank", config.require("q_lora_rank")?, MAX_WIDTH)?,
        rank: within("kv_lora_rank", config.require("kv_lora_rank")?, MAX_HEAD_DIM - rope_dim)?,
        nope_dim: within("qk_nope_head_dim", config.require("qk_nope_head_dim")?, MAX_HEAD_DIM)?,
        rope_dim,
        value_dim: within("v_head_dim", config.require("v_head_dim")?, MAX_HEAD_DIM)?,
        query_scale: rope::Parameters::of_model(config)?.gain_of_all_dimensions().powi(2),
    };
    if [latent.rank, latent.nope_dim, rope_dim, latent.value_dim].iter().any(|dim| !dim.is_multiple_of(crate::LANES)) {
        return Err(ConfigError::Unsupported("kv_lora_rank and the heads' widths must be multiples of 16".into()));
    }

    let intermediate = within("moe_intermediate_size", config.require("moe_intermediate_size")?, MAX_WIDTH)?;
    let gate_up = Names::Apart(["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"]);
    let expert = Mlp { intermediate, gate_up, down: "mlp.experts.{}.down_proj" };
    let gate_up = Names::Apart(["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"]);
    let mlp = Mlp { intermediate, gate_up, down: "mlp.shared_experts.down_proj" };
    let shared = match within("n_shared_experts", config.require("n_shared_experts")?, MAX_GROUPS)? {
        1 => Shared::Expert { mlp, gate: None },
        several => Shared::Beside { mlp: Mlp { intermediate: several * intermediate, ..mlp }, gate: None },
    };
    let moe =
        Moe { shared: Some(shared), ..routed(config, ["mlp.gate", "mlp.gate.e_score_correction_bias$"], expert)? };
    let dense: usize = config.require("first_k_dense_replace")?;
    model.layers.iter_mut().for_each(|layer| layer.mixer = Some(Mixer::Latent(latent)));
    model.layers.iter_mut().skip(dense).for_each(|layer| layer.ffn = Some(Ffn::Experts(moe)));
    Ok(model)
}

/// As many of `expert` as the config says, under DeepSeek's `router` and its `bias`.
pub(super) fn routed(config: &mut Config, [router, bias]: [&'static str; 2], expert: Mlp) -> Result<Moe, ConfigError> {
    let moe = experts(config, ["n_routed_experts", "num_experts_per_tok"], router, expert)?;
    let groups = within("n_group", config.require("n_group")?, MAX_GROUPS.min(moe.count.div_ceil(2)))?;
    let chosen = within("topk_group", config.require("topk_group")?, groups)?;
    if !moe.count.is_multiple_of(groups) || moe.count / groups * chosen < moe.top_k {
        let problem =
            "n_group must divide n_routed_experts, and topk_group groups must have num_experts_per_tok experts";
        return Err(ConfigError::Invalid(problem.into()));
    }
    let routing = Routing {
        is_sigmoid: true,
        renormalizes: config.peek("norm_topk_prob")?.unwrap_or(true),
        scale: config.factor("routed_scaling_factor")?,
        groups: (groups, chosen),
        choice_bias: Some(bias),
        ..Routing::SOFTMAX
    };
    Ok(Moe { routing, ..moe })
}
