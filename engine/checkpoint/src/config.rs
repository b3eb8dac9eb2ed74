//! Reads `config.json`. Whatever would change the model's output is implemented or refused by name.

use std::path::Path;

use plimsoll_plan::{Dtype, ModelShape, Tokens};
use plimsoll_protocol::{Failure, Reason, TokenId};
use serde::Deserialize;
use serde_json::Value;

use crate::files::{CONFIG, GENERATION_CONFIG, invalid, read_json, unsupported};
use crate::rope::Rope;

/// What the engine needs to know of a model, other than its weights and its text.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// Its sizes.
    pub shape: ModelShape,
    /// Added to the mean square in RMSNorm.
    pub norm_epsilon: f32,
    /// The radians that each pair of a head's values turns by, for each position.
    pub rope_frequencies: Vec<f32>,
    /// The tokens that end an answer.
    pub eos_tokens: Vec<TokenId>,
}

/// Read first, since another architecture names its sizes differently.
#[derive(Deserialize)]
struct Kind {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    rope_interleaved: Option<bool>,
    partial_rotary_factor: Option<f64>,
    quantization_config: Option<Value>,
}

/// The defaults are those of transformers' `LlamaConfig`.
#[derive(Deserialize)]
struct Llama {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    tie_word_embeddings: Option<bool>,
    rms_norm_eps: Option<f32>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Deserialize)]
struct Ending {
    eos_token_id: Option<OneOrMany>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

impl ModelConfig {
    /// Reads the config of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let path = folder.join(CONFIG);
        let absent = || Failure::new(Reason::ModelNotFound, format!("{} has no {CONFIG}", folder.display()));
        read_json::<Kind>(&path)?.ok_or_else(absent)?.check().map_err(|problem| unsupported(&path, problem))?;

        let llama: Llama = read_json(&path)?.ok_or_else(absent)?;
        let shape = llama.shape();
        shape.check().map_err(|error| invalid(&path, error))?;
        let norm_epsilon = llama.rms_norm_eps.unwrap_or(1e-6);
        if !(0.0..=1.0).contains(&norm_epsilon) {
            return Err(invalid(&path, format!("rms_norm_eps is {norm_epsilon}, but must be from 0 to 1")));
        }
        let rope = llama.rope_scaling.or(llama.rope_parameters).unwrap_or_default();
        let rope_frequencies = rope.frequencies(llama.rope_theta, shape.head_dim, &path)?;
        Ok(Self { shape, norm_epsilon, rope_frequencies, eos_tokens: eos_tokens(folder, shape.vocab)? })
    }
}

impl Kind {
    fn check(&self) -> Result<(), String> {
        let architecture = self.architectures.iter().flatten().next().map(String::as_str);
        match (self.model_type.as_deref(), architecture) {
            (Some("llama") | None, Some("LlamaForCausalLM")) | (Some("llama"), None) => {}
            (None, None) => return Err("it has neither model_type nor architectures".into()),
            (kind, architecture) => {
                let name = [architecture, kind].into_iter().flatten().collect::<Vec<_>>().join(", ");
                return Err(format!("this architecture ({name}) is not supported: only LlamaForCausalLM is"));
            }
        }
        if let Some(quantization) = &self.quantization_config {
            let method = &quantization["quant_method"];
            return Err(format!("quantization {method} is not supported: use weights in bf16, f16 or f32"));
        }
        if let Some(activation) = self.hidden_act.as_deref().filter(|name| !matches!(*name, "silu" | "swish")) {
            return Err(format!("hidden_act {activation:?} is not supported: only \"silu\" is"));
        }
        let features = [
            ("attention_bias", self.attention_bias),
            ("mlp_bias", self.mlp_bias),
            ("rope_interleaved", self.rope_interleaved),
            ("partial_rotary_factor", self.partial_rotary_factor.map(|factor| factor != 1.0)),
        ];
        match features.into_iter().find(|(_, is_on)| *is_on == Some(true)) {
            Some((name, _)) => Err(format!("{name} is not supported")),
            None => Ok(()),
        }
    }
}

impl Llama {
    fn shape(&self) -> ModelShape {
        ModelShape {
            layers: self.num_hidden_layers,
            hidden: self.hidden_size,
            intermediate: self.intermediate_size,
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim: self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1)),
            vocab: self.vocab_size,
            max_positions: Tokens(self.max_position_embeddings.unwrap_or(2048)),
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
            dtype: match self.dtype.as_deref().or(self.torch_dtype.as_deref()) {
                Some("bfloat16") => Dtype::Bf16,
                Some("float16") => Dtype::F16,
                _ => Dtype::F32,
            },
            qkv_bias: false,
            qk_norm: false,
            quantization_group: None,
        }
    }
}

/// Chat models often name the end of a turn in only one of the two configs.
fn eos_tokens(folder: &Path, vocab: usize) -> Result<Vec<TokenId>, Failure> {
    let mut ids = Vec::new();
    for file in [CONFIG, GENERATION_CONFIG] {
        match read_json::<Ending>(&folder.join(file))?.and_then(|ending| ending.eos_token_id) {
            Some(OneOrMany::One(id)) => ids.push(id),
            Some(OneOrMany::Many(many)) => ids.extend(many),
            None => {}
        }
    }
    ids.sort_unstable();
    ids.dedup();
    Ok(ids.into_iter().filter(|id| (0..vocab as i64).contains(id)).map(|id| id as TokenId).collect())
}
