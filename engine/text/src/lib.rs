//! A model's text side: from messages to a prompt, from text to tokens, and back.
//!
//! ```text
//! messages ─► ChatTemplate ─► ChatPrompt ─► Tokenizer ─► token ids ─► Detokenizer ─► text
//! ```

mod chat;
mod detokenizer;
mod floats;
mod generation_defaults;
mod jinja;
mod template;
mod tojson;
mod tokenizer;
mod tokenizer_config;

pub use chat::{ChatPrompt, SpecialTokens};
pub use detokenizer::Detokenizer;
pub use generation_defaults::GenerationDefaults;
pub use template::{ChatOptions, ChatTemplate, Message, Turn};
pub use tokenizer::Tokenizer;
