//! Downloads a file from the hub in fixed memory, hashes it as it is written, and resumes it where it broke off.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use plimsoll_plan::Bytes;
use plimsoll_protocol::Failure;
use reqwest::StatusCode;

use super::client::Client;
use super::unavailable;
use crate::checksum::Checksum;
use crate::download::{BUFFER, MOST_UNSYNCED, Report, disk_failure};
use crate::listing::RemoteFile;
use crate::network::causes;
use crate::retry::{Failed, Retry};

pub(super) fn complete(
    client: &Client,
    commit: &str,
    file: &RemoteFile,
    path: &Path,
    report: Report,
) -> Result<(), Failure> {
    let partial = File::options().create(true).read(true).append(true).open(path);
    let (partial, checksum) = (partial.map_err(|error| disk_failure(path, error))?, file.checksum.clone());
    Transfer { client, commit, file, path, partial, checksum, done: Bytes(0), report }.complete()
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
            if self.done.0 / MOST_UNSYNCED.0 > done.0 / MOST_UNSYNCED.0 {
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
