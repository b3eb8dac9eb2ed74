//! Reads a config key by key, and keeps what a plan depends on.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{MAX_POSITIONS, Model, ModelShape, Modules, Tokens, families, quantization};

/// Raise it, and migrate, when a stored config would come to mean another model.
const VERSION: u64 = 1;

/// Why a config gives no model. Keys are named as in `config.json`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// No model has such a config.
    #[error("{0}")]
    Invalid(String),
    /// The model needs something that is not implemented.
    #[error("{0}")]
    Unsupported(String),
}

pub(crate) fn within(key: &str, value: usize, most: usize) -> Result<usize, ConfigError> {
    let outside = || ConfigError::Invalid(format!("{key} is {value}, but must be from 1 to {most}"));
    (1..=most).contains(&value).then_some(value).ok_or_else(outside)
}

/// The keys of a config that its plan depends on, with their defaults filled in, and a version. It is a stored format.
/// What is long and changes no size is left out, so it fits a termination message, and cannot be served from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub struct NormalizedConfig(Map<String, Value>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Shape(ModelShape),
    Config(Map<String, Value>),
}

impl From<Stored> for NormalizedConfig {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Shape(shape) => shape.config(),
            Stored::Config(keys) => Self(keys),
        }
    }
}

impl NormalizedConfig {
    pub(crate) fn of(keys: Value) -> Self {
        let keys = keys.as_object().cloned().unwrap_or_default();
        Self([("version".into(), VERSION.into())].into_iter().chain(keys).collect())
    }

    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.0.insert(key.into(), value);
    }

    /// Its `model_type`.
    pub fn model_type(&self) -> &str {
        self.0.get("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// A model that has the same plan as the one that this was taken from.
    pub fn model(&self) -> Result<Model, ConfigError> {
        match self.0.get("version") {
            Some(version) if *version == VERSION => {
                let (model, kept) =
                    (Model::from_config(&self.0.clone().into())?, self.0.get("max_position_embeddings"));
                // The scaling of RoPE is not kept, and a family's default one may lengthen the context.
                let most = kept.and_then(Value::as_u64).map_or(model.max_positions, |it| Tokens(it as usize));
                Ok(Model { max_positions: model.max_positions.min(most), config: self.clone(), ..model })
            }
            other => Err(ConfigError::Unsupported(format!(
                "its stored config has the version {}, but this release reads {VERSION}",
                other.unwrap_or(&Value::Null)
            ))),
        }
    }
}

impl fmt::Display for NormalizedConfig {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Value::from(self.0.clone()).fmt(out)
    }
}

impl Model {
    /// The model that `config.json` describes. A decoder generates, until [`Self::for_task`] is asked.
    /// Whatever would change its output is implemented or refused by name.
    pub fn from_config(json: &Value) -> Result<Self, ConfigError> {
        let config = &mut Config::new(json)?;
        let family = families::find(config)?;
        let mut model = (family.describe)(config)?;
        model.max_positions = model.max_positions.min(Tokens(MAX_POSITIONS));
        model.modules = config.get(Modules::KEY)?.unwrap_or_default();
        if model.encoder.is_some() {
            model = model.for_task(None)?;
        }
        quantization::read(config, &mut model)?;
        config.kept.set("model_type", family.model_type.into());
        config.kept.set("max_position_embeddings", model.max_positions.0.into());
        Ok(Self { config: config.kept.clone(), ..model })
    }
}

pub(crate) struct Config {
    given: Map<String, Value>,
    pub kept: NormalizedConfig,
}

impl Config {
    /// A multimodal model has its decoder's settings one level down, and what applies to all of it at the top.
    fn new(json: &Value) -> Result<Self, ConfigError> {
        const OF_ALL: [&str; 7] = [
            "model_type",
            "architectures",
            "dtype",
            "torch_dtype",
            "tie_word_embeddings",
            "quantization_config",
            Modules::KEY,
        ];
        let mut given = json.as_object().ok_or(ConfigError::Invalid("it is not a JSON object".into()))?.clone();
        if let Some(Value::Object(mut text)) = given.remove("text_config") {
            text.extend(given.into_iter().filter(|(key, value)| OF_ALL.contains(&&**key) && !value.is_null()));
            given = text;
        }
        Ok(Self { given, kept: NormalizedConfig::of(Value::Null) })
    }

    /// What the family's config class in transformers has for the keys that a file leaves out. A null is not left out.
    pub fn default_to(&mut self, defaults: Value) {
        for (key, default) in defaults.as_object().into_iter().flatten() {
            self.given.entry(key).or_insert_with(|| default.clone());
        }
    }

    pub fn architecture(&self) -> Result<Option<String>, ConfigError> {
        Ok(self.peek::<Vec<String>>("architectures")?.and_then(|all| all.into_iter().next()))
    }

    /// Gives `key` a value that follows from other keys.
    pub fn set(&mut self, key: &str, value: Value) {
        self.given.insert(key.into(), value);
    }

    /// The value of a key that changes no size, unless it is missing or null.
    pub fn peek<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ConfigError> {
        serde_path_to_error::deserialize(self.given.get(key).unwrap_or(&Value::Null)).map_err(|error| {
            let inner = Some(error.path()).filter(|path| path.iter().len() > 0).map(|path| format!(".{path}"));
            ConfigError::Invalid(format!("{key}{}: {}", inner.unwrap_or_default(), error.inner()))
        })
    }

    /// The same for a key that the plan depends on.
    pub fn get<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ConfigError> {
        self.given.get(key).inspect(|&value| self.kept.set(key, value.clone()));
        self.peek(key)
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T, ConfigError> {
        self.get(key)?.ok_or_else(|| ConfigError::Invalid(format!("{key} is missing")))
    }

    /// A multiplier, which is 1 unless it is given.
    pub fn factor(&self, key: &str) -> Result<f32, ConfigError> {
        match self.peek::<f32>(key)?.unwrap_or(1.0) {
            factor if factor.is_normal() && factor > 0.0 => Ok(factor),
            other => Err(ConfigError::Invalid(format!("{key} is {other}, but must be above 0"))),
        }
    }

    /// Refuses `key` if it is given, and is none of `allowed`.
    pub fn only(&self, key: &str, allowed: &[Value]) -> Result<(), ConfigError> {
        let other = self.given.get(key).filter(|value| !value.is_null() && !allowed.contains(value));
        other.map_or(Ok(()), |it| {
            Err(ConfigError::Unsupported(format!("{key} {it} is not supported: only {} is", allowed[0])))
        })
    }

    /// Refuses each of `keys` that is neither missing, null nor false.
    pub fn refuse(&self, keys: &[&str]) -> Result<(), ConfigError> {
        let is_on = |key: &&&str| self.given.get(**key).is_some_and(|value| !value.is_null() && *value != false);
        keys.iter().find(is_on).map_or(Ok(()), |key| Err(ConfigError::Unsupported(format!("{key} is not supported"))))
    }
}
