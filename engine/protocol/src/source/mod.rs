//! The names of models that are downloaded.

mod hub;
mod store;

use std::fmt;
use std::str::FromStr;

pub use self::hub::{HubModel, ParseHubModelError};
pub use self::store::{Place, StoreModel};

/// A model or an adapter that is downloaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteModel {
    /// On a hub.
    Hub(HubModel),
    /// In a bucket or a registry.
    Store(StoreModel),
}

impl RemoteModel {
    /// The same at the commit or digest that was found for it, if there is one.
    pub fn pinned(&self, version: Option<&str>) -> Self {
        let pinned = version.and_then(|version| match self {
            Self::Hub(model) => model.at(version).ok().map(Self::Hub),
            Self::Store(model) => model.at(version).map(Self::Store),
        });
        pinned.unwrap_or_else(|| self.clone())
    }
}

impl FromStr for RemoteModel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some(("s3" | "oci", _)) => text.parse().map(Self::Store),
            None | Some(("hf" | "https", _)) => text.parse().map(Self::Hub).map_err(|error| error.to_string()),
            Some((scheme, _)) => {
                Err(format!("{text:?} cannot be fetched: use hf://, s3:// or oci://, not {scheme}://"))
            }
        }
    }
}

impl fmt::Display for RemoteModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub(model) => model.fmt(f),
            Self::Store(model) => model.fmt(f),
        }
    }
}
