//! The ways in which models write tool calls.

use plimsoll_text::ChatTemplate;

/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// The whole answer is `{"name": …, "parameters": {…}}`, or several with `;` between.
    Llama3,
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>` for each. Qwen writes this too.
    Hermes,
    /// `[TOOL_CALLS] [{"name": …, "arguments": {…}}, …]`, or `[TOOL_CALLS]name[ARGS]{…}` for each.
    Mistral,
}

impl CallFormat {
    /// The format in which the template writes the calls of earlier turns, if it shows the model its tools.
    pub(crate) fn of(template: &ChatTemplate) -> Option<Self> {
        let source = template.source_for_tools().filter(|source| source.contains("tools"))?;
        if source.contains("<tool_call>") {
            // Qwen3-Coder has XML between the same tags.
            return (!source.contains("<function=")).then_some(Self::Hermes);
        }
        let marks = [("[TOOL_CALLS]", Self::Mistral), ("ipython", Self::Llama3)];
        marks.into_iter().find(|(mark, _)| source.contains(mark)).map(|(_, format)| format)
    }

    /// The first opens a call.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Llama3 => &[],
            Self::Hermes => &["<tool_call>", "</tool_call>"],
            Self::Mistral => &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        }
    }

    pub(crate) fn new_id(format: Option<Self>) -> String {
        let (prefix, length) = if format == Some(Self::Mistral) { ("", MISTRAL_ID) } else { ("call_", 24) };
        prefix.chars().chain((0..length).map(|_| fastrand::alphanumeric())).collect()
    }

    /// An id from an earlier turn, which another server may have made, as the template takes it.
    pub(crate) fn fit_id(self, id: String) -> String {
        if self != Self::Mistral {
            return id;
        }
        let end: Vec<char> = id.chars().rev().filter(char::is_ascii_alphanumeric).take(MISTRAL_ID).collect();
        format!("{:0>MISTRAL_ID$}", end.into_iter().rev().collect::<String>())
    }
}
