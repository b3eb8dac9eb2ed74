//! Reads `config.json`, and what ends an answer.

use std::path::Path;

use plimsoll_model::{ConfigError, Model, Modules};
use plimsoll_protocol::{Failure, Reason, TokenId};
use serde::Deserialize;
use serde_json::Value;

use crate::files::{CONFIG, GENERATION_CONFIG, QUANT_CONFIG, invalid, read_json, unsupported};
use crate::shards::other_format;

/// The model that the config in `folder` describes.
pub fn read_model(folder: &Path) -> Result<Model, Failure> {
    let path = &folder.join(CONFIG);
    let mut json: Value = read_json(path)?.ok_or_else(|| no_config(folder))?;
    // modelopt has a file of its own, and config.json need say nothing.
    let beside = read_json::<Value>(&folder.join(QUANT_CONFIG))?;
    if let (Some(Value::Object(mut settings)), Some(config)) =
        (beside.map(|it| it["quantization"].clone()), json.as_object_mut())
        && !settings.get("quant_algo").is_none_or(Value::is_null)
    {
        settings.insert("quant_method".into(), "modelopt".into());
        config.insert("quantization_config".into(), settings.into());
    }
    if let Some((modules, config)) = crate::modules::read(folder)?.zip(json.as_object_mut()) {
        config.insert(Modules::KEY.into(), serde_json::json!(modules));
    }
    Model::from_config(&json).map_err(|error| match error {
        ConfigError::Invalid(problem) => invalid(path, problem),
        ConfigError::Unsupported(problem) => unsupported(path, problem),
    })
}

fn no_config(folder: &Path) -> Failure {
    other_format(folder)
        .unwrap_or_else(|| Failure::new(Reason::ModelNotFound, format!("{} has no {CONFIG}", folder.display())))
}

#[derive(Deserialize)]
struct Ending {
    eos_token_id: Option<OneOrMany>,
    text_config: Option<Box<Ending>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum OneOrMany {
    One(i64),
    Many(Vec<i64>),
}

/// The tokens that end an answer. Chat models often name the end of a turn in only one of the two configs.
pub fn eos_tokens(folder: &Path, vocab: usize) -> Result<Vec<TokenId>, Failure> {
    let mut ids = Vec::new();
    for file in [CONFIG, GENERATION_CONFIG] {
        let ending = read_json::<Ending>(&folder.join(file))?;
        match ending.and_then(|ending| ending.eos_token_id.or(ending.text_config.and_then(|text| text.eos_token_id))) {
            Some(OneOrMany::One(id)) => ids.push(id),
            Some(OneOrMany::Many(many)) => ids.extend(many),
            None => {}
        }
    }
    ids.sort_unstable();
    ids.dedup();
    Ok(ids.into_iter().filter(|id| (0..vocab as i64).contains(id)).map(|id| id as TokenId).collect())
}
