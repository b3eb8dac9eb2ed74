//! The families of decoders that are served. They differ only in the data here.

use plimsoll_plan::Tokens;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ModelConfig;

pub(crate) struct Family {
    model_type: &'static str,
    architecture: &'static str,
    pub qkv_bias: bool,
    pub qk_norm: bool,
    /// What its config class in transformers has for the keys that a file leaves out.
    pub defaults: fn() -> Value,
    /// Keys that mean something to another family, and that its model takes no notice of.
    pub ignored: &'static [&'static str],
}

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    qkv_bias: false,
    qk_norm: false,
    defaults: || json!({}),
    ignored: &["sliding_window", "layer_types"],
};

const MISTRAL: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    defaults: || json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}),
    ignored: &["attention_bias", "mlp_bias", "use_sliding_window", "max_window_layers"],
    ..LLAMA
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    qkv_bias: true,
    qk_norm: false,
    defaults: || {
        json!({
            "num_key_value_heads": 32, "max_position_embeddings": 32_768,
            "sliding_window": 4096, "use_sliding_window": false, "max_window_layers": 28,
        })
    },
    ignored: &["attention_bias", "mlp_bias"],
};

const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    qkv_bias: false,
    qk_norm: true,
    defaults: || {
        let mut defaults = (QWEN2.defaults)();
        defaults["head_dim"] = json!(128);
        defaults
    },
    ignored: &["mlp_bias"],
};

const FAMILIES: [Family; 4] = [LLAMA, MISTRAL, QWEN2, QWEN3];

/// Read first, since another architecture names its sizes differently.
#[derive(Deserialize)]
pub(crate) struct Kind {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
}

impl Kind {
    pub(crate) fn family(&self) -> Result<Family, String> {
        let (model_type, architecture) = (self.model_type.as_deref(), self.architectures.iter().flatten().next());
        let given: Vec<&str> = [architecture.map(String::as_str), model_type].into_iter().flatten().collect();
        if given.is_empty() {
            return Err("it has neither model_type nor architectures".into());
        }
        let is_it = |family: &Family| {
            model_type.is_none_or(|name| name == family.model_type)
                && architecture.is_none_or(|name| name == family.architecture)
        };
        FAMILIES.into_iter().find(is_it).ok_or_else(|| {
            let known = FAMILIES.map(|family| family.architecture).join(", ");
            format!("this architecture ({}) is not supported: only {known} are", given.join(", "))
        })
    }
}

/// What would make a layer another than the one that is implemented.
#[derive(Deserialize)]
pub(crate) struct Features {
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    rope_interleaved: Option<bool>,
    partial_rotary_factor: Option<f64>,
}

impl Features {
    pub(crate) fn check(&self) -> Result<(), String> {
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

/// Which layers attend only to the latest positions.
#[derive(Deserialize)]
pub(crate) struct Sliding {
    sliding_window: Option<usize>,
    /// Where a family has no such switch, the window is on.
    #[serde(default = "on")]
    use_sliding_window: Option<bool>,
    /// In spite of its name, the first layer that has a window.
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

fn on() -> Option<bool> {
    Some(true)
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Sliding {
    pub(crate) fn windows(&self, layers: usize) -> Result<Vec<Tokens>, String> {
        let window = match self.sliding_window.filter(|_| self.use_sliding_window == Some(true)) {
            Some(0) => return Err("sliding_window is 0, but must be 1 or more, or null".into()),
            Some(window) => Tokens(window).min(ModelConfig::NO_WINDOW),
            None => ModelConfig::NO_WINDOW,
        };
        if let Some(listed) = self.layer_types.as_ref().map(Vec::len).filter(|&listed| listed != layers) {
            return Err(format!("layer_types has {listed} entries, but num_hidden_layers is {layers}"));
        }
        let slides = |layer: usize| match &self.layer_types {
            Some(types) => types[layer] == LayerType::SlidingAttention,
            None => layer >= self.max_window_layers.unwrap_or(0),
        };
        Ok((0..layers).map(|layer| if slides(layer) { window } else { ModelConfig::NO_WINDOW }).collect())
    }
}
