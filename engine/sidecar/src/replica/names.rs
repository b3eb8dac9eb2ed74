//! The names that the replica answers to: the model's own, and those of its LoRA adapters.

use std::sync::Arc;

use plimsoll_protocol::{Adapter, AdapterReport};

use super::Replica;
use crate::error::ApiError;

/// What a request's `model` stands for.
pub(crate) struct ServedModel {
    pub name: String,
    pub adapter: Option<Arc<Adapter>>,
}

/// The adapters, as far as they are known.
#[derive(Clone, Default)]
pub(crate) struct Adapters {
    /// Each with what its requests carry, if it is ready.
    pub all: Vec<(AdapterReport, Option<Arc<Adapter>>)>,
    /// Whether the first list of them has yet to come, or to be checked.
    pub are_awaited: bool,
}

impl Replica {
    pub(crate) fn set_adapters(&self, adapters: Adapters) {
        self.record().adapters = adapters;
    }

    /// The model's own come first, and then those of the adapters that are ready.
    pub(crate) fn served_names(&self) -> Vec<String> {
        let record = self.record();
        let ready = record.adapters.all.iter().filter(|(_, adapter)| adapter.is_some());
        self.names.iter().chain(ready.map(|(report, _)| &report.name)).cloned().collect()
    }

    /// What was asked for, or else the model by its first name.
    pub(crate) fn resolve_name(&self, asked: Option<&str>) -> Result<ServedModel, ApiError> {
        if let Some(name) = self.names.iter().find(|name| asked.is_none_or(|asked| asked == *name)) {
            return Ok(ServedModel { name: name.clone(), adapter: None });
        }
        let (name, record) = (asked.unwrap_or_default().to_owned(), self.record());
        match record.adapters.all.iter().find(|(report, _)| report.name == name) {
            Some((_, adapter @ Some(_))) => Ok(ServedModel { name, adapter: adapter.clone() }),
            Some((AdapterReport { failure: Some(failure), .. }, _)) => {
                Err(ApiError::AdapterFailed(name, failure.message.clone()))
            }
            Some(_) => Err(ApiError::NotReady(format!("the adapter {name:?} is loading"))),
            None if record.adapters.are_awaited => Err(ApiError::NotReady("its adapters are not known yet".into())),
            None => {
                drop(record);
                Err(ApiError::UnknownModel { asked: name, served: self.served_names() })
            }
        }
    }
}
