//! The tokens by which a model reasons before a constraint begins, or turns from its answer to tool calls.

use plimsoll_protocol::{Constraint, TokenId};
use plimsoll_text::Tokenizer;

use super::markup::{CallFormat, ReasoningFormat, Thinking};

pub(crate) struct ReasoningTokens {
    opening: Vec<TokenId>,
    closing: Vec<TokenId>,
    answer_opening: Option<Vec<TokenId>>,
    line_breaks: Vec<TokenId>,
}

impl ReasoningTokens {
    /// Each marker must start with an added token. Ordinary text can be cut into tokens in many ways.
    pub(super) fn new(format: &ReasoningFormat, tokenizer: &Tokenizer, vocab: usize) -> Option<Self> {
        let encode = |text| encode(text, tokenizer, vocab);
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

pub(crate) struct CallTokens {
    opening: Vec<TokenId>,
    instead_of: Option<TokenId>,
    /// Whether its first token can mean nothing else, and so may also come in the middle of any text.
    pub is_unmistakable: bool,
}

impl CallTokens {
    pub(super) fn new(format: &CallFormat, tokenizer: &Tokenizer, vocab: usize) -> Option<Self> {
        let text = format.constrained_opener.or(format.openers.first().copied())?;
        let added = tokenizer.id_of(text).filter(|&token| (token as usize) < vocab);
        let opening = added.map(|token| vec![token]).or_else(|| encode(text, tokenizer, vocab))?;
        let instead_of = format.instead_of.and_then(|text| encode(text, tokenizer, vocab)?.first().copied());
        Some(Self { opening, instead_of, is_unmistakable: added.is_some() || instead_of.is_some() })
    }

    /// `has_markers` says whether it will be [deferred](ReasoningTokens::defer).
    pub(crate) fn calls_or(&self, calls: Constraint, answer: Option<Constraint>, has_markers: bool) -> Constraint {
        let (opening, instead_of) = (self.opening.clone(), self.instead_of.filter(|_| has_markers));
        Constraint::CallsOr { opening, instead_of, calls: Box::new(calls), answer: answer.map(Box::new) }
    }
}

fn encode(text: &str, tokenizer: &Tokenizer, vocab: usize) -> Option<Vec<TokenId>> {
    let tokens = tokenizer.encode(text, false).ok()?;
    (tokens.iter().all(|&token| (token as usize) < vocab) && tokenizer.decode(&tokens) == text).then_some(tokens)
}
