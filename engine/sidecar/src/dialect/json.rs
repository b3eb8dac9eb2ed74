//! JSON that is too large to hold as a tree: measuring it before it is parsed, and writing it as it is made.

use serde::{Deserialize, Serialize, Serializer};

use super::decode;
use crate::error::ApiError;
use crate::text::Nesting;

/// Each takes some hundreds of bytes, as a tree and in the chat template.
const MAX_TREE_VALUES: usize = 20_000;

/// What parsing a text would make. It is exact enough for a limit, and needs no valid JSON.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub depth: usize,
    pub values: usize,
}

pub(crate) fn measure(json: &[u8]) -> Extent {
    let (mut extent, mut nesting) = (Extent { depth: 0, values: 1 }, Nesting::default());
    for &byte in json {
        if nesting.pass(byte) && matches!(byte, b'[' | b'{' | b',') {
            extent = Extent { depth: extent.depth.max(nesting.depth()), values: extent.values + 1 };
        }
    }
    extent
}

/// Counts the JSON values of one request that must be parsed into trees.
#[derive(Default)]
pub(crate) struct TreeBudget {
    values: usize,
}

impl TreeBudget {
    /// Parses a part of the field `name`.
    pub(crate) fn decode<'a, T: Deserialize<'a>>(&mut self, name: &str, json: &'a str) -> Result<T, ApiError> {
        self.values += measure(json.as_bytes()).values;
        if self.values > MAX_TREE_VALUES {
            let problem = format!("tools, tool calls and documents may have {MAX_TREE_VALUES} JSON values in all");
            return Err(ApiError::invalid(name, format!("{name}: {problem}")));
        }
        decode(name, json)
    }
}

/// A JSON array of an iterator's items.
pub(crate) struct Array<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Array<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub(crate) fn write(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is a string or a number")
}
