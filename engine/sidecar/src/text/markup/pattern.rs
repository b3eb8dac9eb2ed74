//! Matches markup against text that may not be complete yet.
//!
//! A pattern is literal but for three symbols. A space is any white space, or none. `$` is a name, and `*` is the rest
//! of a line up to the pattern's next character.

/// The most bytes that are held back to see whether they are markup, white space included.
pub(super) const MAX_MARKUP: usize = 512;
/// The most bytes of a value or a call that are held back until it is complete.
pub(super) const MAX_HELD: usize = 64 << 10;

/// Only more text can decide.
pub(super) struct Wait;

pub(super) struct Found<'a> {
    /// Of the pattern.
    pub index: usize,
    /// In bytes, with the white space before it.
    pub length: usize,
    /// What its first `$` and `*` stood for.
    pub fields: [&'a str; 2],
}

/// What a reader has yet to decide about.
#[derive(Clone, Copy)]
pub(super) struct Unread<'a> {
    pub text: &'a str,
    /// Whether the output ends with it.
    pub is_last: bool,
}

impl<'a> Unread<'a> {
    pub(super) fn skip(self, bytes: usize) -> Self {
        Self { text: &self.text[bytes..], ..self }
    }

    /// Its first character, or `None` at the end of the output.
    pub(super) fn first(self) -> Result<Option<char>, Wait> {
        if self.text.is_empty() && !self.is_last { Err(Wait) } else { Ok(self.text.chars().next()) }
    }

    /// The first of `patterns` that it starts with.
    pub(super) fn at(self, patterns: &[&str]) -> Result<Option<Found<'a>>, Wait> {
        self.find(self.text, patterns)
    }

    /// The same, after any white space.
    pub(super) fn next(self, patterns: &[&str]) -> Result<Option<Found<'a>>, Wait> {
        self.find(self.text.trim_start(), patterns)
    }

    /// How many bytes are plain text, once [`Self::next`] has found nothing.
    pub(super) fn plain(self) -> Result<usize, Wait> {
        let first = self.text.chars().next().ok_or(Wait)?;
        Ok(first.len_utf8().max(self.text.len() - self.text.trim_start().len()))
    }

    fn find(self, start: &'a str, patterns: &[&str]) -> Result<Option<Found<'a>>, Wait> {
        for (index, pattern) in patterns.iter().enumerate() {
            match strip(pattern, start) {
                Ok(Some((rest, fields))) => {
                    return Ok(Some(Found { index, length: self.text.len() - rest.len(), fields }));
                }
                Err(Wait) if !self.is_last && self.text.len() <= MAX_MARKUP => return Err(Wait),
                Ok(None) | Err(Wait) => {}
            }
        }
        Ok(None)
    }
}

/// What follows `pattern` in `text`, and the fields.
fn strip<'a>(pattern: &str, mut text: &'a str) -> Result<Option<(&'a str, [&'a str; 2])>, Wait> {
    let (mut fields, mut symbols) = ([""; 2], pattern.chars().peekable());
    let mut unfilled = fields.iter_mut();
    while let Some(symbol) = symbols.next() {
        let length = match symbol {
            ' ' => text.find(|it: char| !it.is_whitespace()),
            '$' => text.find(|it: char| !it.is_alphanumeric() && !"_-.:/".contains(it)),
            '*' => text.find(|it| it == '\n' || symbols.peek() == Some(&it)),
            _ => text.chars().next().map(|it| if it == symbol { it.len_utf8() } else { 0 }),
        };
        let (matched, rest) = text.split_at(length.ok_or(Wait)?);
        if symbol != ' ' && matched.is_empty() {
            return Ok(None);
        }
        if matches!(symbol, '$' | '*')
            && let Some(field) = unfilled.next()
        {
            *field = matched.trim();
        }
        text = rest;
    }
    Ok(Some((text, fields)))
}
