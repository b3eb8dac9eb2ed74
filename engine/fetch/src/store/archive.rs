//! Unpacks an image's layers as they arrive, so that no layer takes disk of its own.
//!
//! Each becomes a folder among the blobs, with the files that serving may read and a list of all its names.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::sync::atomic::Ordering::Relaxed;

use plimsoll_checkpoint::LIBRARY_CONFIG;
use plimsoll_checkpoint::files::MODULES;
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Progress, Reason};

use super::parallel::{self, Shared};
use super::reader::ObjectReader;
use super::{Object, Store, is_of_module, is_read, is_weights, unavailable};
use crate::cache::RepoCache;
use crate::download::{BUFFER, MOST_UNSYNCED, check_room, disk_failure, take_turn};
use crate::retry::{Backoff, Failed, Retry};
use crate::{Download, Wanted};

const AT_ONCE: usize = 4;
const NAMES: &str = ".names";
const MAX_NAMES: usize = 10_000;
const MAX_NAME: usize = 1024;
/// What may lie between two files. The tar crate reads a long name or a list of attributes whole.
const MAX_HEADERS: Bytes = Bytes::mib(1);
/// A layer of this size is read to its end, even for a config.
const SMALL: Bytes = Bytes::mib(16);
/// Bounds the decoder's memory at 32 MiB. zstd's ordinary levels need 8 MiB at most.
const MAX_ZSTD_WINDOW_LOG: u32 = 25;
/// Marks a file that a layer deletes from those below it.
const WHITEOUT: &str = ".wh.";
/// Marks a folder that hides those below it.
const OPAQUE: &str = ".wh..wh..opq";

/// A layer that is a tar file.
pub(super) struct Archive {
    pub object: Object,
    pub compression: Compression,
    /// The folder that has the model, with its `/`.
    pub root: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

/// How much of a layer is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Extent {
    UpToWeights,
    /// The weights are received, and not kept.
    AllButWeights,
    All,
}

/// Links the layers' files into the snapshot `commit`. Returns the names of all files, read or not.
pub(super) fn unpack(
    store: &dyn Store,
    cache: &RepoCache,
    archives: &[Archive],
    commit: &str,
    wanted: Wanted,
    on_progress: &mut dyn FnMut(Download),
) -> Result<Vec<String>, Failure> {
    let total_bytes = archives.iter().map(|it| it.object.size).sum();
    let mut read = |extent| {
        let report = &mut |done: Bytes, awaits_server| {
            let progress = Progress { done_bytes: done.min(total_bytes), total_bytes };
            on_progress(Download { progress, awaits_server, loadable: None });
        };
        parallel::for_each(archives, AT_ONCE, report, |archive, shared| {
            Unpacking { store, cache, archive, extent, shared }.complete()
        })?;
        visible(cache, archives, extent)
    };
    let files = match wanted {
        _ if archives.is_empty() => return Ok(Vec::new()),
        Wanted::Everything | Wanted::EverythingToLoad | Wanted::Adapter => read(Extent::All)?,
        // Names are sorted as a rule, so the config comes before the weights, but the list of modules after them.
        _ => match read(Extent::UpToWeights)? {
            files if files.iter().any(|(name, _)| name == wanted.first_file()) && !has_modules(&files) => files,
            _ => read(Extent::AllButWeights)?,
        },
    };
    for (name, blob) in files.iter().filter(|(name, blob)| is_read(name) && cache.blob(blob).is_file()) {
        cache.link(commit, name, blob).map_err(|error| disk_failure(cache.root(), error))?;
    }
    Ok(files.into_iter().map(|(name, _)| name).collect())
}

fn has_modules(files: &[(String, String)]) -> bool {
    files.iter().any(|(name, _)| is_of_module(name) || [LIBRARY_CONFIG, MODULES].contains(&name.as_str()))
}

