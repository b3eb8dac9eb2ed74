//! Tokenizes a prompt within the budget. The tokenizer takes hundreds of bytes for each token that it makes.

use std::ops::Range;

use plimsoll_plan::{Bytes, Limits, RequestBudget};
use plimsoll_protocol::TokenId;
use plimsoll_text::ChatPrompt;

use super::TextModel;
use crate::error::ApiError;

/// A longer text is first counted in parts of this size.
const PART: usize = 8 << 10;
/// A cut in a text changes the tokens near it, so it is made at least this many before those that are kept.
const CUT_MARGIN: usize = 256;
/// What a chat template may add to a short body.
const TEMPLATE_OVERHEAD: usize = 2 << 10;

pub(crate) enum Prompt {
    /// The answer continues it.
    Text {
        text: String,
        add_special_tokens: bool,
    },
    /// A rendered chat. The answer is a text of its own, unless it continues the last message.
    Turn {
        chat: ChatPrompt,
        add_special_tokens: bool,
        is_continued: bool,
    },
    Tokens(Vec<TokenId>),
}

type Encoded = Result<Vec<TokenId>, String>;

fn cost(bytes: usize, tokens: usize) -> Bytes {
    RequestBudget::TEXT_PER_BYTE * bytes + RequestBudget::TEXT_PER_TOKEN * tokens
}

/// The most that parsing and tokenizing a body can take: each of its bytes may be a token.
pub(crate) fn worst_cost(body: usize) -> Bytes {
    let text = body + TEMPLATE_OVERHEAD;
    Bytes(body as u64) * RequestBudget::PARSE_FACTOR + cost(text, text)
}

/// The prompt's tokens, or the last `keep` of them.
pub(crate) fn tokenize(
    prompt: &Prompt,
    keep: Option<usize>,
    model: &TextModel,
    limits: &Limits,
    budget: Bytes,
) -> Result<Vec<TokenId>, ApiError> {
    let last = |tokens: &[TokenId]| tokens[tokens.len().saturating_sub(keep.unwrap_or(usize::MAX))..].to_vec();
    let encode = |text: &str, add_special_tokens, encode: &dyn Fn(Range<usize>, bool) -> Encoded| {
        let start = affordable(text, keep, |part| encode(part, false), limits, budget)?;
        Ok(last(&encode(start..text.len(), add_special_tokens).map_err(untokenizable)?))
    };
    let TextModel { tokenizer, special_tokens, .. } = model;
    match prompt {
        Prompt::Tokens(tokens) => Ok(last(tokens)),
        Prompt::Text { text, add_special_tokens } => {
            encode(text, *add_special_tokens, &|part, add_bos| tokenizer.encode(&text[part], add_bos))
        }
        Prompt::Turn { chat, add_special_tokens, .. } => {
            let bos = model.template.bos_token().and_then(|bos| tokenizer.id_of(bos));
            let add_bos = *add_special_tokens && (bos.is_none() || chat.opening_token() != bos);
            encode(chat.text(), add_bos, &|part, add_bos| chat.encode(part, tokenizer, special_tokens, add_bos))
        }
    }
}

pub(crate) fn untokenizable(problem: String) -> ApiError {
    ApiError::invalid("prompt", format!("the prompt cannot be tokenized: {problem}"))
}

/// The byte from which `text` must be tokenized for its last `keep` tokens. It is refused if that would pass the
/// budget, which is well above a full context.
pub(crate) fn affordable(
    text: &str,
    keep: Option<usize>,
    encode: impl Fn(Range<usize>) -> Encoded,
    limits: &Limits,
    budget: Bytes,
) -> Result<usize, ApiError> {
    if cost(text.len(), text.len()) <= budget {
        return Ok(0);
    }
    let (mut start, mut tokens) = (text.len(), 0);
    while start > 0 && keep.is_none_or(|keep| tokens < keep.saturating_add(CUT_MARGIN)) {
        let end = start;
        start = text.floor_char_boundary(end.saturating_sub(PART));
        tokens += encode(start..end).map_err(untokenizable)?.len();
        let counted = text.len() - start;
        if cost(counted, tokens) > budget {
            return Err(ApiError::TooLong(format!(
                "the prompt is too long to tokenize: {counted} of its {} bytes make about {tokens} tokens, \
                 and the maximum context length is {} tokens",
                text.len(),
                limits.max_context.0
            )));
        }
    }
    Ok(start)
}
