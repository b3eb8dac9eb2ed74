//! Makes tokens of a text to embed, or of a query and a document to score, as sentence-transformers does.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use plimsoll_checkpoint::TextSettings;
use plimsoll_model::{Model, Task};
use plimsoll_plan::{Bytes, Limits, grouped};
use plimsoll_protocol::{Failure, TokenId};
use plimsoll_text::{ChatOptions, ChatPrompt, ChatTemplate, Message, SpecialTokens, Tokenizer, Turn};
use serde_json::json;

use super::TextModel;
use super::prompt::{self, Keep, Prompt, untokenizable};
use crate::error::ApiError;

/// What Qwen3-Reranker was trained on. Its own chat template is that of the chat model, which has no such form.
const QWEN_RERANKER: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: {{ messages[0].content if messages | length > 2 \
    else 'Given a web search query, retrieve relevant passages that answer the query' }}\n\
    <Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n\
    <|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";

/// The text side of a model that pools.
pub(crate) struct PoolerText {
    pub task: Task,
    /// The values in a vector.
    pub width: usize,
    pub normalizes: bool,
    pub settings: TextSettings,
    /// What takes the place of the model's own template.
    template: Option<(ChatTemplate, SpecialTokens)>,
}

impl PoolerText {
    pub(crate) fn new(model: &Model, settings: TextSettings, tokenizer: &Tokenizer) -> Result<Option<Self>, Failure> {
        let Some(pooler) = &model.pooler else { return Ok(None) };
        let is_qwen = model.encoder.is_none() && tokenizer.id_of("<|im_start|>").is_some();
        let template =
            (pooler.task == Task::Rerank && is_qwen && !settings.is_chat).then(|| ChatTemplate::new(QWEN_RERANKER));
        let template =
            template.map(|it| SpecialTokens::new(tokenizer, &it).map(|special| (it, special))).transpose()?;
        Ok(Some(Self {
            task: pooler.task,
            width: pooler.width(model.hidden),
            normalizes: pooler.normalizes,
            settings,
            template,
        }))
    }
}

/// What the inputs of one request share.
pub(crate) struct InputOptions {
    /// The field that has them.
    pub field: &'static str,
    /// What goes before each text, or before the query.
    pub instruction: String,
    pub query: Option<String>,
    /// The most tokens to cut an input to. With none, one that is too long is refused.
    pub truncation: Option<usize>,
    /// How the client could have asked for that.
    pub remedy: &'static str,
    /// Whether it is the start that is cut.
    pub keeps_end: bool,
    /// The most tokens to cut a document to, before it meets the query.
    pub document_tokens: Option<usize>,
    /// Made for the first document, since a long query would otherwise cost its length for each.
    pub tokenized_query: OnceLock<Result<Part<'static>, ApiError>>,
}

pub(crate) struct Input {
    /// Among those of its request.
    pub index: usize,
    /// A text, or ids that are taken as they are.
    pub given: Box<Prompt>,
    pub options: Arc<InputOptions>,
}

/// A text, and as many of its ids as may be wanted.
pub(crate) struct Part<'a> {
    text: Cow<'a, str>,
    ids: Vec<TokenId>,
    is_whole: bool,
}

impl Input {
    /// Its tokens, and where those of the second type start.
    pub(crate) fn tokenize(
        &self,
        model: &TextModel,
        limits: &Limits,
        budget: Bytes,
    ) -> Result<(Vec<TokenId>, Option<usize>), ApiError> {
        let InputOptions { field, truncation, remedy, .. } = &*self.options;
        let most = truncation.unwrap_or(usize::MAX).min(limits.max_context.0);
        let place = format!("{field}[{}]", self.index);
        let placed = |error| match error {
            ApiError::TooLong(why) if truncation.is_none() => {
                ApiError::TooLong(format!("{place}: {why}: shorten it, or set {remedy}"))
            }
            ApiError::TooLong(why) => ApiError::TooLong(format!("{place}: {why}")),
            other => other.within(field, self.index),
        };
        let (tokens, second) = match &*self.given {
            Prompt::Text { text, .. } => self.tokenize_text(text, most, model, limits, budget).map_err(placed)?,
            Prompt::Tokens(ids) if let Some(id) = ids.iter().find(|&&id| id as usize >= model.vocab) => {
                let problem = format!("{place} has the token id {id}, but the model's ids are below {}", model.vocab);
                return Err(ApiError::invalid(field, problem));
            }
            other => (
                self.keep(truncation.map(|_| most)).of(&prompt::tokenize(other, None, model, limits, budget)?).to_vec(),
                None,
            ),
        };
        let count = grouped(tokens.len());
        match truncation {
            _ if tokens.is_empty() => Err(ApiError::invalid(field, format!("{place} is empty"))),
            _ if tokens.len() <= most => Ok((tokens, second)),
            Some(_) => {
                Err(ApiError::TooLong(format!("{place} cannot be cut to {most} tokens: the model's own take {count}")))
            }
            None => {
                let with = if self.options.query.is_some() { " with the query" } else { "" };
                let limit = format!("the maximum context length is {} tokens", limits.max_context);
                Err(ApiError::TooLong(format!(
                    "{place} has {count} tokens{with}, but {limit}: shorten it, or set {remedy}"
                )))
            }
        }
    }

