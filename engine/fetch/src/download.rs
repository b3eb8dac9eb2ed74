//! Brings files into the cache, taking turns with the other processes that share it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Progress, Reason};

use crate::Download;
use crate::cache::RepoCache;
use crate::listing::{Remote, RemoteFile};

pub(crate) const BUFFER: Bytes = Bytes::kib(256);
/// Unwritten pages count against the cgroup and cannot be dropped, so few are left to pile up.
pub(crate) const MOST_UNSYNCED: Bytes = Bytes::mib(32);
const LOCK_POLL: Duration = Duration::from_millis(50);
/// How long a lock's holder may write nothing. By then another replica has used up its own retries.
const MAX_LOCK_IDLE: Duration = Duration::from_secs(900);

/// Takes how much of one file is done, and whether more is awaited from the server.
pub(crate) type Report<'a> = &'a mut dyn FnMut(Bytes, bool);

pub(crate) fn all(
    remote: &dyn Remote,
    cache: &RepoCache,
    commit: &str,
    files: &[RemoteFile],
    on_progress: &mut dyn FnMut(Download),
) -> Result<(), Failure> {
    let disk = |error| disk_failure(cache.root(), error);
    let total_bytes = files.iter().map(|file| file.size).sum();
    let mut before = Bytes(0);
    for file in files {
        let report: Report = &mut |done, awaits_server| {
            let progress = Progress { done_bytes: before + done, total_bytes };
            on_progress(Download { progress, awaits_server, loadable: None });
        };
        let _lock = take_turn(cache, &file.name, &file.etag, report)?;
        if !cache.blob(&file.etag).exists() {
            let path = &cache.partial_blob(&file.etag);
            check_room(cache.root(), total_bytes - before - length(path))?;
            remote.transfer(commit, file, path, report)?;
            fs::rename(path, cache.blob(&file.etag)).map_err(disk)?;
        }
        cache.link(commit, &file.name, &file.etag).map_err(disk)?;
        before = before + file.size;
    }
    Ok(())
}

/// Waits for the lock on a blob, which lasts as long as the result is open. Its holder's progress is ours meanwhile.
pub(crate) fn take_turn(cache: &RepoCache, name: &str, etag: &str, report: Report) -> Result<File, Failure> {
    let lock = cache.lock_file(etag).map_err(|error| disk_failure(cache.root(), error))?;
    let (mut seen, mut since) = (Bytes(0), Instant::now());
    while since.elapsed() < MAX_LOCK_IDLE {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(error)) => return Err(disk_failure(cache.root(), error)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
        }
        let written = cache.partial_blob(etag).metadata().map_or(seen, |partial| Bytes(partial.len()));
        if written != seen {
            (seen, since) = (written, Instant::now());
        }
        report(seen, false);
    }
    let (root, most) = (cache.root().display(), MAX_LOCK_IDLE.as_secs());
    let problem = format!("another process has locked {name} in {root}, and has written nothing for {most} s");
    Err(Failure::new(Reason::HubUnavailable, problem))
}

fn length(file: &Path) -> Bytes {
    Bytes(file.metadata().map_or(0, |metadata| metadata.len()))
}

pub(crate) fn check_room(root: &Path, needed: Bytes) -> Result<(), Failure> {
    // Some network filesystems report no size at all.
    let disk = rustix::fs::statvfs(root).ok().filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| Bytes(disk.f_bavail.saturating_mul(disk.f_frsize))) {
        Some(free) if free < needed => Err(Failure::new(
            Reason::DiskTooSmall,
            format!("the download needs {needed}, but {} has {free} free: make room, or set HF_HOME", root.display()),
        )),
        _ => Ok(()),
    }
}

pub(crate) fn disk_failure(path: &Path, error: io::Error) -> Failure {
    let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let reason = if is_full { Reason::DiskTooSmall } else { Reason::EngineError };
    Failure::new(reason, format!("cannot write to the model cache, {}: {error}", path.display()))
}
