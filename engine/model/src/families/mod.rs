//! The families that are served, a file for each, and the parts of a config that several of them share.

mod bert;
mod deepseek;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod minimax;
mod mistral;
mod nemotron;
mod phi3;
mod qwen;
mod qwen3_5;

use serde::{Deserialize, Serialize};

use crate::config::{Config, ConfigError, within};
use crate::{
    Activation, DenseLayer, Ffn, LinearHeads, LinearRule, MAX_HEAD_DIM, MAX_POSITIONS, Mlp, Model, Moe, Routing, Tokens,
};

/// A thread block counts each expert's tokens, with a thread for each, and one for a shared expert.
const MAX_EXPERTS: usize = 1023;
/// A warp's lanes hold a token's choices.
const MAX_TOP_K: usize = 32;
const MAX_LINEAR_HEADS: usize = 1024;
const MAX_TAPS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Family {
    pub model_type: &'static str,
    architecture: &'static str,
    pub describe: fn(&mut Config) -> Result<Model, ConfigError>,
}

const FAMILIES: [Family; 28] = [
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen::QWEN3_VL,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_TEXT,
    qwen3_5::QWEN3_5_MOE,
    qwen3_5::QWEN3_5_MOE_TEXT,
    qwen3_5::QWEN3_NEXT,
    gemma3::GEMMA3_TEXT,
    gemma3::GEMMA3,
    gemma4::GEMMA4_TEXT,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED_TEXT,
    gemma4::GEMMA4_UNIFIED,
    gpt_oss::GPT_OSS,
    nemotron::NEMOTRON_H,
    minimax::MINIMAX_M2,
    deepseek::DEEPSEEK_V3,
    granite::GRANITE,
    granite::GRANITE_MOE,
    phi3::PHI3,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
];

const CLASSIFIER: &str = "ForSequenceClassification";

impl Family {
    /// Embedders and rerankers come with other heads, or with none.
    fn has_architecture(&self, name: &str) -> bool {
        let (stem, heads): (_, &[_]) = match self.architecture.strip_suffix("Model") {
            Some(stem) => (stem, &["ForMaskedLM", "ForPreTraining", CLASSIFIER]),
            None if self.model_type == qwen::QWEN3.model_type => ("Qwen3", &["Model", CLASSIFIER]),
            None => ("", &[]),
        };
        name == self.architecture || name.strip_prefix(stem).is_some_and(|head| heads.contains(&head))
    }
}

