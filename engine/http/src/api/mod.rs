//! The parts of the API that both the sidecar and the gateway speak.

mod cors;
mod dialect;
mod error;
mod journal;
mod key;
mod models;

pub use cors::{Origin, with_cors};
pub use dialect::{Dialect, Event};
pub use error::{ErrorBody, ErrorClass};
pub use journal::{ADAPTER_NAME, JOURNAL, KEY_NAME, Record, USAGE, strip_journal_headers};
pub use key::{KEY_HEADERS, presented_keys};
pub use models::{model_card, model_list};