/// The files that no layer above replaces or deletes, each with its path among the blobs.
fn visible(cache: &RepoCache, archives: &[Archive], extent: Extent) -> Result<Vec<(String, String)>, Failure> {
    let (mut files, mut taken, mut hidden) = (Vec::new(), HashSet::new(), Vec::<String>::new());
    for folder in archives.iter().map(|archive| archive.folder(extent)) {
        let names = fs::read_to_string(cache.blob(&folder).join(NAMES)).map_err(|it| disk_failure(cache.root(), it))?;
        let is_hidden = |name: &str| hidden.iter().any(|prefix| format!("{name}/").starts_with(prefix));
        let new = names.lines().filter(|name| !name.contains(WHITEOUT) && !is_hidden(name));
        let new = new.filter(|name| taken.insert(name.to_string()));
        files.extend(new.map(|name| (name.to_owned(), format!("{folder}/{name}"))));
        let deleted = |name: &str| name.contains(WHITEOUT).then(|| name.replacen(WHITEOUT, "", 1) + "/");
        hidden.extend(names.lines().filter_map(|name| name.strip_suffix(OPAQUE).map(Into::into).or(deleted(name))));
    }
    Ok(files)
}

impl Archive {
    /// Weights that have been compressed are some three quarters of their size.
    pub(super) fn most_unpacked(&self) -> Bytes {
        self.object.size + if self.compression == Compression::None { Bytes(0) } else { Bytes(self.object.size.0 / 2) }
    }

    fn folder(&self, extent: Extent) -> String {
        let suffix = match extent {
            Extent::UpToWeights => "start",
            Extent::AllButWeights => "configs",
            Extent::All => "files",
        };
        format!("{}-{suffix}", self.object.blob)
    }
}

struct Rationed<'a> {
    plain: Box<dyn Read + 'a>,
    allowed: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.plain.read(buffer)?;
        let left = self.allowed.get().checked_sub(count as u64);
        self.allowed.set(left.ok_or_else(|| io::Error::other(format!("a file's headers are over {MAX_HEADERS}")))?);
        Ok(count)
    }
}

struct Unpacking<'a> {
    store: &'a dyn Store,
    cache: &'a RepoCache,
    archive: &'a Archive,
    extent: Extent,
    shared: &'a Shared,
}

