//! Finds a model's formats by a round trip: its template writes a known answer, and the format whose parser gives that
//! answer back is the model's. The template's source is never searched.

use plimsoll_text::{ChatOptions, ChatTemplate, Message, Turn};
use serde_json::{Value, json};

use super::formats::{CALL_FORMATS, CallFormat, Layout, REASONING_FORMATS, ReasoningFormat};
use super::offer::Repairs;
use super::replay::{ReasoningField, Replay, tool_call};
use super::{Calls, Signature, Splitter, Thinking};
use crate::text::{Delta, FinishReason};

const QUESTION: &str = "When is high tide?";
const REASONING: &str = "That is in the almanac.";
const ANSWER: &str = "At noon.";
const TOOL: &str = "tide_table";
const PORTS: [&str; 2] = ["Port Ellen", "Hull"];
/// The most bytes of markup that a prompt and an answer may share.
const MAX_SHARED: usize = 32;
/// Far more than any format makes of the known answer.
const MAX_ANSWER: usize = 2048;

/// How a model writes its answers, and how its template takes them back.
#[derive(Clone, Copy, Default)]
pub(crate) struct ChatFormat {
    pub reasoning: Option<&'static ReasoningFormat>,
    pub calls: Option<&'static CallFormat>,
    pub(super) replay: Replay,
    repairs: Repairs,
}

impl ChatFormat {
    pub(crate) fn of(template: &ChatTemplate) -> Self {
        let Some(probe) = Probe::new(template) else { return Self::default() };
        let reasoning = probe.reasoning().unwrap_or_default();
        let mut format = probe.calls(reasoning).unwrap_or_else(|| probe.without_calls(reasoning));
        format.replay.loses_system = probe.loses_system();
        format.repairs = Repairs::probe(|tools| render(template, Vec::new(), Turn::New, tools, true).is_some());
        format
    }

    /// `messages` as the template takes them.
    pub(crate) fn replay(&self, messages: Vec<Message>) -> Vec<Message> {
        self.replay.apply(self.calls, messages)
    }

    /// Makes `tools` such as the template takes.
    pub(crate) fn offer(&self, tools: &mut [Value]) {
        self.repairs.apply(tools);
    }

    pub(crate) fn new_call_id(&self, random: &mut fastrand::Rng) -> String {
        let (prefix, length) = self.calls.and_then(|calls| calls.id_length).map_or(("call_", 24), |it| ("", it));
        prefix.chars().chain((0..length).map(|_| random.alphanumeric())).collect()
    }
}

struct Probe<'a> {
    template: &'a ChatTemplate,
    /// The question's prompt with the tool, and without it.
    prompts: [String; 2],
}

impl<'a> Probe<'a> {
    fn new(template: &'a ChatTemplate) -> Option<Self> {
        let prompts = [&[tool()][..], &[]].map(|tools| render(template, Vec::new(), Turn::New, tools, true));
        prompts.iter().any(Option::is_some).then(|| Self { template, prompts: prompts.map(Option::unwrap_or_default) })
    }

    fn reasoning(&self) -> Option<ChatFormat> {
        let shows = |text: &str| self.prompts.iter().any(|prompt| prompt.contains(text));
        let formats = REASONING_FORMATS.iter().filter(|format| match format.layout {
            Layout::Wrapped(tags) => tags.into_iter().all(shows),
            Layout::Plain | Layout::Channels => true,
        });
        let with = |format, replay| ChatFormat { reasoning: Some(format), replay, ..ChatFormat::default() };
        for reasoning in [ReasoningField::ReasoningContent, ReasoningField::Thinking, ReasoningField::ContentPart] {
            let replay = Replay { reasoning, ..Replay::default() };
            // Some keep the reasoning only before a call.
            for outputs in [0, 1].map(|calls| self.outputs(ChatFormat { replay, ..ChatFormat::default() }, calls)) {
                let gives_back = |format| outputs.iter().any(|output| split(format, output).reasoning == REASONING);
                if let Some(format) = formats.clone().map(|format| with(format, replay)).find(|&it| gives_back(it)) {
                    return Some(format);
                }
            }
        }
        // Many never write reasoning. They write its marker in the prompt, or parse it out of an earlier answer.
        let second_turn = vec![message("assistant", ANSWER), message("user", QUESTION)];
        let unthinking = render(self.template, second_turn, Turn::New, &[], false).unwrap_or_default();
        let is_known = |it: &&ReasoningFormat| shows(it.opening) || unthinking.contains(it.opening) || self.strips(it);
        formats.into_iter().find(is_known).map(|format| with(format, Replay::default()))
    }

