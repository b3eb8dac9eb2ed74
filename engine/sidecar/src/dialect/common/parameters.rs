//! The parameters that several dialects spell alike.

use std::collections::BTreeMap;

use plimsoll_protocol::{Penalties, Sampling, TokenId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Number;
use serde_json::value::RawValue;

use super::{Fields, decode};
use crate::error::ApiError;
use crate::request::MAX_PROMPTS;
use crate::request::cache_scope::CacheSalt;
use crate::text::{Prompt, StopStrings};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

impl<'a> Fields<'a> {
    /// The prompts in the field `name`, and whether they came as a list.
    pub(crate) fn prompts(&self, name: &str, add_special_tokens: bool) -> Result<(Vec<Prompt>, bool), ApiError> {
        let prompt = |json: &str| match json.as_bytes() {
            [b'[', ..] => Ok(Prompt::Tokens(decode(name, json)?)),
            [b'"', ..] => Ok(Prompt::Text { text: decode(name, json)?, add_special_tokens }),
            _ => Err(ApiError::invalid(name, format!("{name} must be a string or a list of token ids"))),
        };
        let json = self.required(name)?;
        if !json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['[', '"'])) {
            return Ok((vec![prompt(json)?], false));
        }
        let items = self.list(name, MAX_PROMPTS)?;
        Ok((items.into_iter().map(prompt).collect::<Result<_, _>>()?, true))
    }

    /// The JSON of each item of the list `name`, which must have from 1 to `most`.
    pub(crate) fn list(&self, name: &str, most: usize) -> Result<Vec<&'a str>, ApiError> {
        let json = self.required(name)?;
        let count = decode::<Vec<IgnoredAny>>(name, json)?.len();
        if !(1..=most).contains(&count) {
            return Err(ApiError::invalid(name, format!("{name} has {count} items, but must have from 1 to {most}")));
        }
        Ok(decode::<Vec<&RawValue>>(name, json)?.into_iter().map(RawValue::get).collect())
    }

    pub(crate) fn stop_strings(&self) -> Result<StopStrings, ApiError> {
        StopStrings::new(match self.get("stop")? {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
            None => Vec::new(),
        })
    }

    pub(crate) fn seed(&self, name: &str) -> Result<Option<u64>, ApiError> {
        let bits = |seed: Number| {
            seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)).ok_or_else(|| {
                ApiError::invalid(name, format!("{name} is {seed}, but must be a whole number of at most 64 bits"))
            })
        };
        self.get(name)?.map(bits).transpose()
    }

    /// `salt`, with those that these fields give. `extra_key` is SGLang's other name for one.
    pub(crate) fn cache_salt(&self, mut salt: CacheSalt) -> Result<CacheSalt, ApiError> {
        for name in ["cache_salt", "extra_key"] {
            let Some(given) = self.get::<String>(name)? else { continue };
            // An empty one is most likely an unset variable, which every client with that mistake would share.
            if !(1..=CacheSalt::MAX_BYTES).contains(&given.len()) {
                let (size, most) = (given.len(), CacheSalt::MAX_BYTES);
                return Err(ApiError::invalid(
                    name,
                    format!("{name} has {size} bytes, but must have from 1 to {most}"),
                ));
            }
            salt = salt.and(&given);
        }
        Ok(salt)
    }

    pub(crate) fn logit_bias(&self) -> Result<Vec<(TokenId, f32)>, ApiError> {
        Ok(self.get::<BTreeMap<TokenId, f32>>("logit_bias")?.into_iter().flatten().collect())
    }

    pub(crate) fn sampling(&self, default: Sampling) -> Result<Sampling, ApiError> {
        // -1 is how vLLM and SGLang say "all".
        let top_k = if self.get("top_k")? == Some(-1.0) { Some(0) } else { self.count("top_k")? };
        Ok(Sampling {
            penalties: Penalties {
                repetition: self.get("repetition_penalty")?.unwrap_or(default.penalties.repetition),
                frequency: self.get("frequency_penalty")?.unwrap_or(default.penalties.frequency),
                presence: self.get("presence_penalty")?.unwrap_or(default.penalties.presence),
            },
            temperature: self.get("temperature")?.unwrap_or(default.temperature),
            top_k: top_k.map_or(default.top_k, |count| count.try_into().unwrap_or(u32::MAX)),
            top_p: self.get("top_p")?.unwrap_or(default.top_p),
            min_p: self.get("min_p")?.unwrap_or(default.min_p),
            ..default
        })
    }
}
