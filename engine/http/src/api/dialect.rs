//! The APIs that clients speak, and how each frames a stream.

use serde_json::Value;

/// Whose API a client speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's completions and chat, with vLLM's additions.
    #[default]
    OpenAi,
    /// OpenAI's Responses API.
    Responses,
    /// Anthropic's Messages API.
    Anthropic,
    /// SGLang's own.
    Sglang,
    /// Text Generation Inference's.
    Tgi,
}

/// A server-sent event.
pub struct Event {
    /// Its `event` field, in the dialects that have one.
    pub name: Option<&'static str>,
    /// One line.
    pub data: String,
}

impl From<String> for Event {
    fn from(data: String) -> Self {
        Self { name: None, data }
    }
}

impl Dialect {
    /// The dialect of a path that ends in a route of the agents' APIs. The gateway's paths have a prefix.
    pub fn of_agent_route(path: &str) -> Option<Self> {
        let has = |route| path.rsplit_once(route).is_some_and(|(_, rest)| rest.is_empty() || rest.starts_with('/'));
        has("/v1/responses").then_some(Self::Responses).or(has("/v1/messages").then_some(Self::Anthropic))
    }

    /// The event that closes every stream, if there is one.
    pub fn end_of_stream(self) -> Option<Event> {
        matches!(self, Self::OpenAi | Self::Sglang).then(|| String::from("[DONE]").into())
    }

    /// The event for an error, from the JSON that its response would have had. `sent` events have come before it.
    pub fn error_event(self, mut json: Value, sent: usize) -> Event {
        // Its event has the details at the top, but OpenAI's client raises an error only for the field `error`.
        if self == Self::Responses && json.is_object() {
            for (field, detail) in [("code", "type"), ("message", "message"), ("param", "param")] {
                json[field] = json["error"][detail].clone();
            }
            (json["type"], json["sequence_number"]) = ("error".into(), sent.into());
        }
        Event { name: matches!(self, Self::Responses | Self::Anthropic).then_some("error"), data: json.to_string() }
    }
}
