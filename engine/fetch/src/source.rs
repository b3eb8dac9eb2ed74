//! Where a model comes from.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, HubModel, Progress, Reason, RemoteModel, StoreModel};

use crate::{hub, store};

/// A folder, `org/name`, `hf://org/name[@revision]`, `s3://bucket/prefix` or `oci://registry/repository:tag`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelSource {
    /// Files on this machine.
    Folder(PathBuf),
    /// A repository on the hub.
    Hub(HubModel),
    /// Objects in a bucket, or an image in a registry.
    Store(StoreModel),
}

/// How much of a model to download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Only what a plan is made from, from the cache if it is there.
    Config,
    /// Enough to list the files that serving reads, and learn their sizes.
    Listing,
    /// All that serving reads.
    Everything,
    /// The same, and a large download says when it has become [loadable](Download::loadable).
    EverythingToLoad,
    /// The files of a LoRA adapter.
    Adapter,
    /// Only its config, from the cache if it is there.
    AdapterConfig,
}

/// How a download stands. It is given again whenever a field changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Download<'a> {
    /// How far it has come.
    pub progress: Progress,
    /// Whether it now waits for the server to send: not for the disk, another process or the time to try again.
    pub awaits_server: bool,
    /// The model's folder, once that lacks only shards and has [their headers](plimsoll_checkpoint::arriving).
    pub loadable: Option<&'a Path>,
}

/// A folder that holds what was wanted of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Its absolute path.
    pub folder: PathBuf,
    /// What pins it: the hub's commit, or the digest of what a store has.
    pub commit: Option<String>,
    /// The size of the files that were listed on the hub or in a store, whether or not they were downloaded.
    pub remote_bytes: Bytes,
}

impl ModelSource {
    /// Finds the model's folder, downloading what is `wanted` and not yet in the cache.
    pub fn fetch(&self, wanted: Wanted, on_progress: &mut dyn FnMut(Download)) -> Result<Snapshot, Failure> {
        match self {
            Self::Hub(model) => hub::fetch(model, wanted, on_progress),
            Self::Store(model) => store::fetch(model, wanted, on_progress),
            Self::Folder(path) => {
                let not_found = |problem| Failure::new(Reason::ModelNotFound, format!("{}: {problem}", path.display()));
                match path.canonicalize() {
                    Ok(folder) if folder.is_dir() => Ok(Snapshot { folder, commit: None, remote_bytes: Bytes(0) }),
                    Ok(_) => Err(not_found("this is a file: give the folder that holds config.json".into())),
                    Err(error) => Err(not_found(format!("cannot open the model's folder: {error}"))),
                }
            }
        }
    }

    /// The kind of failure when its server does not answer.
    pub fn unavailable(&self) -> Reason {
        if matches!(self, Self::Store(_)) { Reason::StoreUnavailable } else { Reason::HubUnavailable }
    }
}

impl FromStr for ModelSource {
    type Err = Failure;

    /// A path that exists wins over a hub model of the same name.
    fn from_str(text: &str) -> Result<Self, Failure> {
        match text.parse() {
            _ if Path::new(text).exists() => Ok(Self::Folder(text.into())),
            Ok(RemoteModel::Hub(model)) => Ok(Self::Hub(model)),
            Ok(RemoteModel::Store(model)) => Ok(Self::Store(model)),
            Err(error) if text.contains("://") => Err(Failure::new(Reason::ModelNotFound, error)),
            Err(_) => Ok(Self::Folder(text.into())),
        }
    }
}

impl fmt::Display for ModelSource {
    /// The model's usual name in the API: its hub id, its uri without a digest, or its path as given.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Hub(model) => model.id().fmt(f),
            Self::Store(model) => model.unpinned().fmt(f),
        }
    }
}
