//! The parameters that several dialects spell alike.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use plimsoll_protocol::{Penalties, Sampling, TokenId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Number;
use serde_json::value::RawValue;

use super::{Fields, decode};
use crate::error::ApiError;
use crate::request::cache_scope::CacheSalt;
use crate::request::{Delivery, Length, MAX_PROMPTS, Settings};
use crate::text::{Prompt, StopStrings, TextModel};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

impl<'a> Fields<'a> {
    /// The prompts in the field `name`, and whether they came as a list.
    pub(crate) fn prompts(&self, name: &str, add_special_tokens: bool) -> Result<(Vec<Prompt>, bool), ApiError> {
        self.prompts_up_to(MAX_PROMPTS, name, add_special_tokens)
    }

    pub(crate) fn prompts_up_to(
        &self,
        most: usize,
        name: &str,
        add_special_tokens: bool,
    ) -> Result<(Vec<Prompt>, bool), ApiError> {
        let prompt = |json: &str| match json.as_bytes() {
            [b'[', ..] => Ok(Prompt::Tokens(decode(name, json)?)),
            [b'"', ..] => Ok(Prompt::Text { text: decode(name, json)?, add_special_tokens }),
            _ => Err(ApiError::invalid(name, format!("{name} must be a string or a list of token ids"))),
        };
        let json = self.required(name)?;
        if !json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['[', '"'])) {
            return Ok((vec![prompt(json)?], false));
        }
        let items = self.list(name, 1..=most)?;
        Ok((items.into_iter().map(prompt).collect::<Result<_, _>>()?, true))
    }

    /// The JSON of each item of the list `name`. It may be absent if it may be empty.
    pub(crate) fn list(&self, name: &str, allowed: RangeInclusive<usize>) -> Result<Vec<&'a str>, ApiError> {
        let json = if allowed.contains(&0) { self.raw(name).unwrap_or("[]") } else { self.required(name)? };
        let count = decode::<Vec<IgnoredAny>>(name, json)?.len();
        if !allowed.contains(&count) {
            let (least, most) = allowed.into_inner();
            return Err(ApiError::invalid(
                name,
                format!("{name} has {count} items, but must have from {least} to {most}"),
            ));
        }
        Ok(decode::<Vec<&RawValue>>(name, json)?.into_iter().map(RawValue::get).collect())
    }

    /// Gives `visit` each object of such a list, and its JSON. An error says which it is about.
    pub(crate) fn each(
        &self,
        name: &str,
        allowed: RangeInclusive<usize>,
        mut visit: impl FnMut(&Self, &'a str) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.list(name, allowed)?.into_iter().enumerate().try_for_each(|(index, json)| {
            decode("the item", json).and_then(|item| visit(&item, json)).map_err(|error| error.within(name, index))
        })
    }

    pub(crate) fn delivery(&self) -> Result<Delivery, ApiError> {
        Ok(if self.flag("stream", false)? { Delivery::Deltas } else { Delivery::Whole })
    }

    /// The settings that both of the agents' APIs have. `max_tokens` is the limit, which each spells in its own way.
    pub(crate) fn agent_settings(&self, model: &TextModel, max_tokens: Option<usize>) -> Result<Settings, ApiError> {
        Ok(Settings {
            length: Length::given_or(max_tokens, model.defaults.max_tokens.unwrap_or(Length::REST_OF_CONTEXT)),
            sampling: self.sampling(model.defaults.sampling)?,
            seed: self.seed("seed")?,
            cache_salt: self.cache_salt(CacheSalt::default())?,
            ..Settings::default()
        })
    }

    pub(crate) fn stop_strings(&self, name: &str) -> Result<StopStrings, ApiError> {
        StopStrings::new(match self.get(name)? {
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
