//! The JSON of an answer, whole or in chunks.

use plimsoll_http::{Dialect, Event};
use plimsoll_plan::Tokens;
use plimsoll_protocol::TokenId;
use plimsoll_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs;
use crate::answer::Answer;
use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Fields, Reply};
use crate::error::ApiError;
use crate::request::Settings;
use crate::text::{Delta, FinishReason, Usage};

const FINGERPRINT: &str = concat!("plimsoll-", env!("CARGO_PKG_VERSION"));

/// What sets completions and chat apart.
pub(super) trait Endpoint: Send + 'static {
    const ID_PREFIX: &str;
    /// Of a whole answer, and of a chunk.
    const OBJECTS: [&str; 2];
    /// A chat has one prompt, so what is said of that stands beside the choices. Each opens with a chunk for its role.
    const IS_CHAT: bool;

    /// The fields of a choice that hold its text.
    fn content<'a>(&self, delta: &'a Delta, is_streamed: bool) -> impl Serialize + use<'a, Self>;
    fn logprobs<'a>(&self, tokenizer: &'a Tokenizer, delta: &'a Delta) -> impl Serialize + use<'a, Self>;
}

pub(super) struct Envelopes<E> {
    endpoint: E,
    id: String,
    created: i64,
    include_usage: bool,
    continuous_usage: bool,
    logprobs: bool,
    prompt_logprobs: bool,
    token_ids: bool,
    /// How many choices have had their opening chunks.
    opened: usize,
}

#[derive(Serialize)]
struct Envelope<'a, C, P> {
    id: &'a str,
    object: &'a str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
    choices: C,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(flatten)]
    prompt: Option<PromptDetails<P>>,
}

#[derive(Serialize)]
struct Choice<C, L, P> {
    index: usize,
    #[serde(flatten)]
    content: C,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    stop_reason: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<TokenId>>,
    #[serde(flatten)]
    prompt: PromptDetails<P>,
}

#[derive(Serialize)]
struct PromptDetails<P> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<TokenId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<P>,
}

impl<E: Endpoint> Envelopes<E> {
    pub(super) fn new(endpoint: E, fields: &Fields, settings: &Settings) -> Result<Self, ApiError> {
        let options = fields.object("stream_options")?;
        let include_usage = options.flag("include_usage", false)?;
        Ok(Self {
            endpoint,
            id: fields.nonce.id(E::ID_PREFIX),
            created: fields.nonce.created,
            include_usage,
            continuous_usage: options.flag("continuous_usage_stats", false)? && include_usage,
            logprobs: settings.logprobs.is_some(),
            prompt_logprobs: fields.raw("prompt_logprobs").is_some(),
            token_ids: settings.list_prompt,
            opened: 0,
        })
    }

    fn envelope(&self, answer: &Answer, deltas: &[Delta], is_streamed: bool, usage: Option<Usage>) -> String {
        let tokenizer = answer.tokenizer();
        let choices = deltas.iter().map(|delta| Choice {
            index: delta.choice,
            content: self.endpoint.content(delta, is_streamed),
            logprobs: self.logprobs.then(|| self.endpoint.logprobs(tokenizer, delta)),
            finish_reason: finish_reason(delta),
            stop_reason: match &delta.finish {
                Some(FinishReason::StopToken(token)) => json!(token),
                Some(FinishReason::StopString(stop)) => json!(stop),
                _ => Value::Null,
            },
            token_ids: self.token_ids.then(|| delta.token_ids().collect()),
            prompt: self.prompt_details(tokenizer, delta, !E::IS_CHAT),
        });
        json::write(&Envelope {
            id: &self.id,
            object: E::OBJECTS[usize::from(is_streamed)],
            created: self.created,
            model: &answer.model_name,
            system_fingerprint: FINGERPRINT,
            choices: Array(choices),
            usage: usage.map(usage_json),
            prompt: deltas.first().filter(|_| E::IS_CHAT).map(|delta| self.prompt_details(tokenizer, delta, true)),
        })
    }

    /// OpenAI's client needs choices to open in order, and counts twice any log probabilities in an opening chunk.
    fn openings(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        if !E::IS_CHAT || !std::mem::take(&mut delta.is_first) {
            return Vec::new();
        }
        let (unopened, usage) = (self.opened..=delta.choice, Usage { output: Tokens(0), ..delta.usage });
        self.opened = self.opened.max(delta.choice + 1);
        let mut opening =
            Delta { is_first: true, prompt: std::mem::take(&mut delta.prompt), usage, ..Delta::default() };
        let open = |choice| {
            opening.choice = choice;
            self.chunk(answer, &opening)
        };
        unopened.filter_map(open).collect()
    }

    fn chunk(&self, answer: &Answer, delta: &Delta) -> Option<Event> {
        let usage = self.continuous_usage.then_some(delta.usage);
        let is_worth_sending = delta.is_first || delta.has_content() || self.logprobs || self.token_ids;
        is_worth_sending.then(|| self.envelope(answer, std::slice::from_ref(delta), true, usage).into())
    }

    fn prompt_details<'a>(
        &self,
        tokenizer: &'a Tokenizer,
        delta: &'a Delta,
        with_scores: bool,
    ) -> PromptDetails<impl Serialize + use<'a, E>> {
        let ids = || delta.prompt.iter().map(|placed| placed.scored.token).collect();
        PromptDetails {
            prompt_token_ids: (self.token_ids && delta.is_first).then(ids),
            prompt_logprobs: (self.prompt_logprobs && with_scores).then(|| logprobs::ranked(tokenizer, &delta.prompt)),
        }
    }
}

impl<E: Endpoint> Reply for Envelopes<E> {
    fn dialect(&self) -> Dialect {
        Dialect::OpenAi
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        self.envelope(answer, choices, false, Some(answer.usage))
    }

    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        let mut events = self.openings(answer, delta);
        events.extend(self.chunk(answer, delta));
        events
    }

    fn last_event(&self, answer: &Answer) -> Option<String> {
        self.include_usage.then(|| self.envelope(answer, &[], true, Some(answer.usage)))
    }
}

fn finish_reason(delta: &Delta) -> Option<&'static str> {
    delta.finish.as_ref().map(|finish| match finish {
        FinishReason::Length => "length",
        _ if delta.has_called => "tool_calls",
        _ => "stop",
    })
}

fn usage_json(Usage { prompt, cached, output, .. }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt.0 + output.0,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}
