//! A JSON object whose values stay unparsed until they are asked for. An error then names its field, and a field that
//! nobody asks for takes no memory.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::json;
use crate::error::ApiError;
use crate::request::Nonce;

const MAX_FIELDS: usize = 256;
const MAX_DEPTH: usize = 64;
/// For any value but the prompt.
const MAX_SMALL_VALUE: usize = 64 << 10;

/// Each takes some hundreds of bytes, as a tree and in the chat template.
const MAX_TREE_VALUES: usize = 20_000;

/// Parameters that would change the result and are not implemented, each with the values that change nothing.
pub(crate) type Unsupported = [(&'static str, &'static [&'static str])];

#[derive(Default)]
pub(crate) struct Fields<'a> {
    values: BTreeMap<String, &'a RawValue>,
    /// Only a whole body has one.
    pub nonce: Nonce,
}

impl<'a> Fields<'a> {
    pub(crate) fn of_body(body: &'a [u8]) -> Result<Self, ApiError> {
        let depth = json::measure(body).depth;
        if depth > MAX_DEPTH {
            return Err(ApiError::malformed(format!("the body is nested {depth} deep, but the limit is {MAX_DEPTH}")));
        }
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
            .map_err(|error| ApiError::malformed(format!("the request body is not a JSON object: {}", brief(&error))))
    }

    /// The field's JSON. Clients send null for what they leave unset.
    pub(crate) fn raw(&self, name: &str) -> Option<&'a str> {
        self.values.get(name).map(|value| value.get()).filter(|json| *json != "null")
    }

    pub(crate) fn is_null(&self, name: &str) -> bool {
        self.values.contains_key(name) && self.raw(name).is_none()
    }

    pub(crate) fn required(&self, name: &str) -> Result<&'a str, ApiError> {
        self.raw(name).ok_or_else(|| ApiError::invalid(name, format!("{name} is required")))
    }

    pub(crate) fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        match self.raw(name) {
            Some(json) if json.len() > MAX_SMALL_VALUE => Err(ApiError::invalid(
                name,
                format!("{name} has {} bytes, but the limit is {MAX_SMALL_VALUE}", json.len()),
            )),
            json => json.map(|json| decode(name, json)).transpose(),
        }
    }

    /// A field that is a string, of any length.
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>, ApiError> {
        self.raw(name).map(|json| decode(name, json)).transpose()
    }

    pub(crate) fn required_text(&self, name: &str) -> Result<String, ApiError> {
        decode(name, self.required(name)?)
    }

    /// A field that is a whole number, 0 or more.
    pub(crate) fn count(&self, name: &str) -> Result<Option<usize>, ApiError> {
        match self.get::<f64>(name)? {
            Some(number) if number < 0.0 || number.fract() != 0.0 => {
                Err(ApiError::invalid(name, format!("{name} is {number}, but must be a whole number, 0 or more")))
            }
            number => Ok(number.map(|number| number as usize)),
        }
    }

    /// A field that is a whole number, 1 or more.
    pub(crate) fn positive(&self, name: &str) -> Result<Option<usize>, ApiError> {
        match self.count(name)? {
            Some(0) => Err(ApiError::invalid(name, format!("{name} is 0, but must be 1 or more"))),
            count => Ok(count),
        }
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// A field that is an object. One that is absent has no fields.
    pub(crate) fn object(&self, name: &str) -> Result<Self, ApiError> {
        self.raw(name).map_or_else(|| Ok(Self::default()), |json| decode(name, json))
    }

    /// The fields `names` for each of `count` prompts, where a list has an item for each. If none is a list, there is
    /// only one result, for all.
    pub(crate) fn for_each(&self, names: &[&str], count: usize) -> Result<Vec<Self>, ApiError> {
        let mut columns = Vec::new();
        for (name, value) in names.iter().filter_map(|name| self.values.get_key_value(*name)) {
            let is_list = value.get().starts_with('[');
            if is_list && decode::<Vec<IgnoredAny>>(name, value.get())?.len() != count {
                return Err(ApiError::invalid(
                    name,
                    format!("{name} must have an item for each of the {count} prompts"),
                ));
            }
            columns.push((name, if is_list { decode(name, value.get())? } else { vec![*value] }));
        }
        let rows = columns.iter().map(|(_, items)| items.len()).max().unwrap_or(1);
        let row = |row| Self {
            values: columns.iter().map(|(name, items)| (name.to_string(), items[row % items.len()])).collect(),
            ..*self
        };
        Ok((0..rows).map(row).collect())
    }

    /// Refuses each parameter by name, unless it is absent or has one of its neutral values.
    pub(crate) fn refuse(&self, unsupported: &Unsupported) -> Result<(), ApiError> {
        for (name, neutral) in unsupported {
            let Some(given) = self.get::<Value>(name)? else { continue };
            let is_given = |value: Value| value == given || (value.is_number() && value.as_f64() == given.as_f64());
            if !neutral.iter().any(|json| json.parse().is_ok_and(is_given)) {
                let other_way = neutral.first().map(|json| format!(", or set it to {json}")).unwrap_or_default();
                return Err(ApiError::invalid(name, format!("{name} is not supported: leave it out{other_way}")));
            }
        }
        Ok(())
    }
}

/// Parses a part of the field `name`.
pub(crate) fn decode<'a, T: Deserialize<'a>>(name: &str, json: &'a str) -> Result<T, ApiError> {
    serde_json::from_str(json).map_err(|error| {
        // The position would be within the value, not the body.
        let problem = brief(&error);
        ApiError::invalid(name, format!("{name}: {}", problem.rsplit_once(" at line ").map_or(&*problem, |cut| cut.0)))
    })
}

/// Counts the JSON values of one request that must be parsed into trees.
#[derive(Default)]
pub(crate) struct TreeBudget {
    values: usize,
}

impl TreeBudget {
    /// Parses a part of the field `name`.
    pub(crate) fn decode<'a, T: Deserialize<'a>>(&mut self, name: &str, json: &'a str) -> Result<T, ApiError> {
        self.count(name, json)?;
        decode(name, json)
    }

    /// Pays for parsing it.
    pub(crate) fn count(&mut self, name: &str, json: &str) -> Result<(), ApiError> {
        self.add(name, json::measure(json.as_bytes()).values)
    }

    pub(crate) fn add(&mut self, name: &str, values: usize) -> Result<(), ApiError> {
        self.values += values;
        if self.values > MAX_TREE_VALUES {
            let problem = format!("tools, tool calls and documents may have {MAX_TREE_VALUES} JSON values in all");
            return Err(ApiError::invalid(name, format!("{name}: {problem}")));
        }
        Ok(())
    }
}

/// serde quotes a string of the wrong type whole, however long it is.
fn brief(error: &serde_json::Error) -> String {
    error.to_string().chars().take(200).collect()
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = entries.next_entry()? {
            self.values.insert(name, value);
            if self.values.len() > MAX_FIELDS {
                return Err(A::Error::custom(format!("it has more than {MAX_FIELDS} fields")));
            }
        }
        Ok(self)
    }
}
