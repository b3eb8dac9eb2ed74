//! Embeddings and reranking, as OpenAI, Cohere, Jina, vLLM and Text Embeddings Inference spell them.

pub(crate) mod embed;
pub(crate) mod rerank;

use std::sync::{Arc, OnceLock};

use plimsoll_http::{Dialect, Event};

use crate::answer::Answer;
use crate::dialect::common::{Fields, Parsed, Reply};
use crate::error::ApiError;
use crate::request::cache_scope::CacheSalt;
use crate::request::{Delivery, Request, Settings};
use crate::text::{Delta, Input, InputOptions, PoolerText, Prompt, TextModel};

/// It is tokenized with each input.
const MAX_INSTRUCTION: usize = 4 << 10;

fn pooler(model: &TextModel) -> Result<&PoolerText, ApiError> {
    model.pooler.as_ref().ok_or_else(|| ApiError::invalid("model", "the model gives no vectors"))
}

/// Each server has its own way to ask for these, and a client's is honoured on any route.
fn options(
    fields: &Fields,
    pooler: &PoolerText,
    field: &'static str,
    dialect: Dialect,
) -> Result<InputOptions, ApiError> {
    let to_fit = fields.get("truncate_prompt_tokens")? == Some(-1.0);
    let given = if to_fit { None } else { fields.positive("truncate_prompt_tokens")? };
    let to_fit = to_fit | fields.flag("truncate", false)? | fields.flag("truncation", false)?;
    let mut keeps_end = false;
    for name in ["truncation_side", "truncation_direction"] {
        match fields.get::<String>(name)?.map(|side| side.to_lowercase()).as_deref() {
            None | Some("right") => {}
            Some("left") => keeps_end = true,
            Some(_) => return Err(ApiError::invalid(name, format!("{name} must be \"left\" or \"right\""))),
        }
    }
    Ok(InputOptions {
        field,
        instruction: instruction(fields, pooler)?,
        query: None,
        truncation: given.or(to_fit.then_some(usize::MAX)),
        remedy: if dialect == Dialect::Tgi { "truncate to true" } else { "truncate_prompt_tokens to -1" },
        keeps_end,
        document_tokens: None,
        tokenized_query: OnceLock::new(),
    })
}

fn instruction(fields: &Fields, PoolerText { settings, .. }: &PoolerText) -> Result<String, ApiError> {
    let (name, text) = match (fields.get::<String>("instruction")?, fields.get::<String>("prompt_name")?) {
        (Some(_), Some(_)) => {
            return Err(ApiError::invalid("instruction", "give instruction or prompt_name, not both"));
        }
        (Some(text), None) if text.len() > MAX_INSTRUCTION => {
            let problem = format!("instruction has {} bytes, but the limit is {MAX_INSTRUCTION}", text.len());
            return Err(ApiError::invalid("instruction", problem));
        }
        (Some(text), None) => ("instruction", text),
        (None, None) => return Ok(settings.default_prompt.clone()),
        (None, Some(name)) => {
            let known = Vec::from_iter(settings.prompts.keys());
            let unknown = || {
                ApiError::invalid(
                    "prompt_name",
                    format!("prompt_name is {name:.60?}, but the model's prompts are {known:?}"),
                )
            };
            ("prompt_name", settings.prompts.get(&name).ok_or_else(unknown)?.clone())
        }
    };
    if settings.excludes_prompt && !text.is_empty() {
        let problem =
            format!("{name} is not supported with a model whose pooling leaves the prompt out (include_prompt)");
        return Err(ApiError::invalid(name, problem));
    }
    Ok(text)
}

/// A request for a vector of each of `given`. `write` makes the reply of those, and holds `repeated` bytes to do so.
fn request(
    fields: &Fields,
    (given, options): (Vec<Prompt>, InputOptions),
    (dialect, repeated): (Dialect, usize),
    write: impl Fn(&Answer, &[Delta]) -> String + Send + 'static,
) -> Parsed {
    let (options, settings) =
        (Arc::new(options), Settings::to_pool(fields.cache_salt(CacheSalt::default())?, repeated));
    let input = |(index, given)| Input { index, given: Box::new(given), options: Arc::clone(&options) };
    let prompts = given.into_iter().enumerate().map(|it| (Prompt::Input(input(it)), Arc::clone(&settings))).collect();
    Ok((Request { model: fields.get("model")?, prompts, delivery: Delivery::Whole }, Box::new(Whole(dialect, write))))
}

/// A reply that is never streamed.
struct Whole<F>(Dialect, F);

impl<F: Fn(&Answer, &[Delta]) -> String + Send> Reply for Whole<F> {
    fn dialect(&self) -> Dialect {
        self.0
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        self.1(answer, choices)
    }

    fn events(&mut self, _: &Answer, _: &mut Delta) -> Vec<Event> {
        unreachable!("its request is for a whole answer")
    }
}
