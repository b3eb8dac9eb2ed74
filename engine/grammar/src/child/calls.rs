//! A list of tool calls, followed one call at a time. A grammar of all the tools at once would take tens of MiB to
//! compile, and only the one that is being called matters.

use serde_json::{Value, json};

use super::syntax::{WHITESPACE, any_of};

/// A name as the output spells it.
pub(super) fn quoted(name: &str) -> String {
    // llguidance takes DEL for a control character.
    json!(name).to_string().replace('\x7f', r"\u007f")
}

/// The pattern of a list, up to the first call's arguments. No token gets that far before the tool is known.
pub(super) fn start(tools: &[(String, String)]) -> String {
    let names: Vec<String> = tools.iter().map(|(name, _)| quoted(name)).collect();
    [r"\[", r"\{", r#""name""#, ":", &any_of(&names), ",", r#""arguments""#].join(&format!("(?:{WHITESPACE})?"))
}

/// The schema of a list of calls of one tool.
pub(super) fn schema(name: &str, mut parameters: Value, are_parallel: bool) -> Value {
    const PLACE: &str = "#/$defs/arguments";
    move_references(&mut parameters, PLACE);
    let call = json!({
        "type": "object",
        "properties": {"name": {"const": name}, "arguments": {"$ref": PLACE}},
        "required": ["name", "arguments"],
        "additionalProperties": false,
    });
    let mut list = json!({"type": "array", "items": call, "minItems": 1, "$defs": {"arguments": parameters}});
    if !are_parallel {
        list["maxItems"] = 1.into();
    }
    list
}

/// Keeps a schema's references to its own parts true, once it stands at `place` in another.
fn move_references(schema: &mut Value, place: &str) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, place)),
        Value::Object(fields) => {
            for (name, value) in fields {
                match value.as_str().and_then(|target| target.strip_prefix('#')) {
                    Some(path) if name == "$ref" => *value = format!("{place}{path}").into(),
                    _ => move_references(value, place),
                }
            }
        }
        _ => {}
    }
}
