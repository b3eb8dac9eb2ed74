//! The tokens between which a model may reason before a constraint begins.

use plimsoll_protocol::{Constraint, TokenId};
use plimsoll_text::Tokenizer;

use super::markup::{ReasoningFormat, Thinking};

pub(crate) struct ReasoningTokens {
    opening: Vec<TokenId>,
    closing: Vec<TokenId>,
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
            line_breaks: line_breaks.flatten().collect(),
        })
    }

    /// Makes `answer` wait for the end of the reasoning.
    pub(crate) fn defer(&self, answer: Constraint, thinking: Thinking) -> Constraint {
        let opening = match thinking {
            Thinking::Never => return answer,
            Thinking::Perhaps => self.opening.clone(),
            Thinking::Now => Vec::new(),
        };
        let (closing, line_breaks) = (self.closing.clone(), self.line_breaks.clone());
        Constraint::AfterReasoning { opening, closing, line_breaks, answer: Box::new(answer) }
    }
}
