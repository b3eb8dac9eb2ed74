//! The tokens between which a model may reason before a constraint begins.

use plimsoll_protocol::{Constraint, TokenId};
use plimsoll_text::Tokenizer;

use super::markup::{ReasoningFormat, Thinking};

pub(crate) struct ReasoningTokens {
    opening: Vec<TokenId>,
    closing: Vec<TokenId>,
    answer_opening: Option<Vec<TokenId>>,
    line_breaks: Vec<TokenId>,
}

impl ReasoningTokens {
    /// Each marker must start with an added token. Ordinary text can be cut into tokens in many ways.
    pub(super) fn new(format: &ReasoningFormat, tokenizer: &Tokenizer, vocab: usize) -> Option<Self> {
        let encode = |text: &str| {
            let tokens = tokenizer.encode(text, false).ok()?;
            (tokens.iter().all(|&token| (token as usize) < vocab) && tokenizer.decode(&tokens) == text)
                .then_some(tokens)
        };
        let marker = |text| encode(text).filter(|tokens| tokenizer.is_added(tokens[0]));
        let line_breaks = ["\n", "\n\n"].into_iter().filter_map(encode).filter(|tokens| tokens.len() == 1);
        Some(Self {
            opening: marker(format.opening)?,
            closing: marker(format.closing)?,
            answer_opening: format.answer_opening.and_then(marker),
            line_breaks: line_breaks.flatten().collect(),
        })
    }

    /// Makes `answer` wait for the end of the reasoning.
    pub(crate) fn defer(&self, answer: Constraint, thinking: Thinking) -> Constraint {
        let (opening, closing) = match (thinking, &self.answer_opening) {
            (Thinking::Never, None) => return answer,
            // With no closing marker, there is no reasoning to close.
            (Thinking::Never, Some(opening)) => (opening.clone(), Vec::new()),
            (Thinking::Perhaps, _) => (self.opening.clone(), self.closing.clone()),
            (Thinking::Now, _) => (Vec::new(), self.closing.clone()),
        };
        let line_breaks = self.line_breaks.clone();
        Constraint::AfterReasoning { opening, closing, line_breaks, answer: Box::new(answer) }
    }
}
