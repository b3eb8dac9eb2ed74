//! `instructions` and `input`. The items of one answer, its reasoning, text and calls, become one message again.

use plimsoll_text::Message;

use crate::dialect::common::content::{Transcript, add_line};
use crate::dialect::common::{Fields, TreeBudget};
use crate::error::ApiError;
use crate::request::chat::MAX_MESSAGES;

const ROLES: [&str; 4] = ["system", "developer", "user", "assistant"];

pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Vec<Message>, ApiError> {
    let mut transcript = Transcript::default();
    if let Some(instructions) = fields.text("instructions")?.filter(|text| !text.is_empty()) {
        transcript.push("system", instructions)?;
    }
    if fields.required("input")?.starts_with('[') {
        fields.each("input", 1..=MAX_MESSAGES, |item, _| add(item, &mut transcript, trees))?;
    } else {
        transcript.push("user", fields.required_text("input")?)?;
    }
    Ok(transcript.0)
}

fn add(item: &Fields, transcript: &mut Transcript, trees: &mut TreeBudget) -> Result<(), ApiError> {
    let implied = if item.raw("role").is_none() && item.raw("id").is_some() { "item_reference" } else { "message" };
    match item.get::<String>("type")?.as_deref().unwrap_or(implied) {
        "message" => {
            item.required("content")?;
            match (item.role(&ROLES)?, item.plain_content("content")?) {
                (role, text) if role == "assistant" => add_line(&mut transcript.turn(&role)?.content, &text),
                (role, text) => _ = transcript.push(&role, text)?,
            }
        }
        "reasoning" => {
            let text = item.plain_content("content")?;
            transcript.reason(&if text.is_empty() { item.plain_content("summary")? } else { text })?;
        }
        "function_call" => {
            transcript.turn("assistant")?.tool_calls.push(item.call(item.get("call_id")?, "arguments", trees)?);
        }
        "function_call_output" => {
            transcript.push("tool", item.plain_content("output")?)?.tool_call_id = item.get("call_id")?;
        }
        kind => {
            let remedy = "send whole items of the types message, reasoning, function_call and function_call_output";
            return Err(ApiError::unsupported("type", "an item", kind, remedy));
        }
    }
    Ok(())
}
