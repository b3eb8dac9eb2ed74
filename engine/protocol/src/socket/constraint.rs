//! A form that a request's output must have.

use serde::{Deserialize, Serialize};

use crate::{Refusal, TokenId};

/// What the whole text of the output must be. Special tokens are not text, so no constraint allows one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Constraint {
    /// JSON that this schema, itself JSON, accepts. Properties come in the schema's order.
    JsonSchema(String),
    /// Any JSON object.
    JsonObject,
    /// A match of this regular expression, from its start to its end.
    Regex(String),
    /// One of these.
    Choice(Vec<String>),
    /// A sentence of this grammar, in llguidance's variant of Lark.
    Lark(String),
    /// A JSON list of at least one `{"name": .., "arguments": ..}`.
    ToolCalls {
        /// Each tool's name, and the JSON schema of its arguments.
        tools: Vec<(String, String)>,
        /// Whether the list may have more than one call.
        are_parallel: bool,
    },
    /// Reasoning in any text, and then an answer. The markers round the reasoning may be special tokens.
    AfterReasoning {
        /// The model may start with these, or go straight to the answer. With none, it is reasoning already.
        opening: Vec<TokenId>,
        /// The first of these ends the reasoning, and the rest must follow.
        closing: Vec<TokenId>,
        /// One of these may come before the answer, as it did in training.
        line_breaks: Vec<TokenId>,
        /// Of one of the other kinds.
        answer: Box<Self>,
    },
    /// Tool calls if the model opens them, and otherwise an answer.
    CallsOr {
        /// The first of these opens the calls, and the rest must follow. They may be special tokens.
        opening: Vec<TokenId>,
        /// Where the model chooses within the markers of [`Self::AfterReasoning`]: the token that would lead to the answer.
        instead_of: Option<TokenId>,
        /// [`Self::ToolCalls`].
        calls: Box<Self>,
        /// With none, the answer is any text, and the calls may also come after it.
        answer: Option<Box<Self>>,
    },
}

impl Constraint {
    /// The limit on [`Self::size`].
    pub const MAX_BYTES: usize = 128 << 10;

    /// The part that constrains text.
    pub fn answer(&self) -> &Self {
        if let Self::AfterReasoning { answer, .. } = self { answer } else { self }
    }

    /// Whether it leaves the answer's text free, and constrains only tool calls.
    pub fn allows_any_text(&self) -> bool {
        matches!(self.answer(), Self::CallsOr { answer: None, .. })
    }

    /// The JSON schema of the arguments of `tool`, or with none that of the answer.
    pub fn schema(&self, tool: Option<&str>) -> Option<&str> {
        match self.answer() {
            Self::JsonSchema(schema) => Some(schema),
            Self::ToolCalls { tools, .. } => tools.iter().find(|(name, _)| Some(&**name) == tool).map(|it| &*it.1),
            Self::CallsOr { calls, .. } if tool.is_some() => calls.schema(tool),
            Self::CallsOr { answer, .. } => answer.as_ref()?.schema(None),
            _ => None,
        }
    }

    /// What messages call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::JsonSchema(_) | Self::JsonObject => "JSON schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "list of choices",
            Self::Lark(_) => "grammar",
            Self::ToolCalls { .. } | Self::CallsOr { answer: None, .. } => "list of tools",
            Self::CallsOr { .. } => "format with its tools",
            Self::AfterReasoning { answer, .. } => answer.name(),
        }
    }

    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::JsonSchema(text) | Self::Regex(text) | Self::Lark(text) => text.len(),
            Self::JsonObject => 0,
            Self::Choice(choices) => choices.iter().map(|choice| size_of::<String>() + choice.len()).sum(),
            Self::ToolCalls { tools, .. } => {
                tools.iter().map(|tool| size_of_val(tool) + tool.0.len() + tool.1.len()).sum()
            }
            Self::AfterReasoning { opening, closing, line_breaks, answer } => {
                size_of::<TokenId>() * (opening.len() + closing.len() + line_breaks.len()) + answer.size()
            }
            Self::CallsOr { opening, calls, answer, .. } => {
                size_of_val(&opening[..]) + calls.size() + answer.as_ref().map_or(0, |answer| answer.size())
            }
        }
    }

    /// Refuses one that is empty or too large. Only compiling it shows whether it is valid.
    pub fn check(&self) -> Result<(), Refusal> {
        let (name, most) = (self.name(), Self::MAX_BYTES);
        let problem = match self.size() {
            _ if self.answer().size() == 0 && *self.answer() != Self::JsonObject => format!("the {name} is empty"),
            size if size > most => format!("the {name} takes {size} bytes, but the limit is {most}"),
            _ => return Ok(()),
        };
        Err(Refusal::invalid("response_format", problem))
    }
}
