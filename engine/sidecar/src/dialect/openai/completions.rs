//! `/v1/completions`.

use std::sync::Arc;

use plimsoll_plan::Tokens;
use plimsoll_text::Tokenizer;
use serde::Serialize;

use super::reply::{Endpoint, Envelopes};
use super::{logprobs, parameters};
use crate::dialect::common::{Fields, Parsed};
use crate::request::{Length, Request, Settings};
use crate::text::{Delta, TextModel};

const DEFAULT_MAX_TOKENS: Tokens = Tokens(16);

struct Completions {
    echo: bool,
}

#[derive(Serialize)]
struct Content {
    text: String,
}

pub(crate) fn parse(fields: &Fields, model: &TextModel) -> Parsed {
    fields.refuse(&[("suffix", &["\"\""])])?;
    let (echo, logprobs) = (fields.flag("echo", false)?, fields.count("logprobs")?);
    let shared = parameters::settings(fields, model)?;
    let settings = Arc::new(Settings {
        length: Length::given_or(fields.count("max_tokens")?, DEFAULT_MAX_TOKENS.max(shared.min_tokens)),
        echo,
        logprobs,
        prompt_logprobs: shared.prompt_logprobs.or(logprobs.filter(|_| echo)),
        ..shared
    });
    let reply = Envelopes::new(Completions { echo }, fields, &settings)?;
    let (prompts, _) = fields.prompts("prompt", fields.flag("add_special_tokens", true)?)?;
    let prompts = prompts.into_iter().map(|prompt| (prompt, Arc::clone(&settings))).collect();
    Ok((Request { model: fields.get("model")?, prompts, delivery: fields.delivery()? }, Box::new(reply)))
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];
    const IS_CHAT: bool = false;

    fn content<'a>(&self, delta: &'a Delta, _: bool) -> impl Serialize + use<'a> {
        Content { text: delta.echoed_text() }
    }

    fn logprobs<'a>(&self, tokenizer: &'a Tokenizer, delta: &'a Delta) -> impl Serialize + use<'a> {
        let echoed = if self.echo { &delta.prompt[..] } else { &[] };
        logprobs::columns(tokenizer, echoed.iter().chain(&delta.tokens))
    }
}
