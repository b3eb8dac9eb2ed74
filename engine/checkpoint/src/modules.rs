//! Reads the files by which sentence-transformers makes an embedder or a reranker of a model.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use plimsoll_model::{Activation, DENSE_MODULES, DenseLayer, Modules, Pooling, Task};
use plimsoll_protocol::Failure;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files::{
    CONFIG, MODULES, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, invalid, missing, read_json, read_text, unsupported,
};

/// The settings of the first module.
pub const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
/// Those of the whole model, such as its prompts.
pub const LIBRARY_CONFIG: &str = "config_sentence_transformers.json";
/// In the order in which their results lie side by side.
const POOLING_FLAGS: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::Cls),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::MeanSqrtLenTokens),
    ("pooling_mode_weightedmean_tokens", Pooling::Weightedmean),
    ("pooling_mode_lasttoken", Pooling::Lasttoken),
];

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    /// The library has moved its classes from one package to another. Any other's are code of their own.
    fn kind(&self) -> &str {
        let own = self.class.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next());
        own.unwrap_or(&self.class)
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    fn config<T: DeserializeOwned>(&self, folder: &Path) -> Result<T, Failure> {
        let path = folder.join(self.file(CONFIG));
        read_json(&path)?.ok_or_else(|| missing(&path))
    }
}

fn listed(folder: &Path) -> Result<Vec<Module>, Failure> {
    let path = folder.join(MODULES);
    let modules: Vec<Module> = read_json(&path)?.unwrap_or_default();
    let is_inside = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    match modules.iter().find(|it| !is_inside(&it.path) || (it.path.is_empty() && HAVE_CONFIGS.contains(&it.kind()))) {
        Some(module) => Err(invalid(&path, format!("the path {:?} is not a folder within the model's", module.path))),
        None => Ok(modules),
    }
}

const HAVE_CONFIGS: [&str; 3] = ["Pooling", "Dense", "LogitScore"];

/// The small files that `modules.json` leads to, if there is one. Not all of them need be there.
pub fn module_configs(folder: &Path) -> Result<Vec<String>, Failure> {
    let modules = listed(folder)?;
    let common = [TRANSFORMER_CONFIG, LIBRARY_CONFIG, TOKENIZER_CONFIG].into_iter().filter(|_| !modules.is_empty());
    let own = modules.iter().filter(|module| HAVE_CONFIGS.contains(&module.kind())).map(|module| module.file(CONFIG));
    Ok(common.map(String::from).chain(own).collect())
}

