//! A message, whole or as its events.

use plimsoll_http::{Dialect, Event};
use plimsoll_plan::Tokens;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::dialect::common::Reply;
use crate::dialect::common::blocks::{Block, Blocks, Kind, Step};
use crate::dialect::common::json::{self, Array};
use crate::text::{Delta, FinishReason, Usage};

/// Nothing checks it, but some clients send reasoning back as such only if it has one.
const SIGNATURE: &str = "unsigned";

pub(super) struct Messenger {
    blocks: Blocks,
    max_tokens: Tokens,
}

#[derive(Serialize)]
struct Message<C> {
    #[serde(flatten)]
    head: Value,
    content: C,
    #[serde(flatten)]
    ending: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Content<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: &'a str, name: &'a str, input: Input<'a> },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Input<'a> {
    Object(&'a RawValue),
    /// An input must be an object, and arguments that were cut off or are malformed must not pass for others.
    Invalid {
        #[serde(rename = "INVALID_JSON")]
        text: &'a str,
    },
}

impl<'a> From<&'a Block> for Content<'a> {
    fn from(Block { kind, text }: &'a Block) -> Self {
        match kind {
            Kind::Reasoning => Self::Thinking { thinking: text, signature: SIGNATURE },
            Kind::Text => Self::Text { text },
            Kind::Call { id, name } => {
                let json = serde_json::from_str::<&RawValue>(if text.is_empty() { "{}" } else { text });
                let object = json.ok().filter(|json| json.get().starts_with('{'));
                Self::ToolUse { id, name, input: object.map_or(Input::Invalid { text }, Input::Object) }
            }
        }
    }
}

fn ending(delta: &Delta, max_tokens: Tokens) -> Value {
    let (reason, sequence) = match &delta.finish {
        None => (None, None),
        Some(FinishReason::Length) if delta.usage.output < max_tokens => (Some("model_context_window_exceeded"), None),
        Some(FinishReason::Length) => (Some("max_tokens"), None),
        Some(FinishReason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
        Some(_) => (Some(if delta.has_called { "tool_use" } else { "end_turn" }), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here the input is what was not cached.
fn usage(Usage { prompt, cached, output, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt.0.saturating_sub(cached.0),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    })
}

impl Messenger {
    pub(super) fn new(blocks: Blocks, max_tokens: Tokens) -> Self {
        Self { blocks, max_tokens }
    }

    /// As it stands after `last`.
    fn message<'a>(&self, answer: &Answer, blocks: &'a [Block], last: &Delta) -> impl Serialize + use<'a> {
        let (model, usage) = (&answer.model_name, usage(last.usage));
        let head = json!({"id": answer.nonce.id("msg_"), "type": "message", "role": "assistant", "model": model, "usage": usage});
        Message { head, content: Array(blocks.iter().map(Content::from)), ending: ending(last, self.max_tokens) }
    }
}

impl Reply for Messenger {
    fn dialect(&self) -> Dialect {
        Dialect::Anthropic
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        json::write(&self.message(answer, &self.blocks.of(&choices[0]), &choices[0]))
    }

    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        let mut events = Vec::new();
        if delta.is_first {
            let start = self.message(answer, &[], &Delta { usage: delta.usage, ..Delta::default() });
            events.push(json::event("message_start", &json!({"message": start})));
        }
        self.blocks.add(delta, |index, block, step| {
            let more = |kind, field: &str, text| {
                json::event("content_block_delta", &json!({"index": index, "delta": {"type": kind, field: text}}))
            };
            match (step, &block.kind) {
                (Step::Start, _) => {
                    let fields = json!({"index": index, "content_block": Content::from(block)});
                    events.push(json::event("content_block_start", &fields));
                }
                (Step::More(text), Kind::Reasoning) => events.push(more("thinking_delta", "thinking", text)),
                (Step::More(text), Kind::Text) => events.push(more("text_delta", "text", text)),
                (Step::More(text), Kind::Call { .. }) => events.push(more("input_json_delta", "partial_json", text)),
                (Step::End { .. }, kind) => {
                    events.extend((*kind == Kind::Reasoning).then(|| more("signature_delta", "signature", SIGNATURE)));
                    events.push(json::event("content_block_stop", &json!({"index": index})));
                }
            }
        });
        if delta.finish.is_some() {
            let fields = json!({"delta": ending(delta, self.max_tokens), "usage": usage(delta.usage)});
            events.push(json::event("message_delta", &fields));
            events.push(json::event("message_stop", &json!({})));
        }
        events
    }
}
