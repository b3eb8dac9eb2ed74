//! Gemma 3's text, by itself or in the multimodal model. Most layers have a window, and a rotary embedding of their own.

use serde_json::json;

use super::{Family, llama, set_windows, sliding_layers};
use crate::config::{Config, ConfigError, within};
use crate::shape::QK_NORM;
use crate::{MAX_POSITIONS, Model, Norms, rope};

pub(super) const GEMMA3_TEXT: Family =
    Family { model_type: "gemma3_text", architecture: "Gemma3ForCausalLM", describe };
pub(super) const GEMMA3: Family =
    Family { model_type: "gemma3", architecture: "Gemma3ForConditionalGeneration", describe };

pub(super) const NORMS: Norms = Norms {
    before: ["input_layernorm", "pre_feedforward_layernorm"],
    after: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
};

fn describe(config: &mut Config) -> Result<Model, ConfigError> {
    config.default_to(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    config.refuse(&["attention_bias", "use_bidirectional_attention", "final_logit_softcapping"])?;
    let mut model = llama::without_rope(config, "hidden_activation")?;
    let [global, local] = rope::Parameters::by_layer_type(config)?;
    global.give_to(&mut model)?;
    model.ropes.push(local.beside(&model)?);

    let period = within("sliding_window_pattern", config.peek("sliding_window_pattern")?.unwrap_or(6), MAX_POSITIONS)?;
    let slides = sliding_layers(config, &model, |layer| !(layer + 1).is_multiple_of(period))?;
    set_windows(config, &mut model, |layer| slides[layer])?;
    let divisor = config.factor("query_pre_attn_scalar")?;
    for (attention, slides) in model.attentions_mut().zip(slides) {
        attention.qk_norm = Some(QK_NORM);
        attention.rope = slides.into();
        attention.query_scale = (attention.heads.head_dim as f32 / divisor).sqrt();
    }
    model.layers.iter_mut().for_each(|layer| layer.norms = NORMS);
    Ok(Model { embedding_scale: (model.hidden as f32).sqrt(), norm_offset: 1.0, ..model })
}
