//! How each type of setting is read and written.

use std::fmt::Display;
use std::str::FromStr;

use plimsoll_model::Task;
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

use crate::{Bytes, Dtype, GpuAccess, GpuType, Quantization, Tokens};

/// The choice that leaves a setting to be fitted.
pub const AUTO: &str = "auto";

pub(super) trait Value: Sized {
    const PLACEHOLDER: &str;
    const CHOICES: &[&str] = &[];

    fn parse(text: &str) -> Result<Option<Self>, String>;
}

pub(super) trait Written: Display {
    /// It reads back as the same value.
    fn exact(&self) -> String {
        self.count().map_or_else(|| self.to_string(), |count| count.to_string())
    }

    /// For a person to copy. It reads back as no less.
    fn rounded(&self) -> String {
        self.exact()
    }

    fn count(&self) -> Option<usize> {
        None
    }
}

fn from_str<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, String> {
    text.parse().map(Some).map_err(|error: T::Err| error.to_string())
}

fn variant<T: DeserializeOwned>(text: &str) -> Result<Option<T>, String> {
    T::deserialize(StrDeserializer::<Error>::new(&text.to_lowercase())).map(Some).map_err(|error| error.to_string())
}

impl Value for usize {
    const PLACEHOLDER: &str = "N";

    fn parse(text: &str) -> Result<Option<Self>, String> {
        from_str(text)
    }
}

impl Written for usize {
    fn count(&self) -> Option<usize> {
        Some(*self)
    }
}

impl Value for Tokens {
    const PLACEHOLDER: &str = "N";

    fn parse(text: &str) -> Result<Option<Self>, String> {
        Ok(from_str(text)?.map(Self))
    }
}

impl Written for Tokens {
    fn count(&self) -> Option<usize> {
        Some(self.0)
    }
}

impl Value for Bytes {
    const PLACEHOLDER: &str = "SIZE";

    fn parse(text: &str) -> Result<Option<Self>, String> {
        from_str(text)
    }
}

impl Written for Bytes {
    fn exact(&self) -> String {
        self.0.to_string()
    }

    fn rounded(&self) -> String {
        self.quantity()
    }
}

impl Value for GpuType {
    const PLACEHOLDER: &str = "TYPE";

    fn parse(text: &str) -> Result<Option<Self>, String> {
        from_str(text)
    }
}

impl Written for GpuType {}

impl Value for Dtype {
    const PLACEHOLDER: &str = "DTYPE";
    const CHOICES: &[&str] = &[AUTO, "f16", "bf16", "f32", "fp8"];

    fn parse(text: &str) -> Result<Option<Self>, String> {
        if text.eq_ignore_ascii_case(AUTO) { Ok(None) } else { variant(text) }
    }
}

impl Written for Dtype {}

impl Value for Quantization {
    const PLACEHOLDER: &str = "FORMAT";
    const CHOICES: &[&str] = &["int8"];

    fn parse(text: &str) -> Result<Option<Self>, String> {
        variant(text)
    }
}

impl Written for Quantization {}

impl Value for GpuAccess {
    const PLACEHOLDER: &str = "ACCESS";
    const CHOICES: &[&str] = &["exclusive", "shared"];

    fn parse(text: &str) -> Result<Option<Self>, String> {
        variant(text)
    }
}

impl Written for GpuAccess {}

impl Value for Task {
    const PLACEHOLDER: &str = "TASK";
    const CHOICES: &[&str] = &["generate", "embed", "rerank"];

    fn parse(text: &str) -> Result<Option<Self>, String> {
        variant(text)
    }
}

impl Written for Task {}
