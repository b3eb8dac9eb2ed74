//! Finds, downloads and reads model checkpoints.
//!
//! ```text
//! ModelSource ──fetch──► Snapshot (a folder) ─┬─► Model                config.json, generation_config.json
//!                                             ├─► Weights              *.safetensors
//!                                             ├─► Tokenizer            tokenizer.json
//!                                             └─► ChatTemplate         chat_template.jinja, tokenizer_config.json
//! ```
//!
//! Every error is a [`Failure`](plimsoll_protocol::Failure) that names the file and the cause.

mod chat;
mod config;
mod detokenizer;
mod files;
mod fingerprint;
mod generation_defaults;
mod hub;
mod inspect;
mod jinja;
mod locate;
mod noise;
mod shards;
mod source;
mod template;
mod tensors;
mod tojson;
mod tokenizer;
mod tokenizer_config;
mod weights;

pub use chat::{ChatPrompt, SpecialTokens};
pub use config::{eos_tokens, read_model};
pub use detokenizer::Detokenizer;
pub use files::read_text;
pub use fingerprint::check_fingerprint;
pub use generation_defaults::GenerationDefaults;
pub use inspect::inspect;
pub use source::{Download, ModelSource, Snapshot, Wanted};
pub use template::{ChatOptions, ChatTemplate, Message, Turn};
pub use tensors::Tensor;
pub use tokenizer::Tokenizer;
pub use weights::{Weights, open};
