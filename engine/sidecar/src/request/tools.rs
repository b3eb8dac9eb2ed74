//! The tools that a chat offers, and whether the model must call one.

use plimsoll_protocol::Constraint;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::text::markup::{CallFormat, Calls, Signature};

pub(crate) const MAX_TOOLS: usize = 128;
const MAX_NAME: usize = 128;

pub(crate) struct Tools {
    /// As they came, for the template.
    pub(super) offered: Vec<Value>,
    pub(super) choice: ToolChoice,
    are_parallel: bool,
}

#[derive(PartialEq, Eq)]
pub(crate) enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

pub(crate) fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

impl Tools {
    /// Each is `{"function": {"name": …, "parameters": …}}`, as templates take it.
    pub(crate) fn new(offered: Vec<Value>, choice: ToolChoice, are_parallel: bool) -> Result<Self, ApiError> {
        if let Some(index) = offered.iter().position(|tool| !(1..=MAX_NAME).contains(&name_of(tool).len())) {
            let problem = format!("tools[{index}] must have a function, with a name of 1 to {MAX_NAME} bytes");
            return Err(ApiError::invalid("tools", problem));
        }
        let problem = match &choice {
            ToolChoice::Required if offered.is_empty() => "tool_choice requires a call, but there are no tools".into(),
            ToolChoice::Named(name) if offered.iter().all(|tool| name_of(tool) != name) => {
                format!(
                    "tool_choice names {:?}, which is not among the tools",
                    &name[..name.floor_char_boundary(MAX_NAME)]
                )
            }
            _ if offered.is_empty() => return Ok(Self { offered, choice: ToolChoice::None, are_parallel }),
            _ => return Ok(Self { offered, choice, are_parallel }),
        };
        Err(ApiError::invalid("tool_choice", problem))
    }

    pub(super) fn is_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    fn callable(&self) -> impl Iterator<Item = &Value> {
        self.offered.iter().filter(|tool| match &self.choice {
            ToolChoice::None => false,
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(name) => name_of(tool) == name,
        })
    }

    /// The name and schema of each strict tool that the model may call.
    pub(super) fn strict(&self) -> Vec<(String, String)> {
        self.callable().filter(|tool| is_strict(tool)).map(|tool| (name_of(tool).into(), parameters(tool))).collect()
    }

    /// What its calls must be. Those that are neither forced nor strict may have any arguments.
    pub(super) fn constraint(&self) -> Constraint {
        let schema = |tool| match self.is_forced() || is_strict(tool) {
            true => parameters(tool),
            false => json!({"type": "object"}).to_string(),
        };
        let mut tools = self.callable().map(|tool| (name_of(tool).into(), schema(tool)));
        match self.choice {
            ToolChoice::Named(_) => Constraint::JsonSchema(tools.next().unwrap_or_default().1),
            _ => Constraint::ToolCalls { tools: tools.collect(), are_parallel: self.are_parallel },
        }
    }

    /// How to find its calls in an output in `format`.
    pub(super) fn calls(&self, format: &'static CallFormat) -> Calls {
        let tools = self.callable().map(|tool| Signature::new(name_of(tool), &tool["function"]["parameters"]));
        Calls { format, tools: tools.collect(), most: if self.are_parallel { usize::MAX } else { 1 } }
    }
}

/// The schema of a tool's arguments, which are always an object.
fn parameters(tool: &Value) -> String {
    let given = tool["function"]["parameters"].as_object().filter(|schema| !schema.is_empty());
    let mut schema = given.map_or(json!({"additionalProperties": false}), |schema| schema.clone().into());
    schema["type"] = "object".into();
    drop_annotations(&mut schema);
    schema.to_string()
}

/// They are most of a tool's text and constrain nothing, so they do not count towards the limit on a constraint.
fn drop_annotations(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(drop_annotations),
        Value::Object(keywords) => keywords.retain(|keyword, value| {
            match (keyword.as_str(), value) {
                ("description" | "title" | "default" | "examples" | "$comment", _) => return false,
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                    named.values_mut().for_each(drop_annotations);
                }
                ("items" | "prefixItems" | "additionalProperties" | "anyOf" | "allOf" | "oneOf", inner) => {
                    drop_annotations(inner);
                }
                _ => {}
            }
            true
        }),
        _ => {}
    }
}