/// The files of its dense layers' weights, in order.
pub fn dense_weights(folder: &Path) -> Result<Vec<String>, Failure> {
    Ok(listed(folder)?.iter().filter(|module| module.kind() == "Dense").map(|module| module.file(WEIGHTS)).collect())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TransformerConfig {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
    modality_config: Value,
    processing_kwargs: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LibraryConfig {
    model_type: Option<String>,
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

#[derive(Deserialize)]
struct DenseConfig {
    out_features: usize,
    bias: Option<bool>,
    activation_function: Option<String>,
    module_input_name: Option<String>,
    use_residual: Option<bool>,
}

#[derive(Deserialize)]
struct ScoreConfig {
    true_token_id: usize,
    false_token_id: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a known pooling mode, or a list of them")]
enum Modes {
    One(Pooling),
    Many(Vec<Pooling>),
}

#[derive(Deserialize)]
struct PoolingConfig {
    pooling_mode: Option<Modes>,
    include_prompt: Option<bool>,
    #[serde(flatten)]
    flags: Map<String, Value>,
}

/// What the files in `folder` say of the model, if it has any.
pub(crate) fn read(folder: &Path) -> Result<Option<Modules>, Failure> {
    let listed = listed(folder)?;
    if listed.is_empty() {
        return Ok(None);
    }
    let transformer: TransformerConfig = read_json(&folder.join(TRANSFORMER_CONFIG))?.unwrap_or_default();
    let library: LibraryConfig = read_json(&folder.join(LIBRARY_CONFIG))?.unwrap_or_default();
    // A tokenizer with no limit says 1e30.
    let of_tokenizer =
        read_json::<Value>(&folder.join(TOKENIZER_CONFIG))?.and_then(|it| it["model_max_length"].as_u64());
    let is_cross_encoder = library.model_type.as_deref() == Some("CrossEncoder");
    let mut modules = Modules {
        task: Some(if is_cross_encoder { Task::Rerank } else { Task::Embed }),
        max_length: transformer.max_seq_length.or(of_tokenizer.map(|it| it as usize)).filter(|&most| most > 0),
        ..Modules::default()
    };
    for (index, module) in listed.iter().enumerate() {
        let is_pooled = !modules.pooling.is_empty() && !modules.normalizes;
        let problem = match module.kind() {
            "Transformer" if index == 0 && module.path.is_empty() => continue,
            "Dropout" => continue,
            "Pooling" if modules.pooling.is_empty() => {
                modules.pooling = pooling(module.config(folder)?);
                continue;
            }
            "Normalize" if is_pooled => {
                modules.normalizes = true;
                continue;
            }
            "LogitScore" => {
                let ScoreConfig { true_token_id, false_token_id } = module.config(folder)?;
                (modules.task, modules.score_tokens) =
                    (Some(Task::Rerank), false_token_id.into_iter().chain([true_token_id]).collect());
                continue;
            }
            "Dense" if is_pooled && modules.dense.len() < DENSE_MODULES.len() => match dense(module.config(folder)?) {
                Ok(layer) => {
                    modules.dense.push(layer);
                    continue;
                }
                Err(setting) => format!("{setting} in {} is not supported", module.file(CONFIG)),
            },
            kind => format!("{MODULES} has {:.100} as its module {index}, which is not supported", kind),
        };
        modules.unsupported.get_or_insert(problem);
    }
    Ok(Some(modules))
}

fn pooling(PoolingConfig { pooling_mode, flags, .. }: PoolingConfig) -> Vec<Pooling> {
    let flagged = POOLING_FLAGS.into_iter().filter(|(flag, _)| flags.get(*flag).is_some_and(|value| *value == true));
    let modes = match pooling_mode {
        Some(Modes::One(mode)) => vec![mode],
        Some(Modes::Many(modes)) => modes.into_iter().take(POOLING_FLAGS.len()).collect(),
        None => flagged.map(|(_, mode)| mode).collect(),
    };
    if modes.is_empty() { vec![Pooling::Mean] } else { modes }
}

/// The layer, or the setting of it that is not supported.
fn dense(config: DenseConfig) -> Result<DenseLayer, String> {
    let activation = match config.activation_function.as_deref().map(|name| name.rsplit('.').next().unwrap_or(name)) {
        None | Some("Tanh") => Activation::Tanh,
        Some("Identity") => Activation::Identity,
        Some("ReLU") => Activation::Relu,
        Some("GELU") => Activation::Gelu,
        Some(other) => return Err(format!("the activation {other:.100}")),
    };
    match config.module_input_name.filter(|name| name != "sentence_embedding") {
        Some(name) => Err(format!("the input {name:.100}")),
        None if config.use_residual == Some(true) => Err("use_residual".into()),
        None => Ok(DenseLayer { outputs: config.out_features, has_bias: config.bias.unwrap_or(true), activation }),
    }
}

/// What sentence-transformers does to a text before it is tokenized, and to an embedding last of all.
#[derive(Clone, Debug, Default)]
pub struct TextSettings {
    /// What may be put before a text, by name.
    pub prompts: BTreeMap<String, String>,
    /// What is, unless another is named.
    pub default_prompt: String,
    /// Whether a prompt's tokens are left out of the pooling, which is not implemented.
    pub excludes_prompt: bool,
    /// Whether a text is put in lower case.
    pub lowers_case: bool,
    /// Whether it goes through the chat template.
    pub is_chat: bool,
    /// Whether a message's content is then a list of parts.
    pub has_parts: bool,
    /// Whether the template then opens the assistant's turn.
    pub opens_turn: bool,
    /// How many of an embedding's values are kept, if not all.
    pub dimensions: Option<usize>,
}

impl TextSettings {
    /// Those of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let transformer: TransformerConfig = read_json(&folder.join(TRANSFORMER_CONFIG))?.unwrap_or_default();
        let path = folder.join(LIBRARY_CONFIG);
        let LibraryConfig { prompts, default_prompt_name, truncate_dim, .. } = read_json(&path)?.unwrap_or_default();
        let prompts =
            BTreeMap::from_iter(prompts.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default())));
        let unknown = |name| invalid(&path, format!("default_prompt_name is {name:?}, which is not among its prompts"));
        let default_prompt = default_prompt_name.map(|name| prompts.get(&name).cloned().ok_or_else(|| unknown(name)));
        let pooling = listed(folder)?.into_iter().find(|module| module.kind() == "Pooling");
        let pooling = pooling.map(|module| module.config::<PoolingConfig>(folder)).transpose()?;
        let settings = Self {
            default_prompt: default_prompt.transpose()?.unwrap_or_default(),
            prompts,
            excludes_prompt: pooling.is_some_and(|it| it.include_prompt == Some(false)),
            lowers_case: transformer.do_lower_case,
            is_chat: transformer.modality_config["message"].is_object(),
            has_parts: transformer.modality_config["message"]["format"] == "structured",
            opens_turn: transformer.processing_kwargs["chat_template"]["add_generation_prompt"] == true,
            dimensions: truncate_dim,
        };
        match settings.excludes_prompt && !settings.default_prompt.is_empty() {
            true => Err(unsupported(
                &path,
                "a default prompt that the pooling leaves out (include_prompt) is not supported",
            )),
            false => Ok(settings),
        }
    }
}

/// The ids of "no" and of "yes", for a decoder whose files do not say which tokens make its score.
pub(crate) fn score_tokens(folder: &Path) -> Result<Vec<usize>, Failure> {
    #[derive(Deserialize)]
    struct File {
        model: Vocabulary,
    }
    #[derive(Deserialize)]
    struct Vocabulary {
        vocab: Answers,
    }
    #[derive(Deserialize)]
    struct Answers {
        no: usize,
        yes: usize,
    }
    let path = folder.join(TOKENIZER);
    // Straight from the text, so that the rest of the vocabulary takes no memory.
    let file = serde_json::from_str::<File>(&read_text(&path)?.ok_or_else(|| missing(&path))?);
    let problem = |_| unsupported(&path, r#"to rerank, a decoder needs the tokens "yes" and "no""#);
    file.map(|File { model: Vocabulary { vocab } }| vec![vocab.no, vocab.yes]).map_err(problem)
}
