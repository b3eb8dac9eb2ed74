//! A chat's `messages`.

use plimsoll_text::Message;

use crate::dialect::common::content::{MAX_PARTS, add_line, not_text};
use crate::dialect::common::{Fields, TreeBudget};
use crate::error::ApiError;
use crate::request::chat::MAX_MESSAGES;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Vec<Message>, ApiError> {
    let mut messages = Vec::new();
    fields.each("messages", 1..=MAX_MESSAGES, |given, _| message(given, trees).map(|it| messages.push(it)))?;
    Ok(messages)
}

fn message(given: &Fields, trees: &mut TreeBudget) -> Result<Message, ApiError> {
    given.refuse(&[("audio", &[])])?;
    let role = given.role(&ROLES)?;
    if role == "system" || role == "user" {
        given.required("content")?;
    }
    let mut thinking: Option<String> = None;
    let mut content = given.content("content", |kind, part| {
        match kind {
            "thinking" => add_line(thinking.get_or_insert_default(), &part.plain_content("thinking")?),
            "redacted_thinking" => {}
            _ => return Err(not_text(kind)),
        }
        Ok(())
    })?;
    add_line(&mut content, &given.text("refusal")?.unwrap_or_default());

    let mut tool_calls = Vec::new();
    given.each("tool_calls", 0..=MAX_PARTS, |call, _| {
        super::tools::require_function(call, "a tool call")?;
        tool_calls.push(call.object("function")?.call(call.get("id")?, "arguments", trees)?);
        Ok(())
    })?;
    // Some clients fill this older field with blanks, or with a copy of the first call.
    let older = given.object("function_call")?;
    if tool_calls.is_empty() && older.text("name")?.is_some_and(|name| !name.is_empty()) {
        tool_calls.push(older.call(None, "arguments", trees)?);
    }
    Ok(Message {
        role,
        content,
        name: given.get("name")?,
        tool_calls,
        tool_call_id: given.get("tool_call_id")?,
        reasoning_content: given.text("reasoning_content")?.or(given.text("reasoning")?).or(thinking),
        ..Message::default()
    })
}