    fn loses_system(&self) -> [bool; 2] {
        let keeps = |roles: &[&str]| {
            let texts = Vec::from_iter((0..roles.len()).map(|index| format!("Tide {index}.")));
            let messages = Vec::from_iter(roles.iter().zip(&texts).map(|(role, text)| message(role, text)));
            let prompt = self.template.render(&messages, &ChatOptions::default());
            prompt.is_ok_and(|prompt| texts.iter().all(|text| prompt.contains(text)))
        };
        let chats: [&[&str]; 2] = [&["system", "system", "user"], &["system", "user", "assistant", "system", "user"]];
        chats.map(|roles| !keeps(roles) && keeps(&["system", "user", "assistant", "user"]))
    }

    fn strips(&self, format: &ReasoningFormat) -> bool {
        let earlier = message("assistant", &[format.opening, REASONING, format.closing, ANSWER].concat());
        // The latest turn may keep its reasoning.
        let rest = vec![earlier, message("user", QUESTION), message("assistant", "Soon."), message("user", QUESTION)];
        let prompt = render(self.template, rest, Turn::New, &[], true);
        prompt.is_some_and(|prompt| prompt.contains(ANSWER) && !prompt.contains(REASONING))
    }

    fn calls(&self, known: ChatFormat) -> Option<ChatFormat> {
        let mut are_written = false;
        for (has_string_arguments, has_null_content) in [(false, false), (true, false), (false, true), (true, true)] {
            let given =
                ChatFormat { replay: Replay { has_string_arguments, has_null_content, ..known.replay }, ..known };
            let outputs = self.outputs(given, 1);
            are_written |= outputs.iter().any(|output| output.contains(PORTS[0]));
            let mut formats = CALL_FORMATS.iter().map(|calls| ChatFormat { calls: Some(calls), ..given });
            if let Some(mut format) = formats.find(|&format| outputs.iter().any(|output| is_call(format, output))) {
                format.replay.has_one_call = !self.outputs(format, 2).iter().any(|output| output.contains(PORTS[1]));
                return Some(format);
            }
        }
        // A template that drops calls must ask for the format in its prompt, and carry it back as content.
        let [with_tool, without] = &self.prompts;
        let is_asked_for = |cues: &[&str]| cues.iter().all(|cue| with_tool.contains(cue) && !without.contains(cue));
        let replay = Replay { is_inline: true, ..known.replay };
        CALL_FORMATS
            .iter()
            .filter(|calls| !are_written && calls.inline.as_ref().is_some_and(|inline| is_asked_for(inline.cues)))
            .map(|calls| ChatFormat { calls: Some(calls), replay, ..known })
            .find(|&format| self.outputs(format, 1).iter().any(|output| is_call(format, output)))
    }

    /// Any model can be forced to call, and that call and its result must be able to come back.
    fn without_calls(&self, mut format: ChatFormat) -> ChatFormat {
        let shows = |format: ChatFormat, rest: &[Message], text| {
            let prompt = render(self.template, format.replay(rest.into()), Turn::New, &[tool()], true);
            prompt.is_some_and(|prompt| prompt.contains(text))
        };
        if shows(format, &[message("assistant", ANSWER), message("user", QUESTION)], ANSWER) {
            let id = || Some("call00000".to_owned());
            let call = tool_call(id(), TOOL.into(), arguments(PORTS[0]));
            let called = Message { tool_calls: vec![call], ..message("assistant", "") };
            format.replay.is_inline = !shows(format, &[called.clone(), message("user", QUESTION)], PORTS[0]);
            let result = Message { tool_call_id: id(), name: Some(TOOL.into()), ..message("tool", ANSWER) };
            format.replay.loses_results = !shows(format, &[called, result], ANSWER);
        }
        format
    }