impl Unpacking<'_> {
    fn complete(&self) -> Result<(), Failure> {
        let (Object { name, size, .. }, cache) = (&self.archive.object, self.cache);
        let (folder, mut seen) = (self.archive.folder(self.extent), Bytes(0));
        let count = |bytes: Bytes| _ = self.shared.done.fetch_add(bytes.0, Relaxed);
        let _lock = take_turn(cache, name, &folder, &mut |done, _| count(done - std::mem::replace(&mut seen, done)))?;
        if cache.blob(&folder).exists() {
            count(*size - seen);
            return Ok(());
        }
        Backoff::default().run(|| self.try_to_unpack(&folder))
    }

    fn try_to_unpack(&self, folder: &str) -> Result<(), Failed> {
        let (object, cache) = (&self.archive.object, self.cache);
        let (disk, work) = (|error| disk_failure(cache.root(), error), &format!("{folder}.unpacking"));
        _ = fs::remove_dir_all(cache.blob(work));
        fs::create_dir(cache.blob(work)).map_err(disk)?;

        let mut reader = ObjectReader::new(self.store, object, 0..object.size.0, self.shared);
        reader.checksum = object.checksum();
        let names = self.extract(&mut reader, folder, work);
        reader.failure.take().map_or(Ok(()), Err)?;
        let is_malformed = names.as_ref().is_err_and(|failure| failure.reason == Reason::InvalidModel);
        // A layer that cannot be read may have been damaged on its way.
        if is_malformed || (names.is_ok() && self.extent != Extent::UpToWeights) {
            while !reader.receive()?.is_empty() {}
            if !reader.checksum.is_some_and(|checksum| checksum.matches()) {
                return Err(Retry::Briefly.on(unavailable(format!("{} does not have its SHA-256", object.name))));
            }
        }
        let mut list = File::create(cache.blob(work).join(NAMES)).map_err(disk)?;
        list.write_all(names?.join("\n").as_bytes()).and_then(|()| list.sync_data()).map_err(disk)?;
        Ok(fs::rename(cache.blob(work), cache.blob(folder)).map_err(disk)?)
    }

    fn malformed(&self, error: io::Error) -> Failure {
        Failure::new(Reason::InvalidModel, format!("{} cannot be unpacked: {error}", self.archive.object.name))
    }

    /// Returns the names under the model's folder.
    fn extract(&self, reader: &mut ObjectReader, folder: &str, work: &str) -> Result<Vec<String>, Failure> {
        let malformed = |error| self.malformed(error);
        let plain: Box<dyn Read> = match self.archive.compression {
            Compression::None => Box::new(reader),
            Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(reader)),
            Compression::Zstd => {
                let mut decoder = zstd::Decoder::new(reader).map_err(malformed)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(malformed)?;
                Box::new(decoder)
            }
        };
        let (mut names, allowed) = (Vec::new(), &Cell::new(MAX_HEADERS.0));
        for entry in tar::Archive::new(Rationed { plain, allowed }).entries().map_err(malformed)? {
            let mut entry = entry.map_err(malformed)?;
            allowed.set(entry.size().saturating_add(MAX_HEADERS.0));
            let path = entry.path().map_err(malformed)?.to_string_lossy().into_owned();
            let (path, root) = (path.trim_start_matches("./").trim_start_matches('/'), self.archive.root);
            let deletes_root = path == OPAQUE || path.strip_prefix(WHITEOUT) == root.strip_suffix('/').or(Some("/"));
            let name = if deletes_root { Some(OPAQUE) } else { path.strip_prefix(root) };
            let is_plain = |name: &&str| name.len() <= MAX_NAME && !name.contains(char::is_control);
            let kind = entry.header().entry_type();
            let Some(name) = name.filter(is_plain).filter(|_| !kind.is_dir()) else { continue };
            if names.len() == MAX_NAMES {
                return Err(malformed(io::Error::other(format!(
                    "it has over {MAX_NAMES} files in the model's folder"
                ))));
            }
            names.push(name.to_owned());
            match self.extent {
                Extent::UpToWeights if is_weights(name) && self.archive.object.size > SMALL && names.is_sorted() => {
                    break;
                }
                Extent::UpToWeights | Extent::AllButWeights if is_weights(name) => {}
                _ if is_read(name) && (kind.is_file() || kind.is_gnu_sparse()) => {
                    check_room(self.cache.root(), Bytes(entry.size()))?;
                    self.save(&mut entry, folder, &format!("{work}/{name}"))?;
                }
                _ if is_read(name) => {
                    tracing::warn!("{name} in {} is a link, which is not followed", self.archive.object.name)
                }
                _ => {}
            }
        }
        Ok(names)
    }

    /// By way of the layer's partial blob, whose growth shows other processes that this one is alive.
    fn save(&self, entry: &mut dyn Read, folder: &str, blob: &str) -> Result<(), Failure> {
        let (partial, path) = (self.cache.partial_blob(folder), self.cache.blob(blob));
        let disk = |error| disk_failure(&path, error);
        let (mut file, mut buffer, mut unsynced) =
            (File::create(&partial).map_err(disk)?, vec![0; BUFFER.as_usize()], 0);
        while let count @ 1.. = entry.read(&mut buffer).map_err(|error| self.malformed(error))? {
            file.write_all(&buffer[..count]).map_err(disk)?;
            unsynced += count;
            if unsynced >= MOST_UNSYNCED.as_usize() / AT_ONCE {
                file.sync_data().map_err(disk)?;
                unsynced = 0;
            }
        }
        file.sync_data().and_then(|()| fs::create_dir_all(path.with_file_name(""))).map_err(disk)?;
        fs::rename(partial, &path).map_err(disk)
    }
}
