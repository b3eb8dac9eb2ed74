//! `tools`, `tool_choice` and `parallel_tool_calls`. Chat nests a function and its name, and Responses does not.

use serde_json::Value;

use crate::dialect::common::{Fields, TreeBudget};
use crate::error::ApiError;
use crate::request::tools::{MAX_TOOLS, ToolChoice, Tools, name_of};

/// `nest` gives a tool the form that it has in a chat.
pub(super) fn read(fields: &Fields, trees: &mut TreeBudget, nest: fn(Value) -> Value) -> Result<Tools, ApiError> {
    let mut offered = Vec::new();
    fields.each("tools", 0..=MAX_TOOLS, |tool, json| {
        require_function(tool, "a tool")?;
        offered.push(nest(trees.decode("the tool", json)?));
        Ok(())
    })?;
    let given: Value = fields.get("tool_choice")?.unwrap_or("auto".into());
    let choice = match (&given, given["type"].as_str().filter(|_| given["function"].is_null())) {
        (Value::String(word), _) => by_word(word),
        (_, Some("allowed_tools")) => allow_only(given.get("allowed_tools").unwrap_or(&given), &mut offered)?,
        (_, Some("function") | None) => ToolChoice::Named(chosen(&given)?.into()),
        (_, Some(kind)) => return Err(ApiError::unsupported("tool_choice", "a tool_choice", kind, ONLY_FUNCTIONS)),
    };
    Tools::new(offered, choice, fields.flag("parallel_tool_calls", true)?)
}

const ONLY_FUNCTIONS: &str = "only functions are, which the client runs";

/// Whatever has a `function` is one: clients that join a stream's chunks can leave its `type` empty, or repeat it.
pub(super) fn require_function(fields: &Fields, what: &str) -> Result<(), ApiError> {
    match fields.get::<String>("type")?.filter(|_| fields.raw("function").is_none()).as_deref() {
        None | Some("function") => Ok(()),
        Some(kind) => Err(ApiError::unsupported("type", what, kind, ONLY_FUNCTIONS)),
    }
}

fn by_word(word: &str) -> ToolChoice {
    match word {
        "none" => ToolChoice::None,
        "auto" => ToolChoice::Auto,
        "required" => ToolChoice::Required,
        // TGI takes the bare name too.
        name => ToolChoice::Named(name.into()),
    }
}

fn chosen(choice: &Value) -> Result<&str, ApiError> {
    let problem = "tool_choice must be none, auto or required, or name its functions";
    choice.get("function").unwrap_or(choice)["name"].as_str().ok_or_else(|| ApiError::invalid("tool_choice", problem))
}

/// The others are left out of the prompt too, since nothing else keeps every model from calling them.
fn allow_only(allowed: &Value, offered: &mut Vec<Value>) -> Result<ToolChoice, ApiError> {
    let (Some(mode @ ("auto" | "required")), Some(tools)) = (allowed["mode"].as_str(), allowed["tools"].as_array())
    else {
        return Err(ApiError::invalid("tool_choice", "tool_choice must have tools, and a mode of auto or required"));
    };
    let names = tools.iter().map(chosen).collect::<Result<Vec<_>, _>>()?;
    if !names.iter().all(|&name| offered.iter().any(|tool| name_of(tool) == name)) {
        return Err(ApiError::invalid("tool_choice", "tool_choice allows a tool that is not among the tools"));
    }
    offered.retain(|tool| names.contains(&name_of(tool)));
    Ok(by_word(mode))
}
