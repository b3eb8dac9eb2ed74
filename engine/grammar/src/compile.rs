//! Says each kind of constraint in llguidance's terms.

use llguidance::api::TopLevelGrammar;
use llguidance::regex_to_lark;
use plimsoll_protocol::Constraint;
use serde_json::{Map, Value, json};

/// Enough to indent with. With no bound, a model that has lost its way writes nothing else.
const WHITESPACE: &str = r"[ \t\r\n]{1,24}";

pub(crate) fn grammar(constraint: Constraint) -> Result<TopLevelGrammar, String> {
    match constraint {
        Constraint::JsonSchema(text) => {
            json_schema(serde_json::from_str(&text).map_err(|error| format!("it is not JSON: {error}"))?)
        }
        Constraint::JsonObject => json_schema(json!({"type": "object"})),
        // Whoever writes `\d` means to parse it, and does not mean the digits of every script.
        Constraint::Regex(pattern) => {
            Ok(TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(&pattern, "d"))))
        }
        Constraint::Choice(choices) => {
            let escaped: Vec<String> = choices.iter().map(|choice| escape(choice)).collect();
            Ok(TopLevelGrammar::from_regex(&format!("(?:{})", escaped.join("|"))))
        }
        Constraint::Lark(text) => Ok(TopLevelGrammar::from_lark(text)),
    }
}

fn json_schema(schema: Value) -> Result<TopLevelGrammar, String> {
    let mut schema = match schema {
        Value::Object(schema) => schema,
        Value::Bool(true) => Map::new(),
        _ => return Err("it must be an object".into()),
    };
    schema.entry("x-guidance").or_insert(json!({"whitespace_pattern": WHITESPACE}));
    Ok(TopLevelGrammar::from_json_schema(schema.into()))
}

/// A pattern that matches only `text`.
fn escape(text: &str) -> String {
    let escaped = |character: char| match character {
        _ if character.is_alphanumeric() => character.to_string(),
        _ => format!("\\x{{{:x}}}", u32::from(character)),
    };
    text.chars().map(escaped).collect()
}
