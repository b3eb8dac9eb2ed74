//! Turns tokens into text as they come.

use std::ops::RangeInclusive;

use plimsoll_protocol::TokenId;

use crate::Tokenizer;

/// Tokens that give no whole character are held back, up to this many.
const MAX_HELD: usize = 64;
/// How many of a prompt's tokens to look back over. One of these starts at a character, if the prompt is text.
const CONTEXT: RangeInclusive<usize> = 4..=8;

/// Gives each token's text once it is certain. A token's text can depend on the one before, and a character can
/// span several, so it decodes a short window that ends in the newest token.
#[derive(Clone, Debug, Default)]
pub struct Detokenizer {
    window: Vec<TokenId>,
    /// How many of the window's tokens have been given out already, and their text.
    given: usize,
    given_text: String,
}

impl Detokenizer {
    /// For text that continues `prompt`, so that a space at the join is kept.
    pub fn after(tokenizer: &Tokenizer, prompt: &[TokenId]) -> Self {
        let last = |count: usize| &prompt[prompt.len().saturating_sub(count)..];
        // Some decoders give up on a whole run of byte tokens if it opens with part of a character.
        let whole = CONTEXT.map(last).find(|window| !tokenizer.decode(window).contains(char::REPLACEMENT_CHARACTER));
        let window = whole.unwrap_or(last(*CONTEXT.start())).to_vec();
        Self { given: window.len(), given_text: tokenizer.decode(&window), window }
    }

    /// Adds a token, and returns the text that it completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId) -> String {
        self.window.push(token);
        let text = tokenizer.decode(&self.window);
        let is_unfinished = text.ends_with(char::REPLACEMENT_CHARACTER) || text == self.given_text;
        if is_unfinished && self.window.len() - self.given < MAX_HELD {
            return String::new();
        }
        self.give(tokenizer, &text)
    }

    /// Returns what is still held back, with U+FFFD for a character that was never finished.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> String {
        self.give(tokenizer, &tokenizer.decode(&self.window))
    }

    fn give(&mut self, tokenizer: &Tokenizer, text: &str) -> String {
        let shared = text.chars().zip(self.given_text.chars()).take_while(|(new, old)| new == old);
        let fresh = text[shared.map(|(character, _)| character.len_utf8()).sum()..].to_owned();
        self.window.drain(..self.given);
        self.given = self.window.len();
        self.given_text = tokenizer.decode(&self.window);
        fresh
    }
}
