//! Arguments as XML elements: `<parameter=days>2</parameter>`.

use super::signature::Types;
use super::value::Value;
use super::{Signature, Step, quote};
use crate::text::markup::formats::Tags;
use crate::text::markup::pattern::{Unread, Wait};

#[derive(Clone)]
pub(in crate::text::markup) struct Tagged {
    tags: &'static Tags,
    tool: Option<usize>,
    value: Option<Value>,
    has_arguments: bool,
}

impl Tags {
    /// Whether another argument comes next, or the end of the call.
    pub(in crate::text::markup) fn continue_at(&self, unread: Unread) -> Result<bool, Wait> {
        Ok(unread.next(&[self.key])?.is_some() || unread.next(self.call_ends)?.is_some())
    }

    /// The length of the padding that starts here.
    fn padding(&self, unread: Unread) -> Result<usize, Wait> {
        Ok(usize::from(self.is_padded && unread.first()? == Some('\n')))
    }

    /// The length of the end of a value, if that starts here. Nothing is escaped, so a value may have the closing tag
    /// in it, and only what follows tells.
    fn value_end_at(&self, unread: Unread, tool: Option<&Signature>) -> Result<Option<usize>, Wait> {
        let padding = self.padding(unread)?;
        if padding > 0 {
            let line = unread.skip(padding);
            let is_key = line.at(&[self.key])?.zip(tool).is_some_and(|(tag, tool)| tool.has(tag.fields[0]));
            if is_key || line.at(self.unclosed_ends)?.is_some() {
                return Ok(Some(padding));
            }
        }
        let Some(tag) = unread.skip(padding).at(&[self.value_end])? else { return Ok(None) };
        let rest = unread.skip(padding + tag.length);
        let is_end = match self.continue_at(Unread { is_last: false, ..rest }) {
            Err(Wait) if unread.is_last => true,
            decided => decided?,
        };
        Ok(is_end.then_some(padding + tag.length))
    }
}

impl Tagged {
    pub(super) fn new(tags: &'static Tags, tool: Option<usize>) -> Self {
        Self { tags, tool, value: None, has_arguments: false }
    }

    pub(super) fn step(&mut self, unread: Unread, tools: &[Signature], json: &mut String) -> Result<Step, Wait> {
        let Some(value) = &mut self.value else { return self.step_between(unread, tools, json) };
        if let Some(length) = self.tags.value_end_at(unread, self.tool.map(|tool| &tools[tool]))? {
            value.close(json);
            self.value = None;
            return Ok(Step::over(length));
        }
        let Some(character) = unread.first()? else {
            value.release(json);
            return Ok(Step::BROKEN_OFF);
        };
        value.push(&unread.text[..character.len_utf8()], json);
        Ok(Step::over(character.len_utf8()))
    }

    fn step_between(&mut self, unread: Unread, tools: &[Signature], json: &mut String) -> Result<Step, Wait> {
        if let Some(end) = unread.next(self.tags.call_ends)? {
            json.push('}');
            return Ok(Step { length: end.length, is_done: true });
        }
        let Some(tag) = unread.next(&[self.tags.key])? else { return Ok(Step::BROKEN_OFF) };
        let ([key, is_string], padding) = (tag.fields, self.tags.padding(unread.skip(tag.length))?);
        if std::mem::replace(&mut self.has_arguments, true) {
            *json += ", ";
        }
        quote(key, json);
        *json += ": ";
        self.value = Some(Value::new(match is_string {
            "true" => Types::STRING,
            "false" => Types::NOT_STRING,
            _ => self.tool.map_or(Types::STRING, |tool| tools[tool].types_of(key)),
        }));
        Ok(Step::over(tag.length + padding))
    }
}