    /// The known answer with this many calls, as the template writes it, from each place where the model's output could
    /// begin. The prompt may end with more than the turn's header, such as an empty `<think>` block.
    fn outputs(&self, format: ChatFormat, calls: usize) -> Vec<String> {
        let call = |(index, port)| tool_call(Some(format!("call0000{index}")), TOOL.into(), arguments(port));
        let answer = Message {
            reasoning_content: Some(REASONING.into()),
            tool_calls: PORTS.into_iter().enumerate().take(calls).map(call).collect(),
            ..message("assistant", if calls == 0 { ANSWER } else { "" })
        };
        let chat = render(self.template, format.replay(vec![answer]), Turn::Unopened, &[tool()], true);
        let after_question = |text: &str| text.rsplit_once(QUESTION).map(|(_, rest)| rest.to_owned());
        let Some((chat, prompt)) = chat.as_deref().and_then(after_question).zip(after_question(&self.prompts[0]))
        else {
            return Vec::new();
        };
        let shared = chat.bytes().zip(prompt.bytes()).take_while(|(one, other)| one == other).count();
        let chat = &chat[..chat.floor_char_boundary(shared + MAX_ANSWER)];
        (shared.saturating_sub(MAX_SHARED)..=shared).rev().filter_map(|at| chat.get(at..)).map(Into::into).collect()
    }
}

fn message(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into(), ..Message::default() }
}

/// The question, and then `rest`.
fn render(template: &ChatTemplate, rest: Vec<Message>, turn: Turn, tools: &[Value], thinks: bool) -> Option<String> {
    let variables = ["enable_thinking", "thinking"].into_iter().map(|name| (name.into(), thinks.into())).collect();
    let messages: Vec<_> = [message("user", QUESTION)].into_iter().chain(rest).collect();
    template.render(&messages, &ChatOptions { turn, tools, variables }).ok()
}

fn tool() -> Value {
    let of = |name| json!({"type": name, "description": "A detail."});
    let mut marks = of("array");
    marks["items"] = json!({"type": "string"});
    let properties = json!({"port": of("string"), "berth": of("string"), "days": of("integer"), "marks": marks});
    let parameters = json!({"type": "object", "properties": properties, "required": ["port"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "Looks up tides.", "parameters": parameters}})
}

fn arguments(port: &str) -> Value {
    json!({"port": port, "berth": "7", "days": 2, "marks": ["high", "low"]})
}

fn splitter(format: ChatFormat) -> Splitter {
    let tools = || [Signature::new(TOOL, &tool()["function"]["parameters"])].into();
    let calls = format.calls.map(|format| Calls { format, tools: tools(), most: usize::MAX });
    Splitter::new(format.reasoning, Thinking::Perhaps, calls)
}

fn split(format: ChatFormat, output: &str) -> Delta {
    splitter(format).split_all([output], FinishReason::Length)
}

/// Whether `output` is the known call, with no text before it. What follows is the template's end of a turn.
fn is_call(format: ChatFormat, output: &str) -> bool {
    let mut reader = splitter(format);
    let first = output.chars().find_map(|character| {
        let mut delta = Delta { text: character.into(), ..Delta::default() };
        reader.split(&mut delta);
        (delta.has_called || !delta.text.trim().is_empty()).then(|| delta.text.trim().is_empty())
    });
    first == Some(true)
        && matches!(&split(format, output).calls[..], [call] if call.name.as_deref() == Some(TOOL)
            && serde_json::from_str(&call.arguments).is_ok_and(|given: Value| given == arguments(PORTS[0])))
}
