//! Downloads files in fixed memory, hashes them as they are written, and resumes them where they broke off.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Progress, Reason};
use reqwest::StatusCode;

use super::cache::RepoCache;
use super::checksum::Checksum;
use super::client::{Client, RemoteFile, causes};
use super::retry::{Failed, Retry};
use super::unavailable;
use crate::Download;

const BUFFER: Bytes = Bytes::kib(256);
/// Unwritten pages count against the cgroup and cannot be dropped, so few are left to pile up.
const SYNC_EVERY: Bytes = Bytes::mib(32);
const LOCK_POLL: Duration = Duration::from_millis(50);
/// How long a lock's holder may write nothing. By then another replica has used up its own retries.
const MAX_LOCK_IDLE: Duration = Duration::from_secs(900);

/// Takes how much of one file is done, and whether more is awaited from the hub.
type Report<'a> = &'a mut dyn FnMut(Bytes, bool);

pub(super) fn all(
    client: &Client,
    cache: &RepoCache,
    commit: &str,
    files: &[RemoteFile],
    on_progress: &mut dyn FnMut(Download),
) -> Result<(), Failure> {
    let disk = |error| disk_failure(cache.root(), error);
    let total_bytes = files.iter().map(|file| file.size).sum();
    let mut before = Bytes(0);
    for file in files {
        let report: Report = &mut |done, awaits_hub| {
            on_progress(Download { progress: Progress { done_bytes: before + done, total_bytes }, awaits_hub });
        };
        let _lock = take_turn(cache, file, report)?;
        if !cache.blob(&file.etag).exists() {
            let path = &cache.partial_blob(&file.etag);
            let partial = File::options().create(true).read(true).append(true).open(path).map_err(disk)?;
            check_room(cache.root(), total_bytes - before - length(&partial))?;
            let checksum = file.checksum.clone();
            Transfer { client, commit, file, path, partial, checksum, done: Bytes(0), report }.complete()?;
            fs::rename(path, cache.blob(&file.etag)).map_err(disk)?;
        }
        cache.link(commit, &file.name, &file.etag).map_err(disk)?;
        before = before + file.size;
    }
    Ok(())
}

/// Waits for the lock on `file`, which lasts as long as the result is open. Its holder's progress is ours meanwhile.
fn take_turn(cache: &RepoCache, file: &RemoteFile, report: Report) -> Result<File, Failure> {
    let lock = cache.lock_file(&file.etag).map_err(|error| disk_failure(cache.root(), error))?;
    let (mut seen, mut since) = (Bytes(0), Instant::now());
    while since.elapsed() < MAX_LOCK_IDLE {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(error)) => return Err(disk_failure(cache.root(), error)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_POLL),
        }
        let written = cache.partial_blob(&file.etag).metadata().map_or(seen, |partial| Bytes(partial.len()));
        if written != seen {
            (seen, since) = (written, Instant::now());
        }
        report(seen, false);
    }
    let (name, root, most) = (&file.name, cache.root().display(), MAX_LOCK_IDLE.as_secs());
    Err(unavailable(format!("another process has locked {name} in {root}, and has written nothing for {most} s")))
}

struct Transfer<'a> {
    client: &'a Client,
    commit: &'a str,
    file: &'a RemoteFile,
    path: &'a Path,
    partial: File,
    /// Of the first `done` bytes.
    checksum: Option<Checksum>,
    done: Bytes,
    report: Report<'a>,
}

impl Transfer<'_> {
    fn complete(mut self) -> Result<(), Failure> {
        let buffer = &mut vec![0; BUFFER.as_usize()];
        self.hash_partial(buffer).map_err(|error| disk_failure(self.path, error))?;
        let (mut furthest, mut retries) = (self.done, 0);
        while let Err(failed) = self.resume(buffer, furthest).and_then(|()| self.verify()) {
            if self.done > furthest {
                (furthest, retries) = (self.done, 0);
            }
            self.client.backoff.wait(failed, retries)?;
            retries += 1;
        }
        self.partial.sync_data().map_err(|error| disk_failure(self.path, error))
    }

    /// What an earlier run left is all that is ever read back.
    fn hash_partial(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        while let count @ 1.. = self.partial.read_at(buffer, self.done.0)? {
            self.advance(&buffer[..count]);
        }
        Ok(())
    }

    fn resume(&mut self, buffer: &mut [u8], furthest: Bytes) -> Result<(), Failed> {
        let Self { client, commit, path, file: RemoteFile { name, size, .. }, done: start, .. } = *self;
        let disk = |error| disk_failure(path, error);
        if start >= *size {
            return Ok(());
        }
        let mut answer = self.await_hub(|| client.open(commit, name, start.0))?;
        if answer.status() != StatusCode::PARTIAL_CONTENT {
            self.start_afresh()?;
        }
        while self.done < *size {
            let done = self.done;
            let broke_off = |why| {
                Retry::WithBackoff
                    .on(unavailable(format!("the download of {name} broke off at {done} of {size}: {why}")))
            };
            let count = match self.await_hub(|| answer.read(buffer)) {
                Ok(0) => return Err(broke_off("the hub closed the connection".into())),
                Ok(count) => count,
                Err(error) => return Err(broke_off(causes(&error))),
            };
            self.partial.write_all(&buffer[..count]).map_err(disk)?;
            self.advance(&buffer[..count]);
            if self.done.0 / SYNC_EVERY.0 > done.0 / SYNC_EVERY.0 {
                self.partial.sync_data().map_err(disk)?;
                if self.done > furthest {
                    client.backoff.reset();
                }
            }
        }
        Ok(())
    }

    fn await_hub<T>(&mut self, receive: impl FnOnce() -> T) -> T {
        (self.report)(self.done, true);
        let received = receive();
        (self.report)(self.done, false);
        received
    }

    fn advance(&mut self, bytes: &[u8]) {
        self.checksum.iter_mut().for_each(|checksum| checksum.update(bytes));
        self.done = self.done + Bytes(bytes.len() as u64);
        (self.report)(self.done, false);
    }

    fn start_afresh(&mut self) -> Result<(), Failure> {
        (self.checksum, self.done) = (self.file.checksum.clone(), Bytes(0));
        self.partial.set_len(0).map_err(|error| disk_failure(self.path, error))
    }

    fn verify(&mut self) -> Result<(), Failed> {
        let RemoteFile { name, size, .. } = self.file;
        let wrong = match &self.checksum {
            _ if self.done != *size => "size",
            Some(checksum) if checksum.matches() => return Ok(()),
            Some(checksum) => checksum.algorithm,
            None => {
                tracing::warn!("the hub gave no hash for {name}, so only its size is checked");
                return Ok(());
            }
        };
        self.start_afresh()?;
        Err(Retry::Briefly.on(unavailable(format!("{name} does not have the {wrong} that the hub gave"))))
    }
}

fn length(file: &File) -> Bytes {
    Bytes(file.metadata().map_or(0, |metadata| metadata.len()))
}

fn check_room(root: &Path, needed: Bytes) -> Result<(), Failure> {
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

fn disk_failure(path: &Path, error: io::Error) -> Failure {
    let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let reason = if is_full { Reason::DiskTooSmall } else { Reason::EngineError };
    Failure::new(reason, format!("cannot write to the model cache, {}: {error}", path.display()))
}
