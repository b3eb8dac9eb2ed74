//! Brings a model from a bucket or a registry into the cache.
//!
//! A store is listed once, and each object is then asked for by its ETag or digest, so an upload in the middle of a
//! download cannot mix two versions.

mod archive;
mod oci;
mod parallel;
mod ranges;
mod reader;
mod s3;

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use futures::stream::BoxStream;
use plimsoll_checkpoint::files::*;
use plimsoll_checkpoint::{LIBRARY_CONFIG, TRANSFORMER_CONFIG, other_format_among};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Place, Reason, StoreModel};
use tokio::runtime::Runtime;

use self::archive::Archive;
use crate::cache::RepoCache;
use crate::checksum::Checksum;
use crate::download::Report;
use crate::listing::{Lookup, Remote, RemoteFile, Repository};
use crate::network::use_ring;
use crate::retry::{Backoff, Failed};
use crate::{Download, Snapshot, Wanted};

type Body = BoxStream<'static, io::Result<bytes::Bytes>>;

/// A bucket's prefix, or a registry's repository.
trait Store: Sync {
    /// What the model consists of now.
    fn list(&self) -> Result<Contents, Failed>;

    /// The bytes of `object` in `range`, and the offset that they start at: 0, from a server that ignores ranges.
    fn open(&self, object: &Object, range: Range<u64>) -> Result<(Body, u64), Failed>;

    /// For the client's futures.
    fn runtime(&self) -> &Runtime;
}

#[derive(Default)]
struct Contents {
    digest: String,
    /// Those that [`is_read`].
    files: Vec<Object>,
    /// The top layer comes first.
    archives: Vec<Archive>,
    other_names: Vec<String>,
}

struct Object {
    /// Its path in the model, or what a message calls it.
    name: String,
    /// Its ETag or digest, by which it is asked for.
    version: String,
    /// Its name in the cache. It is a SHA-256 of the contents, if it has that length.
    blob: String,
    size: Bytes,
}

impl Object {
    fn checksum(&self) -> Option<Checksum> {
        Checksum::from_etag(&self.blob, self.size)
    }
}

/// Whether serving may read the file. No other is pinned, so a README or a training checkpoint may come and go.
fn is_read(name: &str) -> bool {
    let model = [CONFIG, QUANT_CONFIG, GENERATION_CONFIG, WEIGHTS_INDEX, ADAPTER_CONFIG];
    let text = [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOOL_TEMPLATE];
    let is_named = [&model[..], &text, &[MODULES, TRANSFORMER_CONFIG, LIBRARY_CONFIG]].concat().contains(&name);
    is_named || is_of_module(name) || (is_weights(name) && !name.contains('/') && !name.starts_with("consolidated"))
}

/// A module of sentence-transformers has a folder such as `1_Pooling`.
fn is_of_module(name: &str) -> bool {
    let Some((folder, file)) = name.split_once('/') else { return false };
    folder.split_once('_').is_some_and(|(index, _)| index.parse::<u8>().is_ok()) && [CONFIG, WEIGHTS].contains(&file)
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}

fn unavailable(problem: impl Display) -> Failure {
    Failure::new(Reason::StoreUnavailable, problem)
}

