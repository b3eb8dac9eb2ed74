//! Strings of any length in bounded memory.
//!
//! llguidance counts a string's characters in its lexer, at over 600 bytes for each. But far from every `minLength`
//! and `maxLength`, one more character changes no mask. So the matcher is not shown those, and the schema's bounds are
//! lowered by as many:
//!
//! ```text
//! the string    "the start ........ a gap ........ one token's reach|maxLength
//! the matcher's "the start one token's reach|maxLength, less the gap
//! ```

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::Value;

const BOUNDS: [&str; 2] = ["minLength", "maxLength"];
/// Longer than the keys round a tool's arguments.
const LEAST_START: usize = 16;

/// The places in any string whose characters are left out.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Gaps(Vec<Range<usize>>);

impl Gaps {
    /// Those of `schema`, where no token has more than `reach` bytes.
    pub(super) fn of(schema: &str, reach: Option<usize>) -> Self {
        let mut survey = Survey { bounds: BTreeSet::new(), start: LEAST_START };
        let schema = reach.filter(|_| schema.contains("Length")).and_then(|_| serde_json::from_str(schema).ok());
        let (Some(reach), Some(())) = (reach, schema.and_then(|schema| survey.add(&schema, false))) else {
            return Self::default();
        };
        let (mut gaps, mut kept) = (Vec::new(), survey.start);
        for bound in survey.bounds {
            gaps.extend(Some(kept..bound.saturating_sub(reach)).filter(|gap| !gap.is_empty()));
            kept = kept.max(bound.saturating_add(1));
        }
        Self(gaps)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn contains(&self, place: usize) -> bool {
        self.0.iter().any(|gap| gap.contains(&place))
    }

    /// Lowers each bound of `schema` by the gaps before it.
    pub(super) fn shorten(&self, schema: &mut Value) {
        match schema {
            Value::Array(items) => items.iter_mut().for_each(|item| self.shorten(item)),
            Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| match length(value) {
                Some(bound) if BOUNDS.contains(&name.as_str()) => {
                    let before = self.0.iter().filter(|gap| gap.end <= bound);
                    *value = (bound - before.map(Range::len).sum::<usize>()).into();
                }
                _ => self.shorten(value),
            }),
            _ => {}
        }
    }
}

struct Survey {
    bounds: BTreeSet<usize>,
    /// How many characters of a string may matter for what they are, to a name, a constant or a pattern.
    start: usize,
}

impl Survey {
    /// Gives up if any character may matter, or if it cannot tell a bound from a constant that looks like one.
    fn add(&mut self, schema: &Value, may_be_constant: bool) -> Option<()> {
        match schema {
            Value::String(text) => self.start = self.start.max(text.len() + 1),
            Value::Array(items) => items.iter().try_for_each(|item| self.add(item, may_be_constant))?,
            Value::Object(fields) => {
                for (name, value) in fields {
                    self.start = self.start.max(name.len() + 1);
                    match name.as_str() {
                        "patternProperties" | "x-guidance" => return None,
                        "pattern" | "format" if value.is_string() => {
                            self.start = self.start.max(length(&schema["maxLength"])?.saturating_add(1));
                        }
                        name if BOUNDS.contains(&name) && value.is_number() => {
                            self.bounds.insert(length(value).filter(|_| !may_be_constant)?);
                        }
                        name => self.add(value, may_be_constant || name == "const" || name == "enum")?,
                    }
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn length(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_character_is_left_out_that_a_pattern_or_a_constant_could_see() {
        let gaps = |other: Value| Gaps::of(&json!({"anyOf": [{"maxLength": 900}, other]}).to_string(), Some(10)).0;
        assert_eq!(gaps(json!({"minLength": 100})), [16..90, 101..890]);
        assert_eq!(gaps(json!({"const": "a".repeat(200)})).first(), Some(&(201..890)));
        assert_eq!(gaps(json!({"pattern": "a", "maxLength": 300})).first(), Some(&(301..890)));
        for other in [json!({"pattern": "a"}), json!({"format": "uri"}), json!({"enum": [{"maxLength": 500}]})] {
            assert!(gaps(other).is_empty());
        }
    }
}
