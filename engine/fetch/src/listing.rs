//! Works out which files of a repository are wanted, wherever it is kept, and has them downloaded.

use std::io::{self, Read};
use std::path::Path;

use plimsoll_checkpoint::files::*;
use plimsoll_checkpoint::{dense_weights, module_configs, shard_names};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason};

use crate::cache::RepoCache;
use crate::checksum::Checksum;
use crate::download::{self, Report};
use crate::{Download, Snapshot, Wanted, headers};

/// The hub or a store.
pub(crate) trait Remote: Sync {
    fn find(&self, commit: &str, name: &str) -> Result<Lookup, Failure>;

    /// Has `read` take what it wants from the start of the file, unverified and in one try. `None` if either fails.
    fn peek(
        &self,
        commit: &str,
        file: &RemoteFile,
        read: &mut dyn FnMut(&mut dyn Read) -> io::Result<()>,
    ) -> Option<()>;

    /// Completes the file at `partial`, which an earlier run may have begun, and verifies it.
    fn transfer(&self, commit: &str, file: &RemoteFile, partial: &Path, report: Report) -> Result<(), Failure>;
}

pub(crate) struct RemoteFile {
    pub name: String,
    /// Its blob's name in the cache.
    pub etag: String,
    pub size: Bytes,
    /// Of no bytes yet.
    pub checksum: Option<Checksum>,
}

impl RemoteFile {
    /// Those of sentence-transformers' modules are small, and have folders.
    pub(crate) fn is_shard(&self) -> bool {
        self.name.ends_with(".safetensors") && !self.name.contains('/')
    }
}

pub(crate) enum Lookup {
    Found(RemoteFile),
    /// This very commit has no such file, which can never change.
    Absent,
    /// A 404 that says less, as a mirror's may. It holds for this fetch alone.
    Unconfirmed,
}

impl Wanted {
    /// The one that every such repository has.
    pub(crate) fn first_file(self) -> &'static str {
        if matches!(self, Self::Adapter | Self::AdapterConfig) { ADAPTER_CONFIG } else { CONFIG }
    }

    pub(crate) fn has_weights(self) -> bool {
        matches!(self, Self::Everything | Self::EverythingToLoad | Self::Adapter)
    }
}

/// A repository, seen through the cache alone if there is no remote.
#[derive(Clone, Copy)]
pub(crate) struct Repository<'a> {
    pub uri: &'a str,
    pub cache: &'a RepoCache,
    pub remote: Option<&'a dyn Remote>,
}

/// The files found at one commit.
struct Listing<'a> {
    repository: Repository<'a>,
    commit: String,
    size: Bytes,
    to_download: Vec<RemoteFile>,
    /// The files that have been found so far.
    seen: Vec<String>,
}

impl Repository<'_> {
    pub(crate) fn at(
        self,
        commit: Option<String>,
        wanted: Wanted,
        on_progress: &mut dyn FnMut(Download),
    ) -> Result<Snapshot, Failure> {
        let commit = commit.ok_or_else(|| self.lacks(wanted.first_file()))?;
        let folder = self.cache.snapshot(&commit);
        let mut listing =
            Listing { repository: self, commit, size: Bytes(0), to_download: Vec::new(), seen: Vec::new() };
        listing.require(wanted.first_file())?;
        match wanted {
            Wanted::AdapterConfig => listing.download(&mut |_| {})?,
            Wanted::Adapter => listing.require(ADAPTER_WEIGHTS)?,
            Wanted::Config => listing.configs(&folder)?,
            Wanted::Listing | Wanted::Everything | Wanted::EverythingToLoad => {
                listing.configs(&folder).and_then(|()| listing.rest(&folder))?
            }
        }
        if let (Wanted::EverythingToLoad, Some(remote)) = (wanted, self.remote) {
            headers::download_beside(remote, self.cache, &listing.commit, &listing.to_download, on_progress)?;
        } else if wanted.has_weights() {
            listing.download(on_progress)?;
        }
        Ok(Snapshot { folder, commit: Some(listing.commit), remote_bytes: listing.size })
    }

    fn lacks(self, what: &str) -> Failure {
        let model = self.uri;
        match self.remote {
            Some(_) => Failure::new(Reason::InvalidModel, format!("{model} has no {what}")),
            None => Failure::new(
                Reason::ModelNotFound,
                format!("HF_HUB_OFFLINE is set, and {} has no {what} for {model}", self.cache.root().display()),
            ),
        }
    }
}

impl Listing<'_> {
    /// Downloads all that a plan is made from. The config comes last, so that a cache that has it has the rest.
    fn configs(&mut self, folder: &Path) -> Result<(), Failure> {
        let config = std::mem::take(&mut self.to_download);
        self.find(QUANT_CONFIG)?;
        self.find(MODULES)?;
        self.download(&mut |_| {})?;
        module_configs(folder)?.iter().try_for_each(|name| self.find(name).map(drop))?;
        self.to_download.extend(config);
        self.download(&mut |_| {})
    }

    /// Lists the other files that serving reads.
    fn rest(&mut self, folder: &Path) -> Result<(), Failure> {
        if folder.join(WEIGHTS_INDEX).exists() || !self.find(WEIGHTS)? {
            if !self.find(WEIGHTS_INDEX)? {
                return Err(self.repository.lacks("safetensors weights"));
            }
            self.download(&mut |_| {})?;
            shard_names(folder)?.iter().flatten().try_for_each(|shard| self.require(shard))?;
        }
        dense_weights(folder)?.iter().try_for_each(|name| self.require(name))?;
        self.require(TOKENIZER)?;
        for optional in [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOOL_TEMPLATE] {
            self.find(optional)?;
        }
        // The weights come last, so that a cache that has them is whole when it is used offline.
        self.to_download.sort_by_key(RemoteFile::is_shard);
        Ok(())
    }

    /// Whether the commit has the file.
    fn find(&mut self, name: &str) -> Result<bool, Failure> {
        if self.seen.iter().any(|seen| seen == name) {
            return Ok(true);
        }
        let is_there = self.look_up(name)?;
        self.seen.extend(is_there.then(|| name.into()));
        Ok(is_there)
    }

    fn look_up(&mut self, name: &str) -> Result<bool, Failure> {
        let Repository { cache, remote, .. } = self.repository;
        if let Ok(cached) = cache.snapshot(&self.commit).join(name).metadata() {
            self.size = self.size + Bytes(cached.len());
            return Ok(true);
        }
        let Some(remote) = remote.filter(|_| !cache.is_known_absent(&self.commit, name)) else { return Ok(false) };
        let file = match remote.find(&self.commit, name)? {
            Lookup::Found(file) => file,
            Lookup::Absent => {
                cache.note_absent(&self.commit, name);
                return Ok(false);
            }
            Lookup::Unconfirmed => return Ok(false),
        };
        cache.note_present(&self.commit, name);
        self.size = self.size + file.size;
        self.to_download.push(file);
        Ok(true)
    }

    fn require(&mut self, name: &str) -> Result<(), Failure> {
        if self.find(name)? { Ok(()) } else { Err(self.repository.lacks(name)) }
    }

    fn download(&mut self, on_progress: &mut dyn FnMut(Download)) -> Result<(), Failure> {
        let Repository { cache, remote: Some(remote), .. } = self.repository else { return Ok(()) };
        download::all(remote, cache, &self.commit, &std::mem::take(&mut self.to_download), on_progress)
    }
}
