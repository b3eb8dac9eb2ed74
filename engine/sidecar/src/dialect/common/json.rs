//! JSON that is too large to hold as a tree: measuring it before it is parsed, and writing it as it is made.

use plimsoll_http::Event;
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

/// Replaces the escape of each lone surrogate by that of U+FFFD. JavaScript writes one when it cuts an emoji in half.
pub(crate) fn mend_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(plain) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += plain;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 6,
            (Some(0xd800..=0xdfff), _) => json[at..at + 6].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        at += 2;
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

/// An event whose name is also the `type` of its data, which has `fields` besides.
pub(crate) fn event(name: &'static str, fields: &impl Serialize) -> Event {
    #[derive(Serialize)]
    struct Typed<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: &'a T,
    }
    Event { name: Some(name), data: write(&Typed { r#type: name, fields }) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_lone_surrogates_are_mended() {
        let mut json = br#""\ud83d \uDE42\ud83d\ud83d\ude42\\ud83d\u00e9\ud83d""#.to_vec();
        super::mend_surrogates(&mut json);
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), "\u{fffd} \u{fffd}\u{fffd}🙂\\ud83dé\u{fffd}");
        super::mend_surrogates(&mut br"\ud8\".to_owned());
    }
}
