//! A chat's `messages`.

use plimsoll_text::Message;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::dialect::common::{Fields, TreeBudget, decode};
use crate::error::ApiError;
use crate::request::chat::MAX_MESSAGES;
use crate::text::markup::tool_call;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct GivenMessage<'a> {
    role: String,
    name: Option<String>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a content part with a type and text")]
struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    thinking: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool call with a function")]
struct Call {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a name and arguments")]
struct Function {
    name: String,
    arguments: Option<Value>,
}

pub(super) fn read(fields: &Fields, trees: &mut TreeBudget) -> Result<Vec<Message>, ApiError> {
    let messages = fields.list("messages", MAX_MESSAGES)?.into_iter().enumerate();
    messages.map(|(index, json)| decode::<GivenMessage>("messages", json)?.check(index, trees)).collect()
}

fn invalid(problem: impl ToString) -> ApiError {
    ApiError::invalid("messages", problem)
}

impl GivenMessage<'_> {
    fn check(self, index: usize, trees: &mut TreeBudget) -> Result<Message, ApiError> {
        if !ROLES.contains(&self.role.as_str()) {
            return Err(invalid(format!("the role of messages[{index}] must be one of {}", ROLES.join(", "))));
        }
        let calls: Option<Vec<Call>> = self.tool_calls.map(|json| trees.decode("messages", json.get())).transpose()?;
        let mut tool_calls = Vec::new();
        for Call { id, function: Function { name, arguments } } in calls.into_iter().flatten() {
            // Clients send the arguments as a string, and templates want the object.
            let arguments = match arguments {
                Some(Value::String(json)) => {
                    let name = format!("the arguments of a tool call in messages[{index}]");
                    trees.count(&name, &json).map_err(invalid)?;
                    json.parse().ok()
                }
                given => given,
            };
            // The model's own may have been cut off or malformed, and that must not end the chat.
            tool_calls.push(tool_call(id, name, arguments.filter(Value::is_object).unwrap_or(json!({}))));
        }
        let (content, thinking) = match self.content {
            Some(json) => text_of(json.get(), index)?,
            None if self.role == "assistant" => (String::new(), None),
            None => return Err(invalid(format!("messages[{index}] has no content"))),
        };
        Ok(Message {
            // OpenAI's newer name for it, which open models' templates do not know.
            role: if self.role == "developer" { "system".into() } else { self.role },
            content,
            name: self.name,
            tool_calls,
            tool_call_id: self.tool_call_id,
            reasoning_content: self.reasoning_content.or(self.reasoning).or(thinking),
            ..Message::default()
        })
    }
}

/// Its text, and its reasoning if it has parts of that type.
fn text_of(content: &str, index: usize) -> Result<(String, Option<String>), ApiError> {
    if !content.starts_with('[') {
        return Ok((decode("messages", content)?, None));
    }
    let mut parts: Vec<Part> = decode("messages", content)?;
    let thinking: Vec<_> =
        parts.extract_if(.., |part| part.r#type == "thinking").filter_map(|it| it.thinking).collect();
    let texts = parts.into_iter().map(|part| match part.r#type.as_str() {
        "text" | "input_text" | "output_text" => part.text,
        "refusal" => part.refusal,
        _ => None,
    });
    let not_text = || invalid(format!("messages[{index}] has a part that is not text"));
    let text = texts.collect::<Option<Vec<_>>>().ok_or_else(not_text)?.join("\n");
    Ok((text, (!thinking.is_empty()).then(|| thinking.join("\n"))))
}
