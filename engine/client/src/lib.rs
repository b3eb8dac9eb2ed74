//! A client of any OpenAI-compatible server, for `plimsoll bench` and `plimsoll chat`. It knows only the public API.

mod address;
pub mod bench;
mod endpoint;
mod error;
mod events;

pub use address::Address;
pub use endpoint::Endpoint;
pub use error::Error;
pub use events::Events;

/// `text`, with whatever a terminal would obey written out instead. Line feeds and tabs stay.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            // These reorder the text that follows them.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => shown.extend(character.escape_unicode()),
            _ if character.is_control() => shown.extend(character.escape_unicode()),
            _ => shown.push(character),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_escape_reaches_a_terminal() {
        let shown = super::printable("a\x1b]0;x\x07\u{9b}2J\x08\u{202e}é\t🙂\r\n");
        assert_eq!(shown, "a\\u{1b}]0;x\\u{7}\\u{9b}2J\\u{8}\\u{202e}é\t🙂\n");
    }
}
