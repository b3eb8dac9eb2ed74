//! `/v1/chat/completions`.

use plimsoll_text::{Tokenizer, Turn};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::reply::{Endpoint, Envelopes};
use super::{logprobs, messages, parameters, tools};
use crate::dialect::common::{Fields, Parsed, TreeBudget, Unsupported};
use crate::error::ApiError;
use crate::request::chat::Chat;
use crate::request::{Length, Request, Settings, Structure};
use crate::text::markup::ChatFormat;
use crate::text::{Call, Delta, Prompt, TextModel};

const UNSUPPORTED: &Unsupported = &[
    ("echo", &["false"]),
    ("functions", &["[]"]),
    ("function_call", &["\"none\""]),
    ("chat_template", &[]),
    ("tool_prompt", &["\"\""]),
    ("modalities", &["[\"text\"]"]),
    ("audio", &[]),
    ("web_search_options", &[]),
];

struct ChatCompletions {
    format: ChatFormat,
    /// TGI puts the role in every delta, and its own client cannot do without.
    is_for_tgi: bool,
    include_reasoning: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'a str>,
    content: Option<&'a str>,
    /// SGLang's name, and then vLLM's.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Value>,
}

pub(crate) fn parse(fields: &Fields, model: &TextModel) -> Parsed {
    let mut shared = parameters::settings(fields, model)?;
    let chat = read(fields, shared.structure.take())?.render(model)?;
    let default_length = model.defaults.max_tokens.unwrap_or(Length::REST_OF_CONTEXT).max(shared.min_tokens);
    let settings = Settings {
        length: Length::given_or(
            fields.count("max_completion_tokens")?.or(fields.count("max_tokens")?),
            default_length,
        ),
        logprobs: match (fields.flag("logprobs", false)?, fields.count("top_logprobs")?.unwrap_or(0)) {
            (true, alternatives) => Some(alternatives),
            (false, 0) => None,
            (false, _) => return Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs to be true")),
        },
        ..shared
    };
    let name: Option<String> = fields.get("model")?;
    let endpoint = ChatCompletions {
        format: model.format,
        is_for_tgi: name.as_deref() == Some("tgi"),
        include_reasoning: fields.flag("include_reasoning", true)?,
    };
    let reply = Envelopes::new(endpoint, fields, &settings)?;
    let prompts = vec![chat.with(model, settings)?];
    Ok((Request { model: name, prompts, delivery: fields.delivery()? }, Box::new(reply)))
}

/// The prompt that a chat with this body would have.
pub(crate) fn prompt(fields: &Fields, model: &TextModel) -> Result<Prompt, ApiError> {
    Ok(read(fields, parameters::structure(fields)?)?.render(model)?.prompt)
}

fn read(fields: &Fields, format: Option<Structure>) -> Result<Chat, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let mut trees = TreeBudget::default();
    let (messages, tools) = (messages::read(fields, &mut trees)?, tools::read(fields, &mut trees, |tool| tool)?);
    let mut variables: Map<String, Value> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if let Some(documents) = fields.raw("documents") {
        variables.insert("documents".into(), trees.decode::<Vec<Value>>("documents", documents)?.into());
    }
    let turn = match (fields.flag("continue_final_message", false)?, fields.get("add_generation_prompt")?) {
        (true, Some(true)) => {
            let problem = "continue_final_message and add_generation_prompt cannot both be true";
            return Err(ApiError::invalid("continue_final_message", problem));
        }
        (true, _) => Turn::Continued,
        (false, Some(false)) => Turn::Unopened,
        (false, _) => Turn::New,
    };
    Ok(Chat {
        variables,
        reasoning_effort: fields.get("reasoning_effort")?,
        separates_reasoning: fields.flag("separate_reasoning", true)?,
        turn,
        add_special_tokens: fields.flag("add_special_tokens", false)?,
        ..Chat::new(messages, tools, format)
    })
}

impl Endpoint for ChatCompletions {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    const IS_CHAT: bool = true;

    fn content<'a>(&self, delta: &'a Delta, is_streamed: bool) -> impl Serialize + use<'a> {
        let has_calls = !delta.calls.is_empty();
        let reasoning = Some(&*delta.reasoning).filter(|reasoning| self.include_reasoning && !reasoning.is_empty());
        let calls = has_calls.then(|| delta.calls.iter().map(|call| self.call_json(call, is_streamed)).collect());
        let message = Message {
            role: (delta.is_first || self.is_for_tgi).then_some("assistant"),
            content: Some(&*delta.text).filter(|text| !text.is_empty() || !has_calls),
            reasoning_content: reasoning,
            reasoning,
            tool_calls: calls.or(self.is_for_tgi.then_some(Value::Null)),
        };
        if is_streamed { Content::Delta(message) } else { Content::Message(message) }
    }

    fn logprobs<'a>(&self, tokenizer: &'a Tokenizer, delta: &'a Delta) -> impl Serialize + use<'a> {
        logprobs::entries(tokenizer, &delta.tokens)
    }
}

impl ChatCompletions {
    fn call_json(&self, Call { index, name, arguments }: &Call, is_streamed: bool) -> Value {
        let mut call = match name {
            Some(name) => {
                let id = self.format.new_call_id(&mut fastrand::Rng::new());
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if is_streamed {
            call["index"] = json!(index);
        }
        call
    }
}
