//! Gemma's arguments: JSON's brackets, with bare keys and a token for the quotation mark.

use super::signature::Types;
use super::{Step, escape, quote, value};
use crate::text::markup::pattern::{MAX_MARKUP, Unread, Wait};

/// As deep as JSON parsers commonly go.
const MAX_DEPTH: usize = 128;

#[derive(Clone)]
pub(in crate::text::markup) struct Quoted {
    quote: &'static str,
    /// The brackets that are open.
    open: Vec<char>,
    is_in_string: bool,
    is_at_key: bool,
}

impl Quoted {
    pub(super) fn new(quote: &'static str) -> Self {
        Self { quote, open: vec!['{'], is_in_string: false, is_at_key: true }
    }

    pub(super) fn step(&mut self, unread: Unread, json: &mut String) -> Result<Step, Wait> {
        if let Some(mark) = unread.at(&[self.quote])? {
            json.push('"');
            self.is_in_string = !self.is_in_string;
            return Ok(Step::over(mark.length));
        }
        let Some(character) = unread.first()? else { return Ok(Step::BROKEN_OFF) };
        match character {
            _ if self.is_in_string => escape(&unread.text[..character.len_utf8()], json),
            _ if character.is_whitespace() => {}
            '{' | '[' if self.open.len() == MAX_DEPTH => return Ok(Step::BROKEN_OFF),
            '{' | '[' | '}' | ']' | ',' | ':' => self.punctuate(character, json),
            _ => return self.take_word(unread, json),
        }
        Ok(Step { length: character.len_utf8(), is_done: self.open.is_empty() })
    }

    fn punctuate(&mut self, character: char, json: &mut String) {
        json.push(character);
        match character {
            '{' | '[' => self.open.push(character),
            '}' | ']' => _ = self.open.pop(),
            _ => json.push(' '),
        }
        self.is_at_key = character != ':' && self.open.last() == Some(&'{');
    }

    /// A key, a number or a constant.
    fn take_word(&self, unread: Unread, json: &mut String) -> Result<Step, Wait> {
        let ends: &[char] = if self.is_at_key { &[':', '}', '<'] } else { &[',', '}', ']', '<'] };
        let length = match unread.text.find(ends) {
            None if !unread.is_last && unread.text.len() <= MAX_MARKUP => return Err(Wait),
            None | Some(0) => return Ok(Step::BROKEN_OFF),
            Some(length) => length,
        };
        let word = unread.text[..length].trim_end();
        match serde_json::from_str::<String>(word) {
            // The model has slipped into JSON.
            Ok(_) => *json += word,
            Err(_) if self.is_at_key => quote(word, json),
            Err(_) => value::write(Types::ANY, word, json),
        }
        Ok(Step::over(length))
    }
}
