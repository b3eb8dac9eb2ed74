//! `system` and `messages`. A tool's result is a block of the user's turn here, and a message of its own in a template.

use plimsoll_text::Message;

use crate::dialect::common::content::{Transcript, add_line, not_text};
use crate::dialect::common::{Fields, TreeBudget};
use crate::error::ApiError;
use crate::request::chat::MAX_MESSAGES;

const ROLES: [&str; 3] = ["user", "assistant", "system"];

pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Vec<Message>, ApiError> {
    let (mut transcript, system) = (Transcript::default(), fields.plain_content("system")?);
    if !system.is_empty() {
        transcript.push("system", system)?;
    }
    fields.each("messages", 1..=MAX_MESSAGES, |message, _| {
        message.required("content")?;
        let (role, mut has_results) = (message.role(&ROLES)?, false);
        let text = message.content("content", |kind, block| {
            has_results |= kind == "tool_result";
            add(&role, kind, block, &mut transcript, trees)
        })?;
        if !text.is_empty() || !has_results {
            add_line(&mut transcript.turn(&role)?.content, &text);
        }
        Ok(())
    })?;
    Ok(transcript.0)
}

/// Adds a block that is not text.
fn add(
    role: &str,
    kind: &str,
    block: &Fields,
    transcript: &mut Transcript,
    trees: &mut TreeBudget,
) -> Result<(), ApiError> {
    match (role, kind) {
        ("assistant", "thinking") => transcript.reason(&block.required_text("thinking")?)?,
        // Only the server that wrote it can read it.
        ("assistant", "redacted_thinking") => {}
        ("assistant", "tool_use") => {
            transcript.turn(role)?.tool_calls.push(block.call(block.get("id")?, "input", trees)?)
        }
        ("user", "tool_result") => {
            // No template has a place for the flag.
            let label = if block.flag("is_error", false)? { "Error: " } else { "" };
            let result = transcript.push("tool", label.to_owned() + &block.plain_content("content")?)?;
            result.tool_call_id = block.get("tool_use_id")?;
        }
        (_, "thinking" | "redacted_thinking" | "tool_use" | "tool_result") => {
            return Err(ApiError::invalid("type", format!("a message of the role {role} cannot have a {kind} block")));
        }
        _ => return Err(not_text(kind)),
    }
    Ok(())
}