    fn keep(&self, count: Option<usize>) -> Keep {
        count.map_or(Keep::All, if self.options.keeps_end { Keep::Last } else { Keep::First })
    }

    fn tokenize_text<'a>(
        &'a self,
        text: &'a str,
        most: usize,
        model: &TextModel,
        limits: &Limits,
        budget: Bytes,
    ) -> Result<(Vec<TokenId>, Option<usize>), ApiError> {
        let (InputOptions { instruction, query, truncation, document_tokens, .. }, tokenizer) =
            (&*self.options, &model.tokenizer);
        let PoolerText { settings, template, .. } =
            model.pooler.as_ref().expect("only a model that pools is given inputs");
        let own = settings.is_chat.then_some((&model.template, &model.special_tokens));
        let template = template.as_ref().map(|(template, special)| (template, special)).or(own);

        let part = |index: usize, text: Cow<'a, str>| {
            // In a template the instruction is a message of its own.
            let is_prefixed = index == 0 && template.is_none() && !instruction.is_empty();
            let text = if is_prefixed { Cow::from(format!("{instruction}{text}")) } else { text };
            let text = if settings.lowers_case { text.to_lowercase().into() } else { text };
            // Two texts that are both too long share the room by which is longer, so some more of each is counted.
            let counts = [truncation.map(|_| 2 * most), document_tokens.filter(|_| index == 1)];
            let keep = self.keep(counts.into_iter().flatten().min());
            let bytes = prompt::affordable(&text, keep, |part| tokenizer.encode(&text[part], false), limits, budget)?;
            let all = tokenizer.encode(&text[bytes.clone()], false).map_err(untokenizable)?;
            let ids = keep.of(&all).to_vec();
            Ok(Part { is_whole: bytes.len() == text.len() && ids.len() == all.len(), text, ids })
        };
        let own = |part: Part| Part { text: part.text.into_owned().into(), ..part };
        let query =
            query.as_ref().map(|query| self.options.tokenized_query.get_or_init(|| part(0, query.into()).map(own)));
        let query = query.map(|part| part.as_ref().map_err(ApiError::clone)).transpose()?;
        let last = part(query.is_some().into(), text.into())?;
        let parts = Vec::from_iter(query.into_iter().chain([&last]));

        // The first round finds out how much the special tokens and the template take.
        let mut room = truncation.map_or(usize::MAX, |_| most);
        loop {
            let shares = share(room, [parts[0].ids.len(), parts.get(1).map_or(0, |part| part.ids.len())]);
            let kept =
                Vec::from_iter(parts.iter().zip(shares).map(|(part, share)| self.keep(Some(share)).of(&part.ids)));
            let (tokens, second) = match template {
                None => tokenizer.enclose(kept[0], kept.get(1).copied()).map_err(untokenizable)?,
                Some((template, special)) => {
                    let cut = |(part, ids): (&&Part, &&[TokenId])| match part.is_whole && ids.len() == part.ids.len() {
                        true => part.text.to_string(),
                        false => tokenizer.decode(ids),
                    };
                    let chat = self.render(template, special, settings, parts.iter().zip(&kept).map(cut))?;
                    let encode = |part| chat.encode(part, tokenizer, special, false);
                    let all = prompt::affordable(chat.text(), Keep::All, encode, limits, budget)?;
                    (encode(all).map_err(untokenizable)?, None)
                }
            };
            let used = shares[0] + shares[1];
            if truncation.is_none() || tokens.len() <= most || used == 0 {
                return Ok((tokens, second));
            }
            room = used.saturating_sub(tokens.len() - most);
        }
    }

    fn render(
        &self,
        template: &ChatTemplate,
        special: &SpecialTokens,
        settings: &TextSettings,
        texts: impl Iterator<Item = String>,
    ) -> Result<ChatPrompt, ApiError> {
        let InputOptions { field, instruction, query, .. } = &*self.options;
        let roles = if query.is_some() { &["query", "document"][..] } else { &["user"] };
        let system = (!instruction.is_empty()).then(|| (&"system", instruction.clone()));
        let messages = Vec::from_iter(system.into_iter().chain(roles.iter().zip(texts)).map(|(&role, content)| {
            let parts = settings.has_parts.then(|| ("content".into(), json!([{"type": "text", "text": content}])));
            Message { role: role.into(), content, overrides: parts.into_iter().collect(), ..Message::default() }
        }));
        let options = ChatOptions {
            turn: if settings.opens_turn { Turn::New } else { Turn::Unopened },
            ..ChatOptions::default()
        };
        ChatPrompt::render(template, special, &messages, &options).map_err(|problem| ApiError::invalid(field, problem))
    }
}

/// How many tokens of two texts fit `room`, where the longer is cut first. It has the odd one.
fn share(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
