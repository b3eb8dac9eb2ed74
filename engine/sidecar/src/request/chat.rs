//! A chat in no dialect, and its rendering into a prompt.

use plimsoll_text::{ChatOptions, ChatPrompt, Message, Turn};
use serde_json::{Map, Value, json};

use super::tools::Tools;
use crate::error::ApiError;
use crate::text::markup::{CallFormat, Thinking};
use crate::text::{Prompt, TextModel};

pub(crate) const MAX_MESSAGES: usize = 4096;

pub(crate) struct Chat {
    /// Their calls are made by [`tool_call`].
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// For the template.
    pub variables: Map<String, Value>,
    pub reasoning_effort: Option<String>,
    pub turn: Turn,
}

pub(crate) struct RenderedChat {
    tools: Tools,
    /// How the answer starts.
    thinking: Thinking,
    text: ChatPrompt,
    is_continued: bool,
}

/// A call of an earlier turn, as templates take it.
pub(crate) fn tool_call(id: Option<String>, name: String, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Chat {
    /// A constraint holds from the first token, so a model that has one is told not to think.
    pub(crate) fn render(self, model: &TextModel, has_structure: bool) -> Result<RenderedChat, ApiError> {
        let Self { mut messages, tools, mut variables, reasoning_effort, turn } = self;
        if let Some(format) = model.call_format {
            messages.iter_mut().for_each(|message| fit_call_ids(message, format));
        }
        let is_constrained = has_structure || tools.is_forced();
        if is_constrained || reasoning_effort.as_deref() == Some("none") {
            variables.entry("enable_thinking").or_insert(false.into());
        }
        variables.extend(reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));

        let options = ChatOptions { turn, tools: tools.offered(), variables };
        let text = ChatPrompt::render(&model.template, &model.special_tokens, &messages, &options);
        let text = text.map_err(|problem| ApiError::invalid("messages", problem))?;
        let thinking = if is_constrained { Thinking::Never } else { Thinking::after(text.text(), &model.template) };
        Ok(RenderedChat { tools, thinking, text, is_continued: turn == Turn::Continued })
    }
}

impl RenderedChat {
    /// The prompt, and what the output is parsed by.
    pub(crate) fn into_parts(self, add_special_tokens: bool) -> (Prompt, Tools, Thinking) {
        let Self { tools, thinking, text, is_continued } = self;
        (Prompt::Turn { chat: text, add_special_tokens, is_continued }, tools, thinking)
    }
}

fn fit_call_ids(message: &mut Message, format: CallFormat) {
    message.tool_call_id = message.tool_call_id.take().map(|id| format.fit_id(id));
    for call in &mut message.tool_calls {
        if let Some(Value::String(id)) = call.get_mut("id") {
            *id = format.fit_id(std::mem::take(id));
        }
    }
}