pub(crate) fn fetch(
    model: &StoreModel,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Snapshot, Failure> {
    // Each revision is remembered only once all of its files are in the cache.
    let (place, revision) = match &model.place {
        Place::S3 { bucket, prefix } => (format!("s3 {bucket}/{prefix} {}", s3::endpoint().unwrap_or_default()), None),
        Place::Oci { registry, repository, tag } => (format!("oci {registry}/{repository}"), tag.as_deref()),
    };
    let revision = model.digest().or(revision).unwrap_or("latest");
    let (cache, uri) = (&RepoCache::of_store(&place)?, &model.to_string());
    let cached = cache.recall(&file_name(revision)).and_then(|digest| {
        let snapshot = Repository { uri, cache, remote: None }.at(Some(file_name(&digest)), wanted, on_progress);
        Some(Snapshot { commit: Some(digest), ..snapshot.ok()? })
    });
    if let (Some(_), Some(cached)) = (model.digest(), &cached) {
        return Ok(cached.clone());
    }
    match (refresh(model, cache, wanted, on_progress), cached) {
        (Err(failure), Some(cached)) if failure.reason == Reason::StoreUnavailable => {
            tracing::warn!("using the cached copy of {model}: {failure}");
            Ok(cached)
        }
        (Ok(snapshot), _) => {
            for digest in snapshot.commit.iter().filter(|_| wanted.has_weights()) {
                [digest, revision].iter().for_each(|name| cache.remember(&file_name(name), digest));
            }
            Ok(snapshot)
        }
        (failed, _) => failed,
    }
}

/// Some network filesystems refuse a colon.
fn file_name(digest: &str) -> String {
    digest.replace(':', "-")
}

fn refresh(
    model: &StoreModel,
    cache: &RepoCache,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Snapshot, Failure> {
    use_ring();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).thread_name("store").enable_all().build();
    let runtime =
        runtime.map_err(|error| Failure::new(Reason::EngineError, format!("cannot start a thread: {error}")))?;
    let store: &dyn Store = match &model.place {
        Place::S3 { bucket, prefix } => &s3::Bucket::new(model, bucket, prefix, runtime)?,
        Place::Oci { registry, repository, tag } => &oci::Image::new(model, registry, repository, tag, runtime)?,
    };
    let Contents { digest, files, archives, mut other_names } = Backoff::default().run(|| store.list())?;
    let is_cut_short = !archives.is_empty() && !wanted.has_weights();
    // What is read from the start of a layer cannot be verified, and so is never served.
    let commit = file_name(&digest) + if is_cut_short { "-configs" } else { "" };
    other_names.extend(archive::unpack(store, cache, &archives, &commit, wanted, on_progress)?);

    let repository = Repository { uri: &model.to_string(), cache, remote: Some(&Listed { store, files: &files }) };
    let walked = if is_cut_short && wanted == Wanted::Listing { Wanted::Config } else { wanted };
    other_names.extend(files.iter().map(|file| file.name.clone()));
    let snapshot = repository.at(Some(commit), walked, on_progress).map_err(|it| explain(it, wanted, other_names))?;
    // A layer does not say how large its files are.
    let guess = || archives.iter().map(Archive::most_unpacked).chain(files.iter().map(|file| file.size)).sum();
    let remote_bytes = if is_cut_short { guess() } else { snapshot.remote_bytes };
    Ok(Snapshot { commit: Some(digest), remote_bytes, ..snapshot })
}

/// Says what a store that lacks a file has instead, among all of its `names`.
fn explain(failure: Failure, wanted: Wanted, mut names: Vec<String>) -> Failure {
    let (first, with) = (wanted.first_file(), |problem: String| format!("{failure}: {problem}"));
    let elsewhere = names.iter().find(|name| name.ends_with(&format!("/{first}"))).cloned();
    names.retain(|name| !name.contains('/'));
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    match (other_format_among(&names), elsewhere) {
        _ if failure.reason != Reason::InvalidModel => failure,
        (Some(problem), _) => Failure::new(Reason::UnsupportedModel, with(problem.into())),
        _ if has(first) => failure,
        _ if has(ADAPTER_CONFIG) => Failure::new(failure.reason, with("it is a LoRA adapter, not a model".into())),
        (_, Some(path)) => {
            Failure::new(failure.reason, with(format!("it has {path}, but the model must be at its top")))
        }
        _ => failure,
    }
}

/// The files of a store that are objects of their own.
struct Listed<'a> {
    store: &'a dyn Store,
    files: &'a [Object],
}

impl Remote for Listed<'_> {
    fn find(&self, _: &str, name: &str) -> Result<Lookup, Failure> {
        let found = self.files.iter().find(|file| file.name == name);
        Ok(found.map_or(Lookup::Unconfirmed, |it| {
            Lookup::Found(RemoteFile { name: name.into(), etag: it.blob.clone(), size: it.size, checksum: None })
        }))
    }

    fn peek(&self, _: &str, file: &RemoteFile, read: &mut dyn FnMut(&mut dyn Read) -> io::Result<()>) -> Option<()> {
        let object = self.files.iter().find(|it| it.name == file.name)?;
        let shared = Default::default();
        let mut reader = reader::ObjectReader::new(self.store, object, 0..object.size.0, &shared);
        reader.retries = false;
        read(&mut reader).ok()
    }

    fn transfer(&self, _: &str, file: &RemoteFile, partial: &Path, report: Report) -> Result<(), Failure> {
        let mut listed = self.files.iter().filter(|it| it.name == file.name).take(1);
        listed.try_for_each(|object| ranges::complete(self.store, object, partial, report))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_serving_may_read_is_taken_from_a_store() {
        for name in ["config.json", "model-00001-of-00002.safetensors", "2_Dense/model.safetensors", TOOL_TEMPLATE] {
            assert!(is_read(name), "{name}");
        }
        let others = ["README.md", "checkpoint-500/config.json", "consolidated.safetensors", "trainer_state.json"];
        for name in others.into_iter().chain(["../a.safetensors", "/a.safetensors", "1_a/../../config.json"]) {
            assert!(!is_read(name), "{name}");
        }
    }
}
