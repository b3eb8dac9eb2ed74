//! Parts a chat model's output into its reasoning, its answer and its tool calls, as the text comes.
//!
//! ```text
//! template ─► recognize ─► a row of formats ─┬► Splitter: reasoning or channels ─► calls ─► arguments
//!                                            └► replay and offer: earlier answers and the tools go into the prompt
//! ```

mod arguments;
mod calls;
mod channels;
mod formats;
mod offer;
mod pattern;
mod reader;
mod reasoning;
mod recognize;
mod replay;
#[cfg(test)]
mod tests;

pub(crate) use arguments::Signature;
pub(crate) use calls::Calls;
pub(crate) use formats::{CALL_FORMATS, CallFormat, FORCED_ARGUMENTS, FORCED_LIST, ReasoningFormat};
pub(crate) use reasoning::Thinking;
pub(crate) use recognize::ChatFormat;
pub(crate) use replay::tool_call;

use self::calls::CallReader;
use self::channels::ChannelReader;
use self::formats::Layout;
use self::reader::Reader;
use self::reasoning::{ReasoningReader, Trimmer};
use crate::text::{Delta, FinishReason};

#[derive(Clone, Default)]
pub(crate) struct Splitter {
    reasoning: Option<Reasoning>,
    calls: Option<Box<CallReader>>,
    /// What to expect once the model has opened the calls of its constraint.
    constrained: Option<Calls>,
    trimmer: Trimmer,
}

#[derive(Clone)]
enum Reasoning {
    Marked(ReasoningReader),
    Channels(ChannelReader),
}

impl Splitter {
    pub(crate) fn new(reasoning: Option<&'static ReasoningFormat>, thinking: Thinking, calls: Option<Calls>) -> Self {
        let openers = calls.as_ref().map_or(&[][..], |calls| calls.format.openers);
        let reasoning = reasoning.map(|format| match format.layout {
            Layout::Channels => Reasoning::Channels(ChannelReader::new(
                thinking != Thinking::Never,
                calls.as_ref().map(|it| it.tools.clone()),
            )),
            Layout::Plain | Layout::Wrapped(_) => Reasoning::Marked(ReasoningReader::new(format, thinking, openers)),
        });
        Self { reasoning, calls: calls.map(CallReader::new).map(Box::new), ..Self::default() }
    }

    /// The same, until [`Self::open_calls`].
    pub(crate) fn until_opened(self, calls: Calls) -> Self {
        Self { constrained: Some(calls), ..self }
    }

    /// The model has opened the calls of its constraint, just after `delta`.
    pub(crate) fn open_calls(&mut self, delta: &mut Delta) {
        let Some(expected) = self.constrained.take() else { return };
        self.calls = Some(Box::new(match self.calls.take() {
            Some(earlier) => earlier.hand_over(expected, delta),
            None => CallReader::new(expected),
        }));
    }

    /// Whether `token` is part of the markup that it looks for. It must see the text of those, even if they are special.
    pub(crate) fn reads(&self, token: &str) -> bool {
        let marks_reasoning = self.reasoning.as_ref().is_some_and(|reasoning| match reasoning {
            Reasoning::Marked(reader) => reader.reads(token),
            Reasoning::Channels(_) => ChannelReader::reads(token),
        });
        let mut patterns = self.calls.iter().flat_map(|calls| calls.expected().format.patterns());
        marks_reasoning || patterns.any(|pattern| pattern.contains(token))
    }

    /// The bytes that it holds before any output.
    pub(crate) fn size(&self) -> usize {
        // Where there are both, they share their tools.
        let calls = self.calls.as_deref().map(CallReader::expected).or(self.constrained.as_ref());
        calls.map_or(0, |calls| size_of::<CallReader>() + calls.tools.iter().map(Signature::size).sum::<usize>())
    }

    /// Moves the reasoning and the calls out of the delta's text, and holds back what is not certain yet.
    pub(crate) fn split(&mut self, delta: &mut Delta) {
        match &mut self.reasoning {
            Some(Reasoning::Marked(reader)) => reader.pass(delta),
            Some(Reasoning::Channels(reader)) => reader.pass(delta),
            None => {}
        }
        if let Some(calls) = &mut self.calls {
            calls.pass(delta);
            delta.has_called = calls.has_called();
        }
    }

    /// For text that is known to be reasoning.
    pub(crate) fn take_as_reasoning(&mut self, delta: &mut Delta) {
        self.trimmer.pass(&std::mem::take(&mut delta.text), &mut delta.reasoning);
    }

    /// All of an output that comes in `parts`.
    pub(crate) fn split_all<'a>(mut self, parts: impl IntoIterator<Item = &'a str>, finish: FinishReason) -> Delta {
        let last = Delta { finish: Some(finish), ..Delta::default() };
        let mut whole = Delta::default();
        for mut delta in parts.into_iter().map(|part| Delta { text: part.into(), ..Delta::default() }).chain([last]) {
            self.split(&mut delta);
            whole.append(delta);
        }
        whole
    }

    /// Splits `text` in each format that it has markers of, and panics if the result depends on where it is cut.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn assert_consistent(text: &str, parts: &[&str]) {
        let schema = serde_json::json!({"properties": {"a": {"type": "string"}}, "additionalProperties": true});
        let tools: std::sync::Arc<[_]> = [Signature::new("f", &schema)].into();
        let reasoning = formats::REASONING_FORMATS.iter().rfind(|format| text.contains(format.opening));
        let (thinking, finish) = match text.len() % 3 {
            0 => (Thinking::Now, FinishReason::Eos(0)),
            _ => (Thinking::Perhaps, FinishReason::Length),
        };
        let is_relevant = |format: &&CallFormat| {
            format.openers.iter().any(|opener| text.contains(opener))
                || (format.may_be_unmarked && text.starts_with(['[', '{']))
        };
        let formats = CALL_FORMATS.iter().chain([&FORCED_LIST, &FORCED_ARGUMENTS]).filter(is_relevant);
        for calls in formats.map(|format| Some(Calls { format, tools: tools.clone(), most: 2 })).chain([None]) {
            let splitter = Self::new(reasoning, thinking, calls);
            let [whole, cut] = [&[text], parts].map(|parts| {
                let delta = splitter.clone().split_all(parts.iter().copied(), finish.clone());
                (delta.reasoning, delta.text, delta.calls)
            });
            assert_eq!(whole, cut);
        }
    }
}
