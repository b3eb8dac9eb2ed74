//! The LoRA adapters that a replica is told to serve. A list of them is the file of `--adapters-file`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An adapter, as it is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterSource {
    /// Its name in the API.
    pub name: String,
    /// A folder, `org/name`, or a uri of the hub or a store.
    pub source: String,
}

impl AdapterSource {
    /// The most that a replica serves.
    pub const MAX_COUNT: usize = 256;
    /// The longest name, in bytes.
    pub const MAX_NAME: usize = 253;

    /// Refuses a list whose names could not be told apart, from each other or from the model's own.
    pub fn check(all: &[Self], served_names: &[String]) -> Result<(), String> {
        if all.len() > Self::MAX_COUNT {
            return Err(format!("there are {} adapters, but the limit is {}", all.len(), Self::MAX_COUNT));
        }
        all.iter().enumerate().try_for_each(|(index, Self { name, .. })| {
            if !(1..=Self::MAX_NAME).contains(&name.len()) || name.contains(char::is_control) {
                Err(format!(
                    "an adapter's name must be one line of 1 to {} bytes, but one is {name:.60?}",
                    Self::MAX_NAME
                ))
            } else if served_names.contains(name) {
                Err(format!("the adapter {name:?} has the model's own name"))
            } else if all[..index].iter().any(|earlier| earlier.name == *name) {
                Err(format!("two adapters have the name {name:?}"))
            } else {
                Ok(())
            }
        })
    }
}

impl FromStr for AdapterSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(_, source)| !source.is_empty());
        parts.map(|(name, source)| Self { name: name.into(), source: source.into() }).ok_or("it must be NAME=MODEL")
    }
}
