//! The flags for LoRA adapters, and the slots that they take by default.

use std::path::PathBuf;

use clap::Args;
use plimsoll_checkpoint::AdapterConfig;
use plimsoll_fetch::{ModelSource, Wanted};
use plimsoll_model::MAX_ADAPTER_SLOTS;
use plimsoll_plan::{DEFAULT_ADAPTER_SLOTS, Sizing};
use plimsoll_protocol::{AdapterSource, Failure, Reason};
use plimsoll_sidecar::AdapterList;

/// Adapters that need more than this in all take turns.
const MOST_FITTED_SLOTS: usize = 16;

#[derive(Args)]
pub struct AdapterFlags {
    /// A LoRA adapter, and its name in the API; repeat it for more
    #[arg(long = "adapter", value_name = "NAME=MODEL")]
    adapters: Vec<AdapterSource>,
    /// A JSON list of {"name", "source"}, one for each adapter. Changes take effect as it serves
    #[arg(long, value_name = "FILE", conflicts_with = "adapters")]
    adapters_file: Option<PathBuf>,
}

impl AdapterFlags {
    /// `sizing`, with slots for them unless it has its own number.
    pub fn fit(&self, sizing: impl Into<Sizing>) -> Result<Sizing, Failure> {
        let sizing = sizing.into();
        if sizing.adapter_slots.is_some() {
            return Ok(sizing);
        }
        let slots = |AdapterSource { name, source }: &AdapterSource| {
            let folder = source.parse::<ModelSource>().and_then(|it| it.fetch(Wanted::AdapterConfig, &mut |_| {}));
            let config = folder.and_then(|snapshot| AdapterConfig::read(&snapshot.folder));
            config.map(|it| it.slots().min(MAX_ADAPTER_SLOTS)).map_err(|failure| failure.of_adapter(name))
        };
        let each = self.adapters.iter().map(slots).collect::<Result<Vec<_>, _>>()?;
        let fitted = each.iter().max().map(|&largest| each.iter().sum::<usize>().min(MOST_FITTED_SLOTS).max(largest));
        Ok(Sizing { adapter_slots: fitted.or(self.adapters_file.as_ref().map(|_| DEFAULT_ADAPTER_SLOTS)), ..sizing })
    }

    pub fn list(self, served_names: &[String]) -> Result<AdapterList, Failure> {
        AdapterSource::check(&self.adapters, served_names)
            .map_err(|problem| Failure::new(Reason::InvalidSizing, problem))?;
        Ok(self.adapters_file.map_or(AdapterList::Given(self.adapters), AdapterList::File))
    }
}
