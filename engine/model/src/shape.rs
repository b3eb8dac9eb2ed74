//! The sizes of a decoder in Llama's form, which every family starts from.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{ConfigError, within};
use crate::{
    Attention, Dtype, Ffn, Gate, Heads, Layer, Mixer, Mlp, Model, Names, NormalizedConfig, Norms, Rope, Tokens,
};

/// The widest attention head that the kernels keep in their fixed accumulators.
pub const MAX_HEAD_DIM: usize = 576;
/// No context is longer.
pub const MAX_POSITIONS: usize = 1 << 30;
const MAX_HEADS: usize = 1 << 11;
const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const QK_NORM: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

/// As JSON, this is what an engine of interface 2 reports, and what a resource that it inspected has stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ModelShape {
    /// Decoder layers.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width of the MLP.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_dim: usize,
    /// Rows of the embedding table.
    pub vocab: usize,
    /// The longest context that the model supports.
    pub max_positions: Tokens,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// How the checkpoint stores its floats.
    pub dtype: Dtype,
    /// Whether the query, key and value projections add a bias, as Qwen2's do.
    #[serde(default)]
    pub qkv_bias: bool,
    /// Whether each head's query and key go through an RMSNorm, as Qwen3's do.
    #[serde(default)]
    pub qk_norm: bool,
    /// If the layers' matrices are in 4 bits, how many inputs share a scale and a zero point.
    #[serde(default)]
    pub quantization_group: Option<usize>,
}

impl ModelShape {
    /// Refuses sizes that no decoder can have. Fields are named as in `config.json`.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        within("num_hidden_layers", self.layers, MAX_LAYERS)?;
        within("hidden_size", self.hidden, MAX_WIDTH)?;
        within("intermediate_size", self.intermediate, MAX_WIDTH)?;
        within("num_attention_heads", heads, MAX_HEADS)?;
        within("num_key_value_heads", kv_heads, heads)?;
        within("head_dim", head_dim, MAX_HEAD_DIM)?;
        within("vocab_size", self.vocab, MAX_WIDTH)?;
        within("max_position_embeddings", self.max_positions.0, MAX_POSITIONS)?;
        let problem = if !heads.is_multiple_of(kv_heads) {
            format!("num_attention_heads is {heads}, which is not a multiple of num_key_value_heads, {kv_heads}")
        } else if !head_dim.is_multiple_of(2) {
            format!("head_dim is {head_dim}, but rotary embeddings need an even one")
        } else {
            return Ok(());
        };
        Err(ConfigError::Invalid(problem))
    }

    /// The sizes of its attention.
    pub fn attention(&self) -> Heads {
        Heads { heads: self.heads, kv_heads: self.kv_heads, head_dim: self.head_dim }
    }

    /// The decoder of these sizes, with Llama's names and defaults.
    pub fn model(&self) -> Model {
        let attention = Attention {
            heads: self.attention(),
            qkv: Names::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            has_bias: self.qkv_bias,
            qk_norm: self.qk_norm.then_some(QK_NORM),
            norm_spans_heads: false,
            normalizes_values: false,
            sinks: None,
            caches: true,
            has_output_gate: false,
            has_out_bias: false,
            out: "self_attn.o_proj",
            window: None,
            rope: 0,
            query_scale: 1.0,
        };
        let gate_up = Names::Apart(["mlp.gate_proj", "mlp.up_proj"]);
        let layer = Layer {
            mixer: Some(Mixer::Attention(attention)),
            ffn: Some(Ffn::Dense(Mlp { intermediate: self.intermediate, gate_up, down: "mlp.down_proj" })),
            norms: Norms { before: ["input_layernorm", "post_attention_layernorm"], after: None },
            residual_scale: 1.0,
            stream_scale: None,
        };
        Model {
            hidden: self.hidden,
            vocab: self.vocab,
            max_positions: self.max_positions,
            embedding: "model.embed_tokens",
            stack: "model.layers",
            encoder: None,
            pooler: None,
            classifier: Vec::new(),
            modules: Default::default(),
            takes_adapters: false,
            layer_inputs: None,
            norm: "model.norm",
            logit_cap: None,
            formats: Default::default(),
            embedding_scale: 1.0,
            layers: vec![layer; self.layers],
            ropes: vec![Rope::plain(self.head_dim, Rope::USUAL_THETA)],
            gate: Gate::Silu,
            norm_epsilon: 1e-6,
            norm_offset: 0.0,
            tied_embeddings: self.tied_embeddings,
            logit_scale: 1.0,
            dtype: self.dtype,
            int4_group: self.quantization_group,
            stored_quantization: None,
            is_weight_only: false,
            config: self.config(),
        }
    }

    /// A config that is planned as these sizes are.
    pub fn config(&self) -> NormalizedConfig {
        let model_type = if self.qkv_bias {
            "qwen2"
        } else if self.qk_norm {
            "qwen3"
        } else {
            "llama"
        };
        NormalizedConfig::of(json!({
            "model_type": model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.max_positions,
            "tie_word_embeddings": self.tied_embeddings,
            "dtype": match self.dtype { Dtype::Bf16 => "bfloat16", Dtype::F16 => "float16", _ => "float32" },
            "int4_group": self.quantization_group,
        }))
    }
}
