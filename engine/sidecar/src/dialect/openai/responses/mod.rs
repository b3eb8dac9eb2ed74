//! `/v1/responses`. It stores nothing, so each request has the whole conversation.

mod input;
mod reply;

use serde_json::{Value, json};

use self::reply::Responder;
use super::tools;
use crate::dialect::common::{Fields, Parsed, TreeBudget, Unsupported};
use crate::error::ApiError;
use crate::request::chat::Chat;
use crate::request::{Request, Settings, Structure};
use crate::text::TextModel;

/// Each refers to what a server has stored.
const STATEFUL: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
const UNSUPPORTED: &Unsupported = &[
    ("background", &["false"]),
    ("context_management", &["[]"]),
    ("moderation", &[]),
    ("top_logprobs", &["0"]),
    ("truncation", &["\"disabled\""]),
];
const LOGPROBS: &str = "message.output_text.logprobs";

pub(crate) fn parse(fields: &Fields, model: &TextModel) -> Parsed {
    refuse_unsupported(fields)?;
    let mut trees = TreeBudget::default();
    let (messages, tools) = (input::read(fields, &mut trees)?, tools::read(fields, &mut trees, nest)?);
    let format = fields.object("text")?.typed_structure("format")?;
    let chat = Chat {
        variables: fields.get("chat_template_kwargs")?.unwrap_or_default(),
        reasoning_effort: fields.object("reasoning")?.get("effort")?,
        ..Chat::new(messages, tools, format.map(|it| Structure { parameter: "text.format".into(), ..it }))
    };
    let chat = chat.render(model)?;
    let settings = fields.agent_settings(model, fields.count("max_output_tokens")?)?;
    let reply = Responder::new(fields, model.format, settings.sampling)?;
    let prompts = vec![chat.with(model, Settings { repeated: reply.size(), ..settings })?];
    Ok((Request { model: fields.get("model")?, prompts, delivery: fields.delivery()? }, Box::new(reply)))
}

fn refuse_unsupported(fields: &Fields) -> Result<(), ApiError> {
    if let Some(name) = STATEFUL.into_iter().find(|name| fields.raw(name).is_some()) {
        let problem = format!("{name} is not supported, since nothing is stored: send the whole conversation as input");
        return Err(ApiError::invalid(name, problem));
    }
    if fields.get::<Vec<String>>("include")?.is_some_and(|included| included.iter().any(|it| it == LOGPROBS)) {
        return Err(ApiError::invalid("include", format!("{LOGPROBS} is not supported: use /v1/chat/completions")));
    }
    fields.refuse(UNSUPPORTED)
}

fn nest(mut tool: Value) -> Value {
    if let Some(fields) = tool.as_object_mut() {
        let is_of_function = |name: &str| ["name", "description", "parameters", "strict"].contains(&name);
        fields.retain(|name, value| is_of_function(name) && !value.is_null());
    }
    json!({"type": "function", "function": tool})
}
