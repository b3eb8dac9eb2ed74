//! Gives a template the tools in a form that it takes. Some fail on valid tools, as Harmony's does when it adds text
//! to a description that is not there. Each template is probed at start-up, and gets only the repairs that it needs.

use serde_json::{Value, json};

/// Each changes a tool's function, but not what calls of it are valid.
const REPAIRS: [fn(&mut Value); 4] = [describe, give_properties, describe_properties, spell_defaults];

/// Which of [`REPAIRS`] a template needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Repairs([bool; REPAIRS.len()]);

impl Repairs {
    /// A repair is needed if a tool that the template takes with them all fails without that one.
    pub(super) fn probe(renders: impl Fn(&[Value]) -> bool) -> Self {
        let days = json!({"type": "integer", "enum": [1, 2], "default": 2});
        let functions = [
            json!({"name": "tide", "parameters": {"type": "object", "properties": {"days": days}}}),
            json!({"name": "tide", "description": null, "parameters": null}),
            json!({"name": "tide"}),
        ];
        let takes = |function: &Value, left_out: Option<usize>| {
            let mut tools = [json!({"type": "function", "function": function})];
            Self(std::array::from_fn(|index| Some(index) != left_out)).apply(&mut tools);
            renders(&tools)
        };
        let repairable = Vec::from_iter(functions.iter().filter(|function| takes(function, None)));
        Self(std::array::from_fn(|index| repairable.iter().any(|function| !takes(function, Some(index)))))
    }

    pub(super) fn apply(self, tools: &mut [Value]) {
        for (repair, _) in REPAIRS.into_iter().zip(self.0).filter(|&(_, is_needed)| is_needed) {
            tools.iter_mut().filter_map(|tool| tool.get_mut("function")).for_each(repair);
        }
    }
}

fn describe(object: &mut Value) {
    if object.is_object() && object["description"].is_null() {
        object["description"] = "".into();
    }
}

fn give_properties(function: &mut Value) {
    let parameters = &mut function["parameters"];
    if parameters.as_object().is_none_or(|schema| schema.is_empty()) {
        *parameters = json!({"type": "object", "properties": {}, "additionalProperties": false});
    } else if parameters["properties"].is_null() {
        parameters["properties"] = json!({});
    }
}

fn properties(function: &mut Value) -> impl Iterator<Item = &mut Value> {
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(|named| named.values_mut())
}

fn describe_properties(function: &mut Value) {
    properties(function).for_each(describe);
}

fn spell_defaults(function: &mut Value) {
    let choices = properties(function).filter(|schema| schema.get("enum").or(schema.get("oneOf")).is_some());
    for default in choices.filter_map(|schema| schema.get_mut("default")).filter(|it| !it.is_string()) {
        *default = default.to_string().into();
    }
}
