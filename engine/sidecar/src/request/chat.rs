//! A chat in no dialect, and its rendering into a prompt.

use std::sync::Arc;

use plimsoll_text::{ChatOptions, ChatPrompt, Message, Turn};
use serde_json::{Map, Value};

use super::tools::{ToolChoice, Tools};
use super::{Settings, Structure};
use crate::error::ApiError;
use crate::text::markup::{CALL_FORMATS, Calls, FORCED_ARGUMENTS, FORCED_LIST, Splitter, Thinking};
use crate::text::{Prompt, TextModel};

pub(crate) const MAX_MESSAGES: usize = 4096;

pub(crate) struct Chat {
    /// Their calls are made by [`crate::text::markup::tool_call`].
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// That of an answer. A call of a tool is not one.
    pub format: Option<Structure>,
    /// For the template.
    pub variables: Map<String, Value>,
    /// Whether to turn reasoning on, as any effort but `none` also does.
    pub reasons: bool,
    pub reasoning_effort: Option<String>,
    /// If not, the reasoning stays in the content.
    pub separates_reasoning: bool,
    pub turn: Turn,
    pub add_special_tokens: bool,
}

pub(crate) struct RenderedChat {
    pub prompt: Prompt,
    tools: Tools,
    format: Option<Structure>,
    /// How the answer starts.
    thinking: Thinking,
    is_continued: bool,
}

impl Chat {
    pub(crate) fn new(messages: Vec<Message>, tools: Tools, format: Option<Structure>) -> Self {
        Self {
            messages,
            tools,
            format,
            variables: Map::new(),
            reasons: false,
            reasoning_effort: None,
            separates_reasoning: true,
            turn: Turn::New,
            add_special_tokens: false,
        }
    }

    pub(crate) fn render(self, model: &TextModel) -> Result<RenderedChat, ApiError> {
        let Self { messages, mut tools, format, mut variables, reasoning_effort, separates_reasoning, turn, .. } = self;
        let is_constrained = format.is_some() || tools.is_forced();
        let can_reason = separates_reasoning && (!is_constrained || model.reasoning_tokens.is_some());
        // Its constraint will hold from the first token.
        if (is_constrained && !can_reason) || reasoning_effort.as_deref() == Some("none") {
            variables.entry("enable_thinking").or_insert(false.into());
        } else if (self.reasons || reasoning_effort.is_some())
            && variables.get("enable_thinking").or(variables.get("thinking")).is_none()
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
        model.format.offer(&mut tools.offered);
        let options = ChatOptions { turn, tools: &tools.offered, variables };
        let text = ChatPrompt::render(&model.template, &model.special_tokens, &messages, &options);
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
        let prompt = Prompt::Turn { chat: text, add_special_tokens: self.add_special_tokens, is_continued };
        Ok(RenderedChat { prompt, tools, format, thinking, is_continued })
    }
}

impl RenderedChat {
    /// Adds to `settings` what constrains the output, and what parses it.
    pub(crate) fn with(mut self, model: &TextModel, settings: Settings) -> Result<(Prompt, Arc<Settings>), ApiError> {
        let (format, strict_tools) = (self.format.take(), self.tools.strict());
        let reasoning = model.reasoning_tokens.as_ref();
        let reasoning = reasoning.filter(|_| !self.is_continued || self.thinking != Thinking::Never);
        // A constraint's tokens tell where the reasoning ends, so its text is not searched for that.
        let under_constraint = |calls| Splitter::new(None, Thinking::Never, calls);
        let unconstrained = |calls| (None, Splitter::new(model.format.reasoning, self.thinking, calls));

        let (mut structure, splitter) = match (&self.tools.choice, format) {
            (ToolChoice::None, None) => unconstrained(None),
            (ToolChoice::None, format) => (format, under_constraint(None)),
            (choice @ (ToolChoice::Required | ToolChoice::Named(_)), _) => {
                let calls =
                    self.tools.calls(if *choice == ToolChoice::Required { &FORCED_LIST } else { &FORCED_ARGUMENTS });
                let structure = Structure { parameter: "tool_choice".into(), constraint: self.tools.constraint() };
                (Some(structure), under_constraint(Some(calls)))
            }
            (ToolChoice::Auto, Some(Structure { parameter, constraint })) => {
                let tokens = model.call_tokens.as_ref().ok_or_else(unknown_format)?;
                let constraint = tokens.calls_or(self.tools.constraint(), Some(constraint), reasoning.is_some());
                let splitter = under_constraint(None).until_opened(self.tools.calls(&FORCED_LIST));
                (Some(Structure { parameter, constraint }), splitter)
            }
            (ToolChoice::Auto, None) => {
                let calls = self.tools.calls(model.format.calls.ok_or_else(unknown_format)?);
                let keeps_reasoning =
                    model.format.reasoning.is_none() || (reasoning.is_some() && self.thinking != Thinking::Never);
                let can_constrain = keeps_reasoning && !self.is_continued && !strict_tools.is_empty();
                match model.call_tokens.as_ref().filter(|tokens| tokens.is_unmistakable && can_constrain) {
                    Some(tokens) => {
                        let constraint = tokens.calls_or(self.tools.constraint(), None, reasoning.is_some());
                        let opened = Calls { format: &FORCED_LIST, ..calls.clone() };
                        let splitter = under_constraint(Some(calls)).until_opened(opened);
                        (Some(Structure { parameter: "tools".into(), constraint }), splitter)
                    }
                    None => unconstrained(Some(calls)),
                }
            }
        };
        if let Some(tokens) = reasoning {
            structure = structure.map(|it| Structure { constraint: tokens.defer(it.constraint, self.thinking), ..it });
        }
        Ok((self.prompt, Arc::new(Settings { structure, splitter, strict_tools, ..settings })))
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
