//! A chat in no dialect, and its rendering into a prompt.

use plimsoll_text::{ChatOptions, ChatPrompt, Message, Turn};
use serde_json::{Map, Value};

use super::Structure;
use super::tools::Tools;
use crate::error::ApiError;
use crate::text::markup::{Splitter, Thinking};
use crate::text::{Prompt, TextModel};

pub(crate) const MAX_MESSAGES: usize = 4096;

pub(crate) struct Chat {
    /// Their calls are made by [`crate::text::markup::tool_call`].
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// For the template.
    pub variables: Map<String, Value>,
    pub reasoning_effort: Option<String>,
    /// If not, the reasoning stays in the content.
    pub separates_reasoning: bool,
    pub turn: Turn,
}

pub(crate) struct RenderedChat {
    pub tools: Tools,
    /// How the answer starts.
    thinking: Thinking,
    text: ChatPrompt,
    is_continued: bool,
}

impl Chat {
    pub(crate) fn render(self, model: &TextModel, has_structure: bool) -> Result<RenderedChat, ApiError> {
        let Self { messages, mut tools, mut variables, reasoning_effort, separates_reasoning, turn } = self;
        let is_constrained = has_structure || tools.is_forced();
        let can_reason = separates_reasoning && (!is_constrained || model.reasoning_tokens.is_some());
        // Its constraint will hold from the first token.
        if (is_constrained && !can_reason) || reasoning_effort.as_deref() == Some("none") {
            variables.entry("enable_thinking").or_insert(false.into());
        } else if reasoning_effort.is_some() && variables.get("enable_thinking").or(variables.get("thinking")).is_none()
        {
            // DeepSeek's and Granite's templates have the second name.
            variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), true.into())));
        }
        let is_told_not_to = variables.get("enable_thinking") == Some(&false.into());
        let effort = reasoning_effort.as_deref().map(|effort| match effort {
            "none" | "minimal" => model.format.reasoning.and_then(|format| format.least_effort).unwrap_or(effort),
            _ => effort,
        });
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));

        let messages = model.format.replay(messages);
        let mut options = ChatOptions { turn, tools: tools.offered(), variables };
        let mut text = ChatPrompt::render(&model.template, &model.special_tokens, &messages, &options);
        if text.is_err() && !options.tools.is_empty() {
            let variables = options.variables;
            tools.spell_out();
            options = ChatOptions { turn, tools: tools.offered(), variables };
            text = ChatPrompt::render(&model.template, &model.special_tokens, &messages, &options);
        }
        let text = text.map_err(|problem| ApiError::invalid("messages", problem))?;
        let (end, is_continued) = (text.text().trim_end(), turn == Turn::Continued);
        let thinking = match model.format.reasoning.filter(|_| can_reason) {
            Some(format) if end.ends_with(format.opening) => Thinking::Now,
            Some(format) if is_constrained && (is_told_not_to || is_continued || end.ends_with(format.closing)) => {
                Thinking::Never
            }
            Some(_) => Thinking::Perhaps,
            None => Thinking::Never,
        };
        Ok(RenderedChat { tools, thinking, text, is_continued })
    }
}

impl RenderedChat {
    /// What constrains the output, and what parses it. `structure` is the request's own, or that of its tools.
    pub(crate) fn output(
        &self,
        model: &TextModel,
        structure: Option<Structure>,
    ) -> Result<(Option<Structure>, Splitter), ApiError> {
        let calls = self.tools.calls(model.format.calls, structure.is_some())?;
        let Some(Structure { parameter, mut constraint }) = structure else {
            return Ok((None, Splitter::new(model.format.reasoning, self.thinking, calls)));
        };
        if let Some(tokens) =
            model.reasoning_tokens.as_ref().filter(|_| !self.is_continued || self.thinking != Thinking::Never)
        {
            constraint = tokens.defer(constraint, self.thinking);
        }
        // The constraint's tokens tell where the reasoning ends, so the text is not searched for it.
        Ok((Some(Structure { parameter, constraint }), Splitter::new(None, Thinking::Never, calls)))
    }

    pub(crate) fn into_prompt(self, add_special_tokens: bool) -> Prompt {
        Prompt::Turn { chat: self.text, add_special_tokens, is_continued: self.is_continued }
    }
}
