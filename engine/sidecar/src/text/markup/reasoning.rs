//! Keeps what a model writes between `<think>` and `</think>` apart from its answer.

use plimsoll_text::ChatTemplate;

use super::marker::seek;

const OPENING: &str = "<think>";
const CLOSING: &str = "</think>";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Thinking {
    /// Not in the rest of this answer.
    #[default]
    Never,
    /// If the answer opens with the tag.
    Perhaps,
    /// Until the closing tag.
    Now,
}

impl Thinking {
    /// How the answer to `prompt` starts. Some templates open the tag themselves.
    pub(crate) fn after(prompt: &str, template: &ChatTemplate) -> Self {
        if !template.source_for_tools().is_some_and(|source| source.contains(CLOSING) || source.contains(OPENING)) {
            Self::Never
        } else if prompt.trim_end().ends_with(OPENING) {
            Self::Now
        } else {
            Self::Perhaps
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct ThoughtReader {
    thinking: Thinking,
    held: String,
    /// The white space after a tag belongs to neither part.
    is_after_tag: bool,
}

impl ThoughtReader {
    pub(super) fn new(thinking: Thinking) -> Self {
        Self { thinking, held: String::new(), is_after_tag: thinking == Thinking::Now }
    }

    pub(super) fn markers(&self) -> &'static [&'static str] {
        if self.thinking == Thinking::Never { &[] } else { &[OPENING, CLOSING] }
    }

    /// Adds to `reasoning`, and returns the rest of what is certain.
    pub(super) fn pass(&mut self, text: String, is_last: bool, reasoning: &mut String) -> String {
        if self.thinking == Thinking::Never && !self.is_after_tag {
            return text;
        }
        let mut answer = String::new();
        for character in text.chars() {
            self.is_after_tag &= character.is_whitespace();
            match self.thinking {
                _ if self.is_after_tag => {}
                Thinking::Never => answer.push(character),
                Thinking::Perhaps if seek(OPENING, &mut self.held, character, &mut answer) => self.enter(Thinking::Now),
                Thinking::Perhaps if !answer.is_empty() => {
                    answer += &std::mem::take(&mut self.held);
                    self.thinking = Thinking::Never;
                }
                Thinking::Now if seek(CLOSING, &mut self.held, character, reasoning) => self.enter(Thinking::Never),
                Thinking::Perhaps | Thinking::Now => {}
            }
        }
        if is_last {
            *if self.thinking == Thinking::Now { reasoning } else { &mut answer } += &self.held;
        }
        answer
    }

    fn enter(&mut self, thinking: Thinking) {
        *self = Self { thinking, held: String::new(), is_after_tag: true };
    }
}
