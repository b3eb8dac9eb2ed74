//! Brings a hub model into the standard cache.
//!
//! The revision is resolved to a commit once, and every file is then asked for at that commit, so a push in the middle
//! of a download cannot mix two versions.

mod cache;
mod checksum;
mod client;
mod download;
mod retry;

use std::fmt::Display;
use std::path::Path;

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, HubModel, Reason};

use self::cache::RepoCache;
use self::client::{Client, Lookup, RemoteFile};
use crate::{Download, Snapshot, Wanted};
use plimsoll_checkpoint::files::*;
use plimsoll_checkpoint::{dense_weights, module_configs, other_format_among, shard_names};

fn unavailable(problem: impl Display) -> Failure {
    Failure::new(Reason::HubUnavailable, problem)
}

impl Wanted {
    /// The one that every such repository has.
    fn first_file(self) -> &'static str {
        if matches!(self, Self::Adapter | Self::AdapterConfig) { ADAPTER_CONFIG } else { CONFIG }
    }

    fn has_weights(self) -> bool {
        matches!(self, Self::Everything | Self::Adapter)
    }
}

pub(crate) fn fetch(
    model: &HubModel,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Snapshot, Failure> {
    let cache = RepoCache::from_env(model)?;
    let cached = Repository { model, cache: &cache, client: None }.at(cache.commit(), wanted, on_progress);
    if is_offline() || (cached.is_ok() && matches!(wanted, Wanted::Config | Wanted::AdapterConfig)) {
        return cached;
    }
    match (refresh(model, &cache, cached.is_ok(), wanted, on_progress), cached) {
        (Err(failure), Ok(cached)) => {
            tracing::warn!("using the cached copy of {}: {failure}", model.id());
            Ok(cached)
        }
        (fetched, _) => fetched,
    }
}

fn refresh(
    model: &HubModel,
    cache: &RepoCache,
    is_cached: bool,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Snapshot, Failure> {
    let client = Client::from_env(model, cache, is_cached)?;
    // A repository that lacks a file may well have its weights in another format.
    let explain = |failure: Failure| {
        let is_lacking = failure.reason == Reason::InvalidModel && !is_cached;
        match is_lacking.then(|| other_format_among(client.file_names(model.revision()))).flatten() {
            Some(problem) => Failure::new(Reason::UnsupportedModel, format!("{failure}: {problem}")),
            None => failure,
        }
    };
    let commit = match model.commit() {
        Some(pinned) if is_cached => pinned.into(),
        _ => client.commit(wanted.first_file()).map_err(explain)?,
    };
    let snapshot = Repository { model, cache, client: Some(&client) }.at(Some(commit.clone()), wanted, on_progress);
    // Moving the name to a commit whose weights are not here would spoil a cache that works offline.
    if (snapshot.is_ok() && wanted.has_weights()) || cache.commit().is_none() {
        cache.remember(&commit);
    }
    snapshot.map_err(explain)
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// A repository, seen through the cache alone if there is no client.
#[derive(Clone, Copy)]
struct Repository<'a> {
    model: &'a HubModel,
    cache: &'a RepoCache,
    client: Option<&'a Client>,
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
    fn at(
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
            Wanted::Listing | Wanted::Everything => listing.configs(&folder).and_then(|()| listing.rest(&folder))?,
        }
        if wanted.has_weights() {
            listing.download(on_progress)?;
        }
        Ok(Snapshot { folder, commit: Some(listing.commit), hub_bytes: listing.size })
    }

    fn lacks(self, what: &str) -> Failure {
        let model = self.model;
        match self.client {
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
        self.to_download.reverse();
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
        let Repository { cache, client, .. } = self.repository;
        if let Ok(cached) = cache.snapshot(&self.commit).join(name).metadata() {
            self.size = self.size + Bytes(cached.len());
            return Ok(true);
        }
        let Some(client) = client.filter(|_| !cache.is_known_absent(&self.commit, name)) else { return Ok(false) };
        let remote = match client.find(&self.commit, name)? {
            Lookup::Found(remote) => remote,
            Lookup::Absent => {
                cache.note_absent(&self.commit, name);
                return Ok(false);
            }
            Lookup::Unconfirmed => return Ok(false),
        };
        cache.note_present(&self.commit, name);
        self.size = self.size + remote.size;
        self.to_download.push(remote);
        Ok(true)
    }

    fn require(&mut self, name: &str) -> Result<(), Failure> {
        if self.find(name)? { Ok(()) } else { Err(self.repository.lacks(name)) }
    }

    fn download(&mut self, on_progress: &mut dyn FnMut(Download)) -> Result<(), Failure> {
        let Repository { cache, client: Some(client), .. } = self.repository else { return Ok(()) };
        download::all(client, cache, &self.commit, &std::mem::take(&mut self.to_download), on_progress)
    }
}
