//! Downloads files in fixed memory, and resumes them where they broke off.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Progress, Reason};
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::cache::RepoCache;
use super::client::{Client, RemoteFile, causes};
use super::unavailable;

const BUFFER: Bytes = Bytes::kib(256);
/// Unwritten pages count against the cgroup and cannot be dropped, so few are left to pile up.
const SYNC_EVERY: Bytes = Bytes::mib(32);
/// Tries in a row that bring no new bytes, before the download is given up.
const MAX_FRUITLESS_TRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub(super) fn all(
    client: &Client,
    cache: &RepoCache,
    commit: &str,
    files: &[RemoteFile],
    on_progress: &mut dyn FnMut(Progress),
) -> Result<(), Failure> {
    let disk = |error| disk_failure(cache.root(), error);
    let total_bytes = files.iter().map(|file| file.size).sum();
    let mut before = Bytes(0);
    for file in files {
        let mut report = |done| on_progress(Progress { done_bytes: before + done, total_bytes });
        let _lock = take_turn(cache, file, &mut report).map_err(disk)?;
        if !cache.blob(&file.etag).exists() {
            let path = cache.partial_blob(&file.etag);
            let mut partial = File::options().create(true).append(true).open(&path).map_err(disk)?;
            check_room(cache.root(), total_bytes - before - length(&partial))?;
            Transfer { client, commit, file, path: &path, partial: &mut partial, report: &mut report }.complete()?;
            fs::rename(path, cache.blob(&file.etag)).map_err(disk)?;
        }
        cache.link(commit, &file.name, &file.etag).map_err(disk)?;
        before = before + file.size;
    }
    Ok(())
}

/// Waits for the lock on `file`. Another replica may have it for minutes, and its progress is ours, not a stall.
fn take_turn(cache: &RepoCache, file: &RemoteFile, report: &mut dyn FnMut(Bytes)) -> io::Result<File> {
    let (locked, lock) = std::sync::mpsc::sync_channel(1);
    std::thread::scope(|scope| {
        scope.spawn(|| locked.send(cache.lock(&file.etag)));
        loop {
            if let Ok(lock) = lock.recv_timeout(FIRST_PAUSE) {
                return lock;
            }
            if let Ok(partial) = cache.partial_blob(&file.etag).metadata() {
                report(Bytes(partial.len()));
            }
        }
    })
}

struct Transfer<'a> {
    client: &'a Client,
    commit: &'a str,
    file: &'a RemoteFile,
    path: &'a Path,
    partial: &'a mut File,
    report: &'a mut dyn FnMut(Bytes),
}

impl Transfer<'_> {
    fn complete(mut self) -> Result<(), Failure> {
        let (mut furthest, mut fruitless) = (length(self.partial), 0);
        while let Err(failure) = self.resume().and_then(|()| self.verify()) {
            fruitless = if length(self.partial) > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(length(self.partial));
            if failure.reason != Reason::HubUnavailable || fruitless == MAX_FRUITLESS_TRIES {
                return Err(failure);
            }
            tracing::warn!("trying again: {failure}");
            std::thread::sleep(FIRST_PAUSE * 2u32.pow(fruitless));
        }
        self.partial.sync_data().map_err(|error| disk_failure(self.path, error))
    }

    fn resume(&mut self) -> Result<(), Failure> {
        let disk = |error| disk_failure(self.path, error);
        let RemoteFile { name, size, .. } = self.file;
        if length(self.partial) >= *size {
            return Ok(());
        }
        let mut answer = self.client.open(self.commit, name, length(self.partial).0)?;
        if answer.status() != StatusCode::PARTIAL_CONTENT {
            self.partial.set_len(0).map_err(disk)?;
        }
        let mut buffer = vec![0; BUFFER.as_usize()];
        let mut done = length(self.partial);
        let mut synced = done;
        while done < *size {
            (self.report)(done);
            let broke_off = |why| unavailable(format!("the download of {name} broke off at {done} of {size}: {why}"));
            let count = match answer.read(&mut buffer) {
                Ok(0) => return Err(broke_off("the hub closed the connection".into())),
                Ok(count) => count,
                Err(error) => return Err(broke_off(causes(&error))),
            };
            self.partial.write_all(&buffer[..count]).map_err(disk)?;
            done = done + Bytes(count as u64);
            if done - synced >= SYNC_EVERY {
                self.partial.sync_data().map_err(disk)?;
                synced = done;
            }
        }
        (self.report)(done);
        Ok(())
    }

    /// A file that is wrong is emptied, so that the next try starts afresh.
    fn verify(&mut self) -> Result<(), Failure> {
        let disk = |error| disk_failure(self.path, error);
        let mut is_right = length(self.partial) == self.file.size;
        if let Some(expected) = &self.file.sha256 {
            let mut hasher = Sha256::new();
            File::open(self.path).and_then(|mut file| io::copy(&mut file, &mut hasher)).map_err(disk)?;
            is_right &= format!("{:x}", hasher.finalize()).eq_ignore_ascii_case(expected);
        }
        if !is_right {
            self.partial.set_len(0).map_err(disk)?;
            return Err(unavailable(format!(
                "{} does not have the size and SHA-256 that the hub gave",
                self.file.name
            )));
        }
        Ok(())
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
