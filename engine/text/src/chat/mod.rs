//! A chat's prompt, in which only the template writes special tokens.
//!
//! Filters cut, join and rewrite a client's strings, so no check on a string can tell what it will come to spell.
//! Instead the chat is also rendered with those strings masked, when every special token is the template's own:
//!
//! - If the plain rendering has the same special tokens, it is the prompt, as it is in transformers.
//! - If not, the masked rendering is the prompt, with its masked characters put back as text.

mod mask;
mod special;

use std::ops::Range;

use jiff::Timestamp;
use plimsoll_protocol::TokenId;

use self::mask::Substitutes;
pub(crate) use self::mask::{Mask, Masked};
pub use self::special::SpecialTokens;
use crate::{ChatOptions, ChatTemplate, Message, Tokenizer};

/// A rendered chat.
#[derive(Debug)]
pub struct ChatPrompt {
    text: String,
    /// The special tokens that the template wrote, in order.
    written: Vec<(TokenId, Range<usize>)>,
}

impl ChatPrompt {
    /// The prompt for `messages`.
    pub fn render(
        template: &ChatTemplate,
        special: &SpecialTokens,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Self, String> {
        let (now, substitutes) = (Timestamp::now(), Substitutes::new(special));
        let render = |mask| template.render_masked(messages, options, mask, now);
        let as_it_is = |text: String| Self { written: special.find(&text).collect(), text };
        let [first, second] = substitutes.masks();
        let masked = render(first);
        if substitutes.is_unused() {
            return masked.map(as_it_is);
        }
        // The template's complaint may quote a message, so that of the plain rendering comes first.
        let masked = masked.map_err(|problem| render(Mask::NONE).err().unwrap_or(problem))?;
        let is_alike =
            |plain: &String| special.find(plain).map(|(id, _)| id).eq(special.find(&masked).map(|(id, _)| id));
        if let Some(plain) = render(Mask::NONE).ok().filter(is_alike) {
            return Ok(as_it_is(plain));
        }

        let other = render(second)?;
        let unsure = "the messages spell a special token, and the model's chat template cannot keep it as text";
        let (mut text, mut written, mut done) = (String::with_capacity(masked.len()), Vec::new(), 0);
        for (id, place) in special.find(&masked) {
            substitutes
                .restore(masked.get(done..place.start), other.get(done..place.start), &mut text)
                .ok_or(unsure)?;
            written.push((id, text.len()..text.len() + place.len()));
            done = place.end;
            text += &masked[place];
        }
        substitutes.restore(masked.get(done..), other.get(done..), &mut text).ok_or(unsure)?;
        Ok(Self { text, written })
    }

    /// All of it.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The special token that the template opened it with, if any.
    pub fn opening_token(&self) -> Option<TokenId> {
        self.written.first().filter(|(_, place)| place.start == 0).map(|&(id, _)| id)
    }

    /// The ids of the bytes `part` of its text. `add_special_tokens` adds the model's BOS.
    pub fn encode(
        &self,
        part: Range<usize>,
        tokenizer: &Tokenizer,
        special: &SpecialTokens,
        add_special_tokens: bool,
    ) -> Result<Vec<TokenId>, String> {
        // A token may take in the white space beside it, so its place is compared by overlap.
        let is_written = |id, found: Range<usize>| {
            let from = self.written.partition_point(|(_, place)| place.end <= part.start + found.start);
            let mut overlapping =
                self.written[from..].iter().take_while(|(_, place)| place.start < part.start + found.end);
            overlapping.any(|&(written, _)| written == id)
        };
        tokenizer.encode_restricted(&self.text[part.clone()], add_special_tokens, |id| special.contains(id), is_written)
    }
}
