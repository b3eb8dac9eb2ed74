//! The prompt, as the start of an answer.

use plimsoll_protocol::TokenId;
use plimsoll_text::{Detokenizer, Tokenizer};

#[derive(Default)]
pub(super) struct Echo {
    pub text: String,
    /// Where each token starts in the text, in characters.
    pub offsets: Vec<u32>,
}

impl Echo {
    /// A prompt that came as `text` is echoed as it came.
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[TokenId], text: Option<&str>) -> Self {
        let (mut echo, mut detokenizer, mut offset) = (Self::default(), Detokenizer::default(), 0);
        for &token in prompt {
            echo.offsets.push(offset);
            let is_in_text = |text: &str| {
                text.get(echo.text.len()..).is_some_and(|rest| rest.starts_with(&tokenizer.decode(&[token])))
            };
            // A BOS that the tokenizer added takes no room.
            if !tokenizer.is_special(token) || text.is_none_or(is_in_text) {
                let fresh = detokenizer.push(tokenizer, token);
                offset += fresh.chars().count() as u32;
                echo.text += &fresh;
            }
        }
        echo.text = text.map_or_else(|| echo.text + &detokenizer.finish(tokenizer), str::to_owned);
        echo
    }

    pub(super) fn size(&self) -> usize {
        self.text.capacity() + self.offsets.capacity() * size_of::<u32>()
    }
}
