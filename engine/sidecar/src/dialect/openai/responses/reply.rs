//! A response, whole or as its events.

use std::collections::BTreeMap;

use plimsoll_http::{Dialect, Event};
use plimsoll_protocol::Sampling;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use crate::answer::Answer;
use crate::dialect::common::blocks::{Block, Blocks, Kind, Step};
use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Fields, Reply, decode};
use crate::error::ApiError;
use crate::text::markup::ChatFormat;
use crate::text::{Delta, FinishReason, Usage};

/// The parameters that a response repeats, each with its default.
const REPEATED: [(&str, &str); 8] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
];
/// What is kept, and the two events that open a stream.
const COPIES: usize = 3;

pub(super) struct Responder {
    head: Head,
    blocks: Blocks,
    sent: usize,
}

/// What is the same in every state of a response.
struct Head {
    /// The end of its id, and of those of its items.
    id: String,
    /// As text, which takes far less than a tree.
    fields: BTreeMap<&'static str, Box<RawValue>>,
}

#[derive(Serialize)]
struct Response<'a, O> {
    #[serde(flatten)]
    state: Value,
    output: O,
    #[serde(flatten)]
    fields: &'a BTreeMap<&'static str, Box<RawValue>>,
}

#[derive(Serialize)]
struct Snapshot<R> {
    sequence_number: usize,
    response: R,
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("every key is a string")
}

/// Of a response, or of its last item, once `delta` has come.
fn status(delta: &Delta) -> &'static str {
    match delta.finish {
        None => "in_progress",
        Some(FinishReason::Length) => "incomplete",
        Some(_) => "completed",
    }
}

impl Responder {
    pub(super) fn new(given: &Fields, format: ChatFormat, sampling: Sampling) -> Result<Self, ApiError> {
        given.get::<Map<String, Value>>("metadata")?;
        let mut fields = BTreeMap::from([
            ("object", raw(&"response")),
            ("created_at", raw(&given.nonce.created)),
            ("error", raw(&())),
            ("store", raw(&false)),
            ("temperature", raw(&sampling.temperature)),
            ("top_p", raw(&sampling.top_p)),
        ]);
        for (name, default) in REPEATED {
            // An event is one line, and outside a string a line break is only white space.
            fields.insert(name, decode(name, &given.raw(name).unwrap_or(default).replace(['\r', '\n'], ""))?);
        }
        Ok(Self {
            head: Head { id: given.nonce.id(""), fields },
            blocks: Blocks::new(format, given.nonce, true),
            sent: 0,
        })
    }

    /// The most bytes that it takes besides the output.
    pub(super) fn size(&self) -> usize {
        COPIES * self.head.fields.values().map(|json| json.get().len()).sum::<usize>()
    }
}

impl Head {
    /// As it stands after `last`.
    fn response<'a>(&'a self, answer: &Answer, blocks: &'a [Block], last: &Delta) -> impl Serialize + use<'a> {
        let (status, Usage { prompt, cached, output, reasoning }) = (status(last), last.usage);
        let usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt.0 + output.0,
        });
        let state = json!({
            "id": format!("resp_{}", self.id),
            "model": answer.model_name,
            "status": status,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "usage": last.finish.is_some().then_some(usage),
        });
        let item =
            move |(index, block)| self.item(index, block, if index + 1 < blocks.len() { "completed" } else { status });
        Response { state, output: Array(blocks.iter().enumerate().map(item)), fields: &self.fields }
    }

    fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.id)
    }

    fn item(&self, index: usize, block: &Block, status: &str) -> Value {
        let content = Vec::from_iter(part(block).filter(|_| status != "in_progress"));
        let mut item = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": block.text})
            }
        };
        (item["id"], item["status"]) = (self.item_id(index, block).into(), status.into());
        item
    }

    /// The name and fields of each event of a step. `status` is that of the answer.
    fn step(&self, index: usize, block: &Block, step: Step, status: &str) -> Vec<(&'static str, Value)> {
        let ([more, done], field) = match block.kind {
            Kind::Reasoning => (["response.reasoning_text.delta", "response.reasoning_text.done"], "text"),
            Kind::Text => (["response.output_text.delta", "response.output_text.done"], "text"),
            Kind::Call { .. } => {
                (["response.function_call_arguments.delta", "response.function_call_arguments.done"], "arguments")
            }
        };
        let of_item = |name, status| (name, json!({"output_index": index, "item": self.item(index, block, status)}));
        let within = |name, field: &str, value: Value| {
            let mut fields = json!({"output_index": index, "item_id": self.item_id(index, block), field: value});
            match &block.kind {
                Kind::Call { name, .. } => fields["name"] = json!(name),
                Kind::Reasoning => fields["content_index"] = json!(0),
                Kind::Text => (fields["content_index"], fields["logprobs"]) = (json!(0), json!([])),
            }
            (name, fields)
        };
        let of_part = |name| part(block).map(|part| within(name, "part", part));
        let events = match step {
            Step::Start => [
                Some(of_item("response.output_item.added", "in_progress")),
                of_part("response.content_part.added"),
                None,
            ],
            Step::More(text) => [Some(within(more, "delta", text.into())), None, None],
            Step::End { is_last } => [
                Some(within(done, field, block.text.as_str().into())),
                of_part("response.content_part.done"),
                Some(of_item("response.output_item.done", if is_last { status } else { "completed" })),
            ],
        };
        events.into_iter().flatten().collect()
    }
}

/// The one part of an item's content. A call has none.
fn part(block: &Block) -> Option<Value> {
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": block.text})),
        Kind::Text => Some(json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": []})),
        Kind::Call { .. } => None,
    }
}

impl Reply for Responder {
    fn dialect(&self) -> Dialect {
        Dialect::Responses
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        json::write(&self.head.response(answer, &self.blocks.of(&choices[0]), &choices[0]))
    }

    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        let (Self { head, blocks, sent }, status) = (self, status(delta));
        let snapshot = |name, sequence_number, blocks: &[Block], last: &Delta| {
            json::event(name, &Snapshot { sequence_number, response: head.response(answer, blocks, last) })
        };
        let mut events = Vec::new();
        for name in ["response.created", "response.in_progress"].into_iter().filter(|_| delta.is_first) {
            events.push(snapshot(name, events.len(), &[], &Delta::default()));
        }
        blocks.add(delta, |index, block, step| {
            for (name, mut fields) in head.step(index, block, step, status) {
                fields["sequence_number"] = json!(*sent + events.len());
                events.push(json::event(name, &fields));
            }
        });
        if delta.finish.is_some() {
            let name = if status == "completed" { "response.completed" } else { "response.incomplete" };
            events.push(snapshot(name, *sent + events.len(), &blocks.all, delta));
        }
        *sent += events.len();
        events
    }
}
