//! `tools`, `tool_choice` and `parallel_tool_calls`.

use serde_json::json;

use crate::dialect::common::{Fields, TreeBudget};
use crate::error::ApiError;
use crate::request::tools::{ToolChoice, Tools};

pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Tools, ApiError> {
    let mut tools = Tools::new(fields.raw("tools").map_or(Ok(Vec::new()), |json| trees.decode("tools", json))?)?;
    let (given, has_tools) = (fields.get("tool_choice")?.unwrap_or(json!("auto")), !tools.offered().is_empty());
    let choice = match given.as_str() {
        Some("none") => Some(ToolChoice::None),
        Some("auto") => Some(if has_tools { ToolChoice::Auto } else { ToolChoice::None }),
        Some("required") => has_tools.then_some(ToolChoice::Required),
        // TGI takes the bare name too.
        bare => bare.or(given["function"]["name"].as_str()).and_then(|name| tools.named(name)),
    };
    let problem = "tool_choice must be none or auto; or, with tools, required or one of their functions";
    tools.choice = choice.ok_or_else(|| ApiError::invalid("tool_choice", problem))?;
    tools.are_parallel = fields.flag("parallel_tool_calls", true)?;
    Ok(tools)
}
