//! Says each kind of constraint in llguidance's terms.

use jsonschema::Draft;
use llguidance::api::TopLevelGrammar;
use llguidance::regex_to_lark;
use plimsoll_protocol::Constraint;
use serde_json::{Map, Value, json};

use super::output::Output;
use super::{calls, narrow, relax};

/// Enough to indent with. With no bound, a model that has lost its way writes nothing else.
pub(super) const WHITESPACE: &str = r"[ \t\r\n]{1,24}";

/// The grammar that `output` is to be read by.
pub(super) fn grammar(constraint: &Constraint, output: &Output) -> Result<TopLevelGrammar, String> {
    let prepare = |text| {
        let (mut schema, _) = adapt(text)?;
        output.gaps.shorten(&mut schema);
        Ok::<_, String>(schema)
    };
    match constraint {
        Constraint::JsonSchema(text) => json_schema(prepare(text)?),
        Constraint::JsonObject => json_schema(json!({"type": "object"})),
        // Whoever writes `\d` means to parse it, and does not mean the digits of every script.
        Constraint::Regex(pattern) => {
            Ok(TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(pattern, "d"))))
        }
        Constraint::Choice(choices) => Ok(TopLevelGrammar::from_regex(&any_of(choices))),
        Constraint::Lark(text) => Ok(TopLevelGrammar::from_lark(text.clone())),
        Constraint::ToolCalls { tools, are_parallel } => match output.tool.map(|index| &tools[index]) {
            Some((name, parameters)) => json_schema(calls::schema(name, prepare(parameters)?, *are_parallel)),
            None => Ok(TopLevelGrammar::from_regex(&calls::start(tools))),
        },
        Constraint::AfterReasoning { .. } | Constraint::CallsOr { .. } => Err("its parts are out of order".into()),
    }
}

/// A schema as llguidance is given it, and whether that means just what `json` does.
pub(super) fn adapt(json: &str) -> Result<(Value, bool), String> {
    let mut schema = parse_schema(json)?;
    let is_same = narrow::apply(&mut schema) & relax::apply(&mut schema);
    Ok((schema, is_same))
}

/// A `$schema` that names no known draft, as genson's does, would be fetched. Without it, the draft is the latest.
pub(super) fn parse_schema(json: &str) -> Result<Value, String> {
    let mut schema = parse(json)?;
    if Draft::default().detect(&schema).is_err()
        && let Some(keywords) = schema.as_object_mut()
    {
        keywords.shift_remove("$schema");
    }
    Ok(schema)
}

pub(super) fn parse(json: &str) -> Result<Value, String> {
    serde_json::from_str(json).map_err(|error| format!("it is not JSON: {error}"))
}

fn json_schema(schema: Value) -> Result<TopLevelGrammar, String> {
    let mut schema = match schema {
        Value::Object(schema) => schema,
        Value::Bool(true) => Map::new(),
        _ => return Err("it must be an object".into()),
    };
    // When lenient, it leaves out the keywords that it cannot enforce, and warns that it has.
    schema.entry("x-guidance").or_insert(json!({"whitespace_pattern": WHITESPACE, "lenient": true}));
    Ok(TopLevelGrammar::from_json_schema(schema.into()))
}

/// A pattern that matches only `texts`.
pub(super) fn any_of(texts: &[String]) -> String {
    let escaped: Vec<String> = texts.iter().map(|text| escape(text)).collect();
    format!("(?:{})", escaped.join("|"))
}

fn escape(text: &str) -> String {
    let escaped = |character: char| match character {
        _ if character.is_alphanumeric() => character.to_string(),
        _ => format!("\\x{{{:x}}}", u32::from(character)),
    };
    text.chars().map(escaped).collect()
}
