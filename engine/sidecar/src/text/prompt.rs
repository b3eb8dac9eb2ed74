//! Tokenizes a prompt within the budget. The tokenizer takes hundreds of bytes for each token that it makes.

use std::ops::Range;

use plimsoll_plan::{Bytes, Limits, RequestBudget};
use plimsoll_protocol::TokenId;
use plimsoll_text::ChatPrompt;

use super::{Input, TextModel};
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
    /// What is to be embedded or scored.
    Input(Input),
}

/// Which part of a long text is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Keep {
    All,
    First(usize),
    Last(usize),
}

impl Keep {
    pub(crate) fn of(self, tokens: &[TokenId]) -> &[TokenId] {
        match self {
            Self::All => tokens,
            Self::First(count) => &tokens[..count.min(tokens.len())],
            Self::Last(count) => &tokens[tokens.len().saturating_sub(count)..],
        }
    }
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

/// The prompt's tokens, or the last `keep` of them. An input has its own way to be cut.
pub(crate) fn tokenize(
    prompt: &Prompt,
    keep: Option<usize>,
    model: &TextModel,
    limits: &Limits,
    budget: Bytes,
) -> Result<Vec<TokenId>, ApiError> {
    let keep = keep.map_or(Keep::All, Keep::Last);
    let encode = |text: &str, add_special_tokens, encode: &dyn Fn(Range<usize>, bool) -> Encoded| {
        let part = affordable(text, keep, |part| encode(part, false), limits, budget)?;
        Ok(keep.of(&encode(part, add_special_tokens).map_err(untokenizable)?).to_vec())
    };
    let TextModel { tokenizer, special_tokens, .. } = model;
    match prompt {
        Prompt::Tokens(tokens) => Ok(keep.of(tokens).to_vec()),
        Prompt::Input(input) => Ok(input.tokenize(model, limits, budget)?.0),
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

/// The bytes of `text` that must be tokenized for the tokens to `keep`. It is refused if that would pass the budget,
/// which is well above a full context.
pub(crate) fn affordable(
    text: &str,
    keep: Keep,
    encode: impl Fn(Range<usize>) -> Encoded,
    limits: &Limits,
    budget: Bytes,
) -> Result<Range<usize>, ApiError> {
    if cost(text.len(), text.len()) <= budget {
        return Ok(0..text.len());
    }
    let (mut counted, mut tokens) = (0, 0);
    let wanted = if let Keep::First(count) | Keep::Last(count) = keep { count } else { usize::MAX };
    while counted < text.len() && tokens < wanted.saturating_add(CUT_MARGIN) {
        let part = match (keep, text.len() - counted) {
            (Keep::First(_), _) => counted..text.floor_char_boundary(counted + PART),
            (_, end) => text.floor_char_boundary(end.saturating_sub(PART))..end,
        };
        counted += part.len();
        tokens += encode(part).map_err(untokenizable)?.len();
        if cost(counted, tokens) > budget {
            return Err(ApiError::TooLong(format!(
                "the prompt is too long to tokenize: {counted} of its {} bytes make about {tokens} tokens, \
                 and the maximum context length is {} tokens",
                text.len(),
                limits.max_context.0
            )));
        }
    }
    Ok(if let Keep::First(_) = keep { 0..counted } else { text.len() - counted..text.len() })
}
