//! The parts of the API that both the sidecar and the gateway speak.

mod error;
mod key;
mod models;

pub use error::{Dialect, ErrorBody, ErrorClass};
pub use key::{KEY_HEADERS, presented_keys};
pub use models::{model_card, model_list};
