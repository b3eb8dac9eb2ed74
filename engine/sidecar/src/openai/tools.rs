//! The tools that a chat offers, and whether the model must call one.

use plimsoll_protocol::Constraint;
use serde_json::{Value, json};

use crate::dialect::Fields;
use crate::dialect::json::TreeBudget;
use crate::error::ApiError;
use crate::markup::{CallFormat, Calls};
use crate::request::Structure;

const MAX_TOOLS: usize = 128;
const MAX_NAME: usize = 128;

pub(super) struct Tools {
    /// As they came, for the template.
    pub offered: Vec<Value>,
    choice: ToolChoice,
    are_parallel: bool,
}

enum ToolChoice {
    None,
    Auto,
    Required,
    /// An index into the tools.
    Named(usize),
}

fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

impl Tools {
    pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Self, ApiError> {
        let offered: Vec<Value> = fields.raw("tools").map_or(Ok(Vec::new()), |json| trees.decode("tools", json))?;
        if offered.len() > MAX_TOOLS {
            return Err(ApiError::invalid(
                "tools",
                format!("{} tools are over the limit of {MAX_TOOLS}", offered.len()),
            ));
        }
        if let Some(index) = offered.iter().position(|tool| !(1..=MAX_NAME).contains(&name_of(tool).len())) {
            let problem = format!("tools[{index}] must have a function, with a name of 1 to {MAX_NAME} bytes");
            return Err(ApiError::invalid("tools", problem));
        }
        let given = fields.get("tool_choice")?.unwrap_or(json!("auto"));
        let choice = match given.as_str() {
            Some("none") => Some(ToolChoice::None),
            Some("auto") => Some(if offered.is_empty() { ToolChoice::None } else { ToolChoice::Auto }),
            Some("required") => (!offered.is_empty()).then_some(ToolChoice::Required),
            // TGI takes the bare name too.
            bare => {
                offered.iter().position(|tool| name_of(tool) == bare.unwrap_or(name_of(&given))).map(ToolChoice::Named)
            }
        };
        let problem = "tool_choice must be none or auto; or, with tools, required or one of their functions";
        let choice = choice.ok_or_else(|| ApiError::invalid("tool_choice", problem))?;
        Ok(Self { offered, choice, are_parallel: fields.flag("parallel_tool_calls", true)? })
    }

    pub(super) fn is_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The constraint that forces a call, if one must be made.
    pub(super) fn structure(&self) -> Option<Structure> {
        let constraint = match self.choice {
            ToolChoice::None | ToolChoice::Auto => return None,
            ToolChoice::Named(index) => Constraint::JsonSchema(parameters(&self.offered[index])),
            ToolChoice::Required => Constraint::ToolCalls {
                tools: self.offered.iter().map(|tool| (name_of(tool).into(), parameters(tool))).collect(),
                are_parallel: self.are_parallel,
            },
        };
        Some(Structure { parameter: "tool_choice".into(), constraint })
    }

    /// How to find the calls in the output. `format` is the model's own, and `is_constrained` says that it cannot be used.
    pub(super) fn calls(&self, format: Option<CallFormat>, is_constrained: bool) -> Result<Option<Calls>, ApiError> {
        Ok(Some(match self.choice {
            ToolChoice::Named(index) => Calls::Arguments { name: name_of(&self.offered[index]).into() },
            ToolChoice::Required => Calls::List,
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if is_constrained => return Ok(None),
            ToolChoice::Auto => {
                let problem = "the model's chat template has no tools in the Llama 3, Hermes or Mistral format: set \
                               tool_choice to required, to a function, or to none";
                Calls::Free {
                    format: format.ok_or_else(|| ApiError::invalid("tools", problem))?,
                    names: self.offered.iter().map(|tool| name_of(tool).to_owned()).collect(),
                    most: if self.are_parallel { usize::MAX } else { 1 },
                }
            }
        }))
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
