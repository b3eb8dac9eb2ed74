//! The parts of a message that every API for chats has: its role, its content and its tool calls.

use plimsoll_text::Message;
use serde_json::{Value, json};

use super::{Fields, TreeBudget, decode, json};
use crate::error::ApiError;
use crate::request::chat::MAX_MESSAGES;
use crate::text::markup::tool_call;

/// Of one message.
pub(crate) const MAX_PARTS: usize = 4096;
/// The JSON values round a call's arguments.
const CALL_VALUES: usize = 6;

impl Fields<'_> {
    /// One of `roles`, by the name that templates know.
    pub(crate) fn role(&self, roles: &[&str]) -> Result<String, ApiError> {
        match self.required_text("role")? {
            role if !roles.contains(&role.as_str()) => {
                Err(ApiError::invalid("role", format!("role must be one of {}", roles.join(", "))))
            }
            role if role == "developer" => Ok("system".into()),
            role if role == "function" => Ok("tool".into()),
            role => Ok(role),
        }
    }

    /// The text of a field that is a string or a list of parts. `other` takes each part that is not text, with its type.
    pub(crate) fn content(
        &self,
        name: &str,
        mut other: impl FnMut(&str, &Self) -> Result<(), ApiError>,
    ) -> Result<String, ApiError> {
        if !self.raw(name).is_some_and(|json| json.starts_with('[')) {
            return Ok(self.text(name)?.unwrap_or_default());
        }
        let mut texts = Vec::new();
        self.each(name, 0..=MAX_PARTS, |part, _| {
            match part.required_text("type")?.as_str() {
                "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                    texts.push(part.required_text("text")?);
                }
                "refusal" => texts.push(part.required_text("refusal")?),
                kind => other(kind, part)?,
            }
            Ok(())
        })?;
        Ok(texts.join("\n"))
    }

    /// The same, for one that may have only text.
    pub(crate) fn plain_content(&self, name: &str) -> Result<String, ApiError> {
        self.content(name, |kind, _| Err(not_text(kind)))
    }

    /// An earlier call, with its `name`. The field `arguments` has those as an object, or as a string that holds one.
    pub(crate) fn call(&self, id: Option<String>, arguments: &str, trees: &mut TreeBudget) -> Result<Value, ApiError> {
        let mut json = match self.raw(arguments).unwrap_or_default() {
            json if json.starts_with('"') => decode::<String>(arguments, json)?.into_bytes(),
            json => json.into(),
        };
        json::mend_surrogates(&mut json);
        trees.add(arguments, CALL_VALUES + json::measure(&json).values)?;
        // The model's own may have been cut off or malformed, and that must not end the chat.
        let arguments = serde_json::from_slice(&json).ok().filter(Value::is_object).unwrap_or(json!({}));
        Ok(tool_call(id, self.required_text("name")?, arguments))
    }
}

pub(crate) fn not_text(kind: &str) -> ApiError {
    ApiError::unsupported("content", "content", kind, "the model takes only text")
}

/// A chat's messages, for the APIs that send one turn in several items.
#[derive(Default)]
pub(crate) struct Transcript(pub Vec<Message>);

impl Transcript {
    /// Starts a turn.
    pub(crate) fn push(&mut self, role: &str, content: String) -> Result<&mut Message, ApiError> {
        if self.0.len() == MAX_MESSAGES {
            return Err(ApiError::malformed(format!(
                "a chat may have {MAX_MESSAGES} messages and tool results in all"
            )));
        }
        Ok(self.0.push_mut(Message { role: role.into(), content, ..Message::default() }))
    }

    /// The last turn if it is that of `role`, or else a new one.
    pub(crate) fn turn(&mut self, role: &str) -> Result<&mut Message, ApiError> {
        match self.0.len().checked_sub(1).filter(|&last| self.0[last].role == role) {
            Some(last) => Ok(&mut self.0[last]),
            None => self.push(role, String::new()),
        }
    }

    pub(crate) fn reason(&mut self, text: &str) -> Result<(), ApiError> {
        add_line(self.turn("assistant")?.reasoning_content.get_or_insert_default(), text);
        Ok(())
    }
}

pub(crate) fn add_line(text: &mut String, line: &str) {
    text.extend([if text.is_empty() || line.is_empty() { "" } else { "\n" }, line]);
}
