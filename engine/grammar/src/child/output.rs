//! A request's output, as its matcher is to read it: of a list of tool calls only the last, and of a long JSON string
//! only what is not in its [`Gaps`].

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Constraint, TokenId};

use super::calls;
use super::lengths::Gaps;

#[derive(Default)]
pub(super) struct Output {
    text: Vec<u8>,
    /// Each token that has added to the text, and where it ends there.
    tokens: Vec<(TokenId, u32)>,
    /// The start of a character that follows the text, and may be left out of it once it is complete.
    pub partial: Vec<u8>,
    /// The tool that is being called, once its name is complete.
    pub tool: Option<usize>,
    pub gaps: Gaps,
    /// The bytes of the longest token, if there are to be gaps.
    reach: Option<usize>,
    /// How many JSON lists and objects are open.
    depth: usize,
    /// Where the open JSON string begins in the text, and how many characters it has had.
    string: Option<(usize, usize)>,
    /// Whether the call's first key has been read, so that the next string is its name.
    awaits_name: bool,
}

impl Output {
    pub(super) fn new(constraint: &Constraint, reach: Option<usize>) -> Self {
        let gaps =
            if let Constraint::JsonSchema(schema) = constraint { Gaps::of(schema, reach) } else { Gaps::default() };
        Self { gaps, reach, ..Self::default() }
    }

    /// Returns whether the text has begun afresh or has another grammar, so that its matcher is of no more use.
    pub(super) fn push(&mut self, token: TokenId, text: &[u8], constraint: &Constraint) -> bool {
        let tools = if let Constraint::ToolCalls { tools, .. } = constraint { Some(&tools[..]) } else { None };
        let mut is_stale = false;
        if tools.is_some() || !self.gaps.is_empty() {
            text.iter().for_each(|&byte| is_stale |= self.push_json(byte, tools));
        } else {
            self.text.extend(text);
        }
        if self.text.len() > self.start_of(self.tokens.len()) {
            self.tokens.push((token, self.text.len() as u32));
        }
        is_stale
    }

    fn push_json(&mut self, byte: u8, tools: Option<&[(String, String)]>) -> bool {
        if let Some((_, length)) = self.string.as_mut().filter(|_| byte != b'"' || !self.partial.is_empty()) {
            self.partial.push(byte);
            if is_character(&self.partial) {
                let is_kept = !self.gaps.contains(*length);
                self.text.extend(self.partial.drain(..).filter(|_| is_kept));
                *length += 1;
            }
            return false;
        }
        self.text.push(byte);
        match (self.string.take(), byte, tools) {
            (Some((start, _)), _, Some(tools)) if self.tool.is_none() => return self.read_name(start, tools),
            (None, b'"', _) => self.string = Some((self.text.len() - 1, 0)),
            (None, b'{', Some(_)) if self.depth == 1 => {
                *self = Self { text: b"[{".into(), depth: 2, reach: self.reach, ..Self::default() };
                return true;
            }
            (None, b'[' | b'{', _) => self.depth += 1,
            (None, b']' | b'}', _) => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        false
    }

    /// Returns whether the string that begins at `start` names the tool.
    fn read_name(&mut self, start: usize, tools: &[(String, String)]) -> bool {
        if std::mem::replace(&mut self.awaits_name, true) {
            self.tool = tools.iter().position(|(name, _)| calls::quoted(name).as_bytes() == &self.text[start..]);
        }
        self.tool.inspect(|&tool| self.gaps = Gaps::of(&tools[tool].1, self.reach)).is_some()
    }

    /// The token at `index`, and its text.
    pub(super) fn get(&self, index: usize) -> Option<(TokenId, &[u8])> {
        let &(token, end) = self.tokens.get(index)?;
        Some((token, &self.text[self.start_of(index)..end as usize]))
    }

    fn start_of(&self, index: usize) -> usize {
        self.tokens[..index].last().map_or(0, |&(_, end)| end as usize)
    }

    pub(super) fn size(&self) -> Bytes {
        Bytes((self.text.capacity() + self.tokens.capacity() * size_of::<(TokenId, u32)>()) as u64)
    }
}

/// Whether the start of a character in a JSON string is all of it. A surrogate pair is one character.
fn is_character(bytes: &[u8]) -> bool {
    match bytes {
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => bytes.len() == 12,
        [b'\\', b'u', ..] => bytes.len() == 6,
        [b'\\', ..] => bytes.len() == 2,
        [first, ..] => bytes.len() >= first.leading_ones() as usize,
        [] => false,
    }
}
