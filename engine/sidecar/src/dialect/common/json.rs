//! JSON that is too large to hold as a tree: measuring it before it is parsed, and writing it as it is made.

use serde::{Serialize, Serializer};

use crate::text::Nesting;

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
