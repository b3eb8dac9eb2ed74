//! Anthropic's `/v1/messages`, and `/v1/messages/count_tokens`.

mod messages;
mod reply;

use plimsoll_plan::{Bytes, Limits, Tokens};
use plimsoll_text::Turn;
use serde_json::{Map, Value, json};

use self::reply::Messenger;
use crate::dialect::common::blocks::Blocks;
use crate::dialect::common::{Fields, Parsed, TreeBudget, Unsupported, at_most_one};
use crate::error::ApiError;
use crate::request::chat::Chat;
use crate::request::tools::{MAX_TOOLS, ToolChoice, Tools};
use crate::request::{Length, Request, Settings};
use crate::text::{TextModel, prompt};

const UNSUPPORTED: &Unsupported = &[("container", &[]), ("mcp_servers", &["[]"])];
/// Each field of a tool, and what a template calls it.
const TOOL_FIELDS: [(&str, &str); 4] =
    [("name", "name"), ("description", "description"), ("input_schema", "parameters"), ("strict", "strict")];

pub(crate) fn parse(fields: &Fields, model: &TextModel) -> Parsed {
    let chat = read(fields)?;
    let is_omitted = fields.object("thinking")?.get::<String>("display")?.is_some_and(|it| it == "omitted");
    let shared = fields.agent_settings(model, fields.count("max_tokens")?)?;
    // Clients must give one, and so give a ceiling far above most contexts.
    let (Length::Given(most) | Length::UpTo(most)) = shared.length;
    let length = if most == Tokens(0) { shared.length } else { Length::UpTo(most) };
    let settings = Settings { length, stop_strings: fields.stop_strings("stop_sequences")?, ..shared };
    let reply = Messenger::new(Blocks::new(model.format, fields.nonce, chat.reasons && !is_omitted), most);
    let prompts = vec![chat.render(model)?.with(model, settings)?];
    Ok((Request { model: fields.get("model")?, prompts, delivery: fields.delivery()? }, Box::new(reply)))
}

pub(crate) fn count_tokens(
    fields: &Fields,
    model: &TextModel,
    limits: &Limits,
    budget: Bytes,
) -> Result<String, ApiError> {
    let tokens = prompt::tokenize(&read(fields)?.render(model)?.prompt, None, model, limits, budget)?;
    Ok(json!({"input_tokens": tokens.len()}).to_string())
}

fn read(fields: &Fields) -> Result<Chat, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let (mut trees, output) = (TreeBudget::default(), fields.object("output_config")?);
    let (messages, tools) = (messages::read(fields, &mut trees)?, tools(fields, &mut trees)?);
    let format = at_most_one([output.typed_structure("format")?, fields.typed_structure("output_format")?])?;
    let effort: Option<String> = output.get("effort")?;
    // Clients that have not asked for reasoning take the first block for the answer.
    let reasons = fields.object("thinking")?.get::<String>("type")?.map_or(effort.is_some(), |it| it != "disabled");
    let is_prefilled = messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty());
    Ok(Chat {
        variables: fields.get("chat_template_kwargs")?.unwrap_or_default(),
        reasons,
        reasoning_effort: if reasons { effort } else { Some("none".into()) },
        turn: if is_prefilled { Turn::Continued } else { Turn::New },
        ..Chat::new(messages, tools, format)
    })
}

fn tools(fields: &Fields, trees: &mut TreeBudget) -> Result<Tools, ApiError> {
    let mut offered = Vec::new();
    fields.each("tools", 0..=MAX_TOOLS, |tool, _| {
        if let Some(kind) = tool.get::<String>("type")?.filter(|kind| kind != "custom") {
            return Err(ApiError::unsupported("type", "a tool", &kind, "give it an input_schema instead of a type"));
        }
        let mut function = Map::new();
        for (name, json, key) in TOOL_FIELDS.into_iter().filter_map(|(name, key)| Some((name, tool.raw(name)?, key))) {
            function.insert(key.into(), trees.decode::<Value>(name, json)?);
        }
        offered.push(json!({"type": "function", "function": function}));
        Ok(())
    })?;
    let given = fields.object("tool_choice")?;
    let choice = match given.get::<String>("type")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(given.get("name")?.unwrap_or_default()),
        Some(kind) => {
            return Err(ApiError::unsupported("tool_choice", "a tool_choice", kind, "use auto, any, tool or none"));
        }
    };
    Tools::new(offered, choice, !given.flag("disable_parallel_tool_use", false)?)
}
