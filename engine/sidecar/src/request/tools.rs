//! The tools that a chat offers, and whether the model must call one.

use plimsoll_protocol::Constraint;
use serde_json::{Value, json};

use super::Structure;
use crate::error::ApiError;
use crate::text::markup::{CALL_FORMATS, CallFormat, Calls, FORCED_ARGUMENTS, FORCED_LIST, Signature};

const MAX_TOOLS: usize = 128;
const MAX_NAME: usize = 128;

pub(crate) struct Tools {
    /// As they came, for the template.
    offered: Vec<Value>,
    pub choice: ToolChoice,
    pub are_parallel: bool,
}

pub(crate) enum ToolChoice {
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
    /// Each is `{"function": {"name": …, "parameters": …}}`, as templates take it. None is called until `choice` is set.
    pub(crate) fn new(offered: Vec<Value>) -> Result<Self, ApiError> {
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
        Ok(Self { offered, choice: ToolChoice::None, are_parallel: true })
    }

    pub(crate) fn offered(&self) -> &[Value] {
        &self.offered
    }

    /// For templates that fail on valid tools, as Harmony's does: it adds text to a description, and to some defaults.
    pub(super) fn spell_out(&mut self) {
        for function in self.offered.iter_mut().map(|tool| &mut tool["function"]) {
            if function["description"].is_null() {
                function["description"] = "".into();
            }
            let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
            let choices = properties.into_iter().flat_map(|all| all.values_mut());
            let choices =
                choices.filter(|schema| ["enum", "oneOf"].iter().any(|keyword| schema.get(keyword).is_some()));
            for default in choices.filter_map(|schema| schema.get_mut("default")).filter(|it| !it.is_string()) {
                *default = default.to_string().into();
            }
        }
    }

    /// The choice that forces a call of the tool `name`, if there is such a tool.
    pub(crate) fn named(&self, name: &str) -> Option<ToolChoice> {
        self.offered.iter().position(|tool| name_of(tool) == name).map(ToolChoice::Named)
    }

    pub(crate) fn is_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The constraint that forces a call, if one must be made.
    pub(crate) fn structure(&self) -> Option<Structure> {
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
    pub(super) fn calls(
        &self,
        format: Option<&'static CallFormat>,
        is_constrained: bool,
    ) -> Result<Option<Calls>, ApiError> {
        let (format, tools) = match self.choice {
            ToolChoice::Named(index) => (&FORCED_ARGUMENTS, &self.offered[index..=index]),
            ToolChoice::Required => (&FORCED_LIST, &self.offered[..]),
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if is_constrained => return Ok(None),
            ToolChoice::Auto => (format.ok_or_else(unknown_format)?, &self.offered[..]),
        };
        let tools = tools.iter().map(|tool| Signature::new(name_of(tool), &tool["function"]["parameters"])).collect();
        Ok(Some(Calls { format, tools, most: if self.are_parallel { usize::MAX } else { 1 } }))
    }
}

fn unknown_format() -> ApiError {
    let known = CALL_FORMATS.iter().map(|format| format.name).collect::<Vec<_>>().join(", ");
    let problem = format!(
        "the model's chat template has no tools in a known format ({known}): set tool_choice to required, to a \
         function, or to none"
    );
    ApiError::invalid("tools", problem)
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
