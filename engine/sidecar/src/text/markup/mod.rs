//! Parts a chat model's output into its reasoning, its answer and its tool calls, as the text comes.
//!
//! Both stages decide a character at a time, so the result does not depend on how the text is cut into tokens.

mod calls;
mod format;
mod marker;
mod reasoning;
#[cfg(test)]
mod tests;

pub(crate) use calls::Calls;
pub(crate) use format::CallFormat;
pub(crate) use reasoning::Thinking;

use self::calls::CallReader;
use self::reasoning::ThoughtReader;
use crate::text::Delta;

#[derive(Clone, Default)]
pub(crate) struct Splitter {
    thoughts: ThoughtReader,
    calls: Option<CallReader>,
}

impl Splitter {
    pub(crate) fn new(thinking: Thinking, calls: Option<Calls>) -> Self {
        Self { thoughts: ThoughtReader::new(thinking), calls: calls.map(CallReader::new) }
    }

    /// The markers that it looks for. Some are special tokens, whose text it must see all the same.
    pub(crate) fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.thoughts.markers().iter().chain(self.calls.as_ref().map_or(&[][..], CallReader::markers)).copied()
    }

    /// Moves the reasoning and the calls out of the delta's text, and holds back what is not certain yet.
    pub(crate) fn split(&mut self, delta: &mut Delta) {
        let (text, is_last) = (std::mem::take(&mut delta.text), delta.finish.is_some());
        let answer = self.thoughts.pass(text, is_last, &mut delta.reasoning);
        match &mut self.calls {
            Some(calls) => calls.pass(&answer, is_last, delta),
            None => delta.text = answer,
        }
    }

    /// The reasoning, the text and the calls of an output that comes in `parts`.
    #[cfg(any(test, feature = "fuzz"))]
    pub(crate) fn split_all<'a>(
        mut self,
        parts: impl IntoIterator<Item = &'a str>,
    ) -> (String, String, Vec<crate::text::Call>) {
        let last = Delta { finish: Some(crate::text::FinishReason::Length), ..Delta::default() };
        let mut whole = Delta::default();
        for mut delta in parts.into_iter().map(|part| Delta { text: part.into(), ..Delta::default() }).chain([last]) {
            self.split(&mut delta);
            whole.append(delta);
        }
        (whole.reasoning, whole.text, whole.calls)
    }
}
