//! The encoders: BERT, and RoBERTa and XLM-RoBERTa, whose positions start after the padding token's id.

use serde_json::json;

use super::{Family, classifier, llama};
use crate::config::{Config, ConfigError, within};
use crate::shape::MAX_WIDTH;
use crate::{Activation, Encoder, Ffn, Mlp, Model, Names, Norms, Tokens};

pub(super) const BERT: Family = Family { model_type: "bert", architecture: "BertModel", describe: bert };
pub(super) const ROBERTA: Family = Family { model_type: "roberta", architecture: "RobertaModel", describe: roberta };
pub(super) const XLM_ROBERTA: Family =
    Family { model_type: "xlm-roberta", architecture: "XLMRobertaModel", describe: roberta };

fn bert(config: &mut Config) -> Result<Model, ConfigError> {
    encoder(config, 0, &["pooler.dense", "classifier"])
}

fn roberta(config: &mut Config) -> Result<Model, ConfigError> {
    let padding: usize = config.peek("pad_token_id")?.unwrap_or(1);
    encoder(config, padding.saturating_add(1), &["classifier.dense", "classifier.out_proj"])
}

fn encoder(config: &mut Config, first_position: usize, head: &[&'static str]) -> Result<Model, ConfigError> {
    config.default_to(json!({"max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu"}));
    config.refuse(&["is_decoder", "add_cross_attention"])?;
    config.only("position_embedding_type", &["absolute".into()])?;
    let activation = match config.peek::<String>("hidden_act")?.as_deref() {
        None | Some("gelu") => Activation::Gelu,
        Some("gelu_new" | "gelu_pytorch_tanh") => Activation::GeluTanh,
        Some("relu") => Activation::Relu,
        Some(other) => {
            let known = r#"only "gelu", "gelu_new" and "relu" are"#;
            return Err(ConfigError::Unsupported(format!("hidden_act {other:?} is not supported: {known}")));
        }
    };
    let shape = llama::shape(config)?;
    // A normalised config has the longest input where a checkpoint's has the rows of this table.
    config.default_to(json!({"position_embeddings": shape.max_positions, "first_position": first_position}));
    let positions = within("max_position_embeddings", config.require("position_embeddings")?, MAX_WIDTH)?;
    let first_position: usize = config.require("first_position")?;
    let longest =
        within("max_position_embeddings, less the padding", positions.saturating_sub(first_position), MAX_WIDTH)?;
    let token_types = within("type_vocab_size", config.require("type_vocab_size")?, MAX_WIDTH)?;

    let mut model = shape.model();
    for attention in model.attentions() {
        within("the width of an attention head", attention.heads.head_dim, Encoder::MAX_HEAD_DIM)?;
    }
    for attention in model.attentions_mut() {
        attention.qkv = Names::Apart(["attention.self.query", "attention.self.key", "attention.self.value"]);
        attention.out = "attention.output.dense";
    }
    let mlp =
        Mlp { intermediate: shape.intermediate, gate_up: Names::Fused("intermediate.dense"), down: "output.dense" };
    for layer in &mut model.layers {
        layer.ffn = Some(Ffn::Dense(mlp));
        layer.norms = Norms { before: [""; 2], after: Some(["attention.output.LayerNorm", "output.LayerNorm"]) };
    }
    let tables = ["embeddings.position_embeddings", "embeddings.token_type_embeddings"];
    Ok(Model {
        encoder: Some(Encoder { tables, positions, first_position, token_types, activation }),
        classifier: classifier(config, shape.hidden, head, true)?,
        stack: "encoder.layer",
        embedding: "embeddings.word_embeddings",
        norm: "embeddings.LayerNorm",
        norm_epsilon: llama::epsilon(config, "layer_norm_eps", 1e-12)?,
        max_positions: Tokens(longest),
        ropes: Vec::new(),
        tied_embeddings: false,
        ..model
    })
}
