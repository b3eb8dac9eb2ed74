//! Brings a hub model into the standard cache.
//!
//! The revision is resolved to a commit once, and every file is then asked for at that commit, so a push in the middle
//! of a download cannot mix two versions.

mod client;
mod transfer;

use std::fmt::Display;

use plimsoll_checkpoint::other_format_among;
use plimsoll_protocol::{Failure, HubModel, Reason};

use self::client::Client;
use crate::cache::RepoCache;
use crate::listing::Repository;
use crate::{Download, Snapshot, Wanted};

fn unavailable(problem: impl Display) -> Failure {
    Failure::new(Reason::HubUnavailable, problem)
}

pub(crate) fn fetch(
    model: &HubModel,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Snapshot, Failure> {
    let cache = RepoCache::of_hub(model)?;
    let commit = model.commit().map(str::to_owned).or_else(|| cache.recall(model.revision()));
    let cached = Repository { uri: &model.to_string(), cache: &cache, remote: None }.at(commit, wanted, on_progress);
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
    let client = Client::from_env(model, is_cached)?;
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
    let repository = Repository { uri: &model.to_string(), cache, remote: Some(&client) };
    let snapshot = repository.at(Some(commit.clone()), wanted, on_progress);
    // Moving the name to a commit whose weights are not here would spoil a cache that works offline.
    let is_whole = snapshot.is_ok() && wanted.has_weights();
    if model.commit().is_none() && (is_whole || cache.recall(model.revision()).is_none()) {
        cache.remember(model.revision(), &commit);
    }
    snapshot.map_err(explain)
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}
