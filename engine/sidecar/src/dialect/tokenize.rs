//! `/tokenize` and `/detokenize`, which need no worker.

use plimsoll_plan::{Bytes, Limits, RequestBudget};
use plimsoll_protocol::TokenId;
use serde::Serialize;
use serde_json::json;

use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Fields, decode};
use crate::dialect::openai;
use crate::error::ApiError;
use crate::text::{Prompt, TextModel, prompt};

/// Gives the JSON that answers a body, within a budget for the work.
pub(crate) type Converter = fn(&Fields, &TextModel, &Limits, Bytes) -> Result<String, ApiError>;

/// In vLLM's shape, or for `inputs` in TGI's.
pub(crate) fn tokenize(fields: &Fields, model: &TextModel, limits: &Limits, budget: Bytes) -> Result<String, ApiError> {
    #[derive(Serialize)]
    struct Tokenized<'a, S> {
        count: usize,
        max_model_len: usize,
        tokens: &'a [TokenId],
        token_strs: Option<S>,
    }
    if let Some(inputs) = fields.raw("inputs") {
        return spans(&decode::<String>("inputs", inputs)?, model, limits, budget);
    }
    let prompt = match fields.raw("messages") {
        Some(_) => openai::chat::prompt(fields, model)?,
        None => Prompt::Text {
            text: decode("prompt", fields.required("prompt")?)?,
            add_special_tokens: fields.flag("add_special_tokens", true)?,
        },
    };
    let tokens = &prompt::tokenize(&prompt, None, model, limits, budget)?;
    let spellings = Array(tokens.iter().map(|&token| model.tokenizer.spelling(token)));
    let token_strs = fields.flag("return_token_strs", false)?.then_some(spellings);
    Ok(json::write(&Tokenized { count: tokens.len(), max_model_len: limits.max_context.0, tokens, token_strs }))
}

fn spans(text: &str, model: &TextModel, limits: &Limits, budget: Bytes) -> Result<String, ApiError> {
    prompt::affordable(text, prompt::Keep::All, |part| model.tokenizer.encode(&text[part], false), limits, budget)?;
    let spans = model.tokenizer.encode_with_spans(text).map_err(prompt::untokenizable)?;
    let characters: Vec<char> = text.chars().collect();
    Ok(json::write(&Array(spans.iter().map(|(id, span)| {
        let text = String::from_iter(characters.get(span.clone()).unwrap_or_default());
        json!({"id": id, "text": text, "start": span.start, "stop": span.end})
    }))))
}

pub(crate) fn detokenize(fields: &Fields, model: &TextModel, _: &Limits, budget: Bytes) -> Result<String, ApiError> {
    let tokens: Vec<TokenId> = decode("tokens", fields.required("tokens")?)?;
    let most = budget.as_usize() / RequestBudget::TEXT_PER_TOKEN.as_usize();
    if tokens.len() > most {
        return Err(ApiError::invalid("tokens", format!("{} tokens are over the limit of {most}", tokens.len())));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= model.vocab) {
        let problem = format!("tokens has the token id {token}, but the model's ids are below {}", model.vocab);
        return Err(ApiError::invalid("tokens", problem));
    }
    Ok(json!({"prompt": model.tokenizer.decode(&tokens)}).to_string())
}
