//! Gives a template the assistant's earlier turns in the form that it takes, so that any answer can be sent back.

use std::collections::VecDeque;

use plimsoll_text::Message;
use serde_json::{Value, json};

use super::formats::{CallFormat, FORCED_LIST};

/// Where a template looks for reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReasoningField {
    #[default]
    ReasoningContent,
    Thinking,
    ContentPart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Replay {
    pub reasoning: ReasoningField,
    /// The arguments are JSON in a string, and not an object.
    pub has_string_arguments: bool,
    /// A message with calls and no text has null for its content.
    pub has_null_content: bool,
    /// The template refuses or drops a message's second call.
    pub has_one_call: bool,
    /// It drops them all, so they go in the content: in its own format, or else as a constraint made them.
    pub is_inline: bool,
    /// It refuses or drops a tool's result, so the user gives that.
    pub loses_results: bool,
    /// It refuses or drops a second system message that follows the first, and one that comes later.
    pub loses_system: [bool; 2],
}

/// A call of an earlier turn, as templates take it.
pub(crate) fn tool_call(id: Option<String>, name: String, arguments: Value) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Replay {
    pub(super) fn apply(self, format: Option<&CallFormat>, messages: Vec<Message>) -> Vec<Message> {
        let mut messages = if self.has_one_call { one_call_each(messages) } else { messages };
        if self.loses_results {
            results_from_user(&mut messages);
        }
        let leading = messages.iter().take_while(|it| is_system(it)).count();
        if self.loses_system[0] && leading > 1 || self.loses_system[1] && messages[leading..].iter().any(is_system) {
            let texts = Vec::from_iter(messages.extract_if(.., |it| is_system(it)).map(|it| it.content));
            messages.insert(0, Message { role: "system".into(), content: texts.join("\n\n"), ..Message::default() });
        }
        for message in &mut messages {
            if let Some(length) = format.and_then(|format| format.id_length) {
                fit_ids(message, length);
            }
            if message.role == "assistant" {
                self.place_calls(message, format);
                self.place_reasoning(message);
            }
        }
        messages
    }

    fn place_calls(self, message: &mut Message, format: Option<&CallFormat>) {
        if message.tool_calls.is_empty() {
            return;
        }
        if let Some(inline) = format.unwrap_or(&FORCED_LIST).inline.as_ref().filter(|_| self.is_inline) {
            let [first, between, last] = inline.markup;
            let markup = [first].into_iter().chain(std::iter::repeat(between));
            let objects = message.tool_calls.drain(..).map(|call| call["function"].to_string());
            message.appended = markup.zip(objects).chain([(last, String::new())]).collect();
        }
        for call in message.tool_calls.iter_mut().filter(|_| self.has_string_arguments) {
            call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
        }
        if self.has_null_content && message.content.is_empty() {
            message.overrides.insert("content".into(), Value::Null);
        }
    }

    fn place_reasoning(self, message: &mut Message) {
        let is_elsewhere = self.reasoning != ReasoningField::ReasoningContent;
        let Some(mut reasoning) = message.reasoning_content.take_if(|_| is_elsewhere) else { return };
        if self.reasoning == ReasoningField::ContentPart {
            let parts = json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.content}]);
            message.overrides.insert("content".into(), parts);
            return;
        }
        // Harmony's template writes either of them as the reasoning before a call, and refuses to have both.
        if !message.tool_calls.is_empty() && !message.content.is_empty() {
            reasoning.extend(["\n", &std::mem::take(&mut message.content)]);
        }
        message.overrides.insert("thinking".into(), reasoning.into());
    }
}

fn is_system(message: &Message) -> bool {
    message.role == "system"
}

/// Turns must alternate, so results and what the user adds to them are one. It keeps its role until the template sees
/// it, and with that the masking of a tool's text.
fn results_from_user(messages: &mut Vec<Message>) {
    messages.dedup_by(|next, earlier| {
        let is_joined = earlier.role == "tool" && (next.role == "tool" || next.role == "user");
        earlier.content.extend(is_joined.then_some(["\n\n", &next.content]).into_iter().flatten());
        is_joined
    });
    for result in messages.iter_mut().filter(|message| message.role == "tool") {
        result.overrides.insert("role".into(), "user".into());
    }
}

/// Makes a turn of each call, and puts its result after it.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let (mut rest, mut turns) = (VecDeque::from(messages), Vec::new());
    while let Some(mut message) = rest.pop_front() {
        if message.tool_calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let count = rest.iter().take_while(|next| next.role == "tool").count();
        let mut results: Vec<Message> = rest.drain(..count).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| result.tool_call_id.as_deref() == call["id"].as_str());
            let next = Message { role: message.role.clone(), ..Message::default() };
            turns.push(Message { tool_calls: vec![call], ..std::mem::replace(&mut message, next) });
            turns.extend(result.map(|index| results.remove(index)));
        }
        turns.append(&mut results);
    }
    turns
}

/// Another server may have made them.
fn fit_ids(message: &mut Message, length: usize) {
    let of_calls = message.tool_calls.iter_mut().filter_map(|call| match call.get_mut("id") {
        Some(Value::String(id)) => Some(id),
        _ => None,
    });
    for id in of_calls.chain(&mut message.tool_call_id) {
        id.retain(|character| character.is_ascii_alphanumeric());
        *id = format!("{:0>length$}", &id[id.len().saturating_sub(length)..]);
    }
}