/// The layers of a classifier with these `modules`, if the checkpoint has one. All but the last end in tanh.
fn classifier(
    config: &mut Config,
    hidden: usize,
    modules: &[&'static str],
    has_bias: bool,
) -> Result<Vec<(&'static str, DenseLayer)>, ConfigError> {
    const KEPT: &str = "classifier_labels";
    if config.architecture()?.is_some_and(|name| name.ends_with(CLASSIFIER)) {
        let listed = config.peek::<serde_json::Map<_, _>>("id2label")?.map(|labels| labels.len());
        config.set(KEPT, listed.or(config.peek("num_labels")?).unwrap_or(2).into());
    }
    let Some(labels) = config.get(KEPT)? else { return Ok(Vec::new()) };
    let layer = |(index, &module)| match index + 1 == modules.len() {
        true => (module, DenseLayer { outputs: labels, has_bias, activation: Activation::Identity }),
        false => (module, DenseLayer { outputs: hidden, has_bias, activation: Activation::Tanh }),
    };
    Ok(modules.iter().enumerate().map(layer).collect())
}

/// Read first, since another architecture names its sizes differently.
pub(crate) fn find(config: &Config) -> Result<Family, ConfigError> {
    let model_type: Option<String> = config.peek("model_type")?;
    let architecture = config.architecture()?;
    let given: Vec<&str> = [&architecture, &model_type].into_iter().filter_map(Option::as_deref).collect();
    if given.is_empty() {
        return Err(ConfigError::Unsupported("it has neither model_type nor architectures".into()));
    }
    let is_it = |family: &Family| {
        model_type.as_ref().is_none_or(|name| name == family.model_type)
            && architecture.as_ref().is_none_or(|name| family.has_architecture(name))
    };
    FAMILIES.into_iter().find(is_it).ok_or_else(|| {
        let (given, known) = (given.join(", "), FAMILIES.map(|family| family.architecture).join(", "));
        ConfigError::Unsupported(format!("this architecture ({given}) is not supported: only {known} are"))
    })
}

#[derive(Clone, Copy, Deserialize, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names, reason = "they are spelt as in a config")]
enum LayerType {
    FullAttention,
    SlidingAttention,
    LinearAttention,
}

/// Which layers are of `kind`, where the others are full: as `layer_types` lists them, or else as is `usual`.
fn layers_of(
    config: &mut Config,
    model: &Model,
    kind: LayerType,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>, ConfigError> {
    // A digit for each layer, since the list itself could outgrow a normalised config.
    let kept = if kind == LayerType::LinearAttention { "linear_layers" } else { "sliding_layers" };
    let layers = model.layers.len();
    let chosen: Vec<bool> = match (config.peek::<String>(kept)?, config.peek::<Vec<LayerType>>("layer_types")?) {
        (Some(digits), _) => digits.chars().map(|digit| digit == '1').collect(),
        (_, Some(types)) => {
            if let Some(layer) = types.iter().position(|it| ![kind, LayerType::FullAttention].contains(it)) {
                let problem = format!(
                    "layer {layer} is {}, which this architecture does not have",
                    serde_json::json!(types[layer])
                );
                return Err(ConfigError::Unsupported(problem));
            }
            types.into_iter().map(|it| it == kind).collect()
        }
        _ => (0..layers).map(usual).collect(),
    };
    if chosen.len() != layers {
        let listed = chosen.len();
        return Err(ConfigError::Invalid(format!(
            "layer_types has {listed} entries, but num_hidden_layers is {layers}"
        )));
    }
    config.kept.set(kept, chosen.iter().map(|&it| if it { '1' } else { '0' }).collect::<String>().into());
    Ok(chosen)
}

fn sliding_layers(config: &mut Config, model: &Model, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>, ConfigError> {
    layers_of(config, model, LayerType::SlidingAttention, usual)
}

/// Gives the window in `sliding_window`, if there is one, to each layer that `slides`.
fn set_windows(config: &mut Config, model: &mut Model, slides: impl Fn(usize) -> bool) -> Result<(), ConfigError> {
    let window = config.get("sliding_window")?.map(|length: usize| Tokens(length.min(MAX_POSITIONS)));
    if window == Some(Tokens(0)) {
        return Err(ConfigError::Invalid("sliding_window is 0, but must be 1 or more, or null".into()));
    }
    model.attentions_mut().enumerate().for_each(|(layer, it)| it.window = window.filter(|_| slides(layer)));
    Ok(())
}

/// As many of `expert` as the first of `keys` says, with a softmax over as many as the second says a token goes to.
fn experts(config: &mut Config, keys: [&str; 2], router: &'static str, expert: Mlp) -> Result<Moe, ConfigError> {
    let count = within(keys[0], config.require(keys[0])?, MAX_EXPERTS)?;
    let top_k = within(keys[1], config.require(keys[1])?, count.min(MAX_TOP_K))?;
    let routing = Routing::SOFTMAX;
    Ok(Moe {
        router,
        expert,
        stacked: None,
        is_transposed: false,
        biases: None,
        count,
        top_k,
        routing,
        shared: None,
        latent: None,
    })
}

/// From the `keys` of its sizes, in the order of the fields.
fn linear_heads(config: &mut Config, rule: LinearRule, keys: [&str; 5]) -> Result<LinearHeads, ConfigError> {
    let mut size = |index: usize, most| within(keys[index], config.require(keys[index])?, most);
    let (key_heads, value_heads) = (size(0, MAX_LINEAR_HEADS)?, size(1, MAX_LINEAR_HEADS)?);
    let (key_dim, value_dim, taps) = (size(2, MAX_HEAD_DIM)?, size(3, MAX_HEAD_DIM)?, size(4, MAX_TAPS)?);
    let problem = format!("{} is {value_heads}, which is not a multiple of {}, {key_heads}", keys[1], keys[0]);
    let heads = LinearHeads { rule, key_heads, value_heads, key_dim, value_dim, taps };
    value_heads.is_multiple_of(key_heads).then_some(heads).ok_or(ConfigError::Invalid(problem))
}

fn with_experts_everywhere(mut model: Model, moe: Moe) -> Model {
    model.layers.iter_mut().for_each(|layer| layer.ffn = Some(Ffn::Experts(moe)));
    model
}
