//! Reads `config.json`. Whatever would change the model's output is implemented or refused by name.

use std::path::Path;

use plimsoll_plan::{Dtype, ModelShape, Tokens};
use plimsoll_protocol::{Failure, Reason, TokenId};
use serde::Deserialize;
use serde_json::Value;

use crate::family::{Family, Features, Kind, Sliding};
use crate::files::{CONFIG, GENERATION_CONFIG, invalid, parse, read_json, unsupported};
use crate::quantization::Quantization;
use crate::rope::Rope;
use crate::shards::other_format;

/// What the engine needs to know of a model, other than its weights and its text.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// Its sizes.
    pub shape: ModelShape,
    /// Added to the mean square in RMSNorm.
    pub norm_epsilon: f32,
    /// The radians that each pair of a head's values turns by, for each position.
    pub rope_frequencies: Vec<f32>,
    /// What the cosines and sines are multiplied by: 1, but for YaRN.
    pub rope_gain: f32,
    /// For each layer, how many positions a query sees, its own included.
    pub windows: Vec<Tokens>,
    /// The tokens that end an answer.
    pub eos_tokens: Vec<TokenId>,
}

/// Where a family has no default of its own, it is that of transformers' `LlamaConfig`.
#[derive(Deserialize)]
struct Sizes {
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
    /// The window of a layer that has none: no context is longer.
    pub const NO_WINDOW: Tokens = Tokens(1 << 30);

    /// Reads the config of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let path = &folder.join(CONFIG);
        let mut json: Value = read_json(path)?.ok_or_else(|| no_config(folder))?;
        let family = parse::<Kind>(&json, path)?.family().map_err(|problem| unsupported(path, problem))?;
        if let (Value::Object(given), Value::Object(defaults)) = (&mut json, (family.defaults)()) {
            given.retain(|key, _| !family.ignored.contains(&key.as_str()));
            defaults.into_iter().for_each(|(key, default)| _ = given.entry(key).or_insert(default));
        }
        parse::<Features>(&json, path)?.check().map_err(|problem| unsupported(path, problem))?;
        let quantization = Quantization::of(&json, path)?;

        let sizes: Sizes = parse(&json, path)?;
        let mut shape = sizes.shape(&family);
        shape.quantization_group = quantization.map(|quantization| quantization.group_for(&shape));
        shape.check().map_err(|error| invalid(path, error))?;
        let norm_epsilon = sizes.rms_norm_eps.unwrap_or(1e-6);
        if !(0.0..=1.0).contains(&norm_epsilon) {
            return Err(invalid(path, format!("rms_norm_eps is {norm_epsilon}, but must be from 0 to 1")));
        }
        let rope = Rope::of(&json, &shape, path)?;
        Ok(Self {
            shape: ModelShape { max_positions: rope.max_positions.min(Self::NO_WINDOW), ..shape },
            norm_epsilon,
            rope_frequencies: rope.frequencies,
            rope_gain: rope.gain,
            windows: parse::<Sliding>(&json, path)?.windows(shape.layers).map_err(|problem| invalid(path, problem))?,
            eos_tokens: eos_tokens(folder, shape.vocab)?,
        })
    }
}

fn no_config(folder: &Path) -> Failure {
    other_format(folder)
        .unwrap_or_else(|| Failure::new(Reason::ModelNotFound, format!("{} has no {CONFIG}", folder.display())))
}

impl Sizes {
    fn shape(&self, family: &Family) -> ModelShape {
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
            qkv_bias: family.qkv_bias,
            qk_norm: family.qk_norm,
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
