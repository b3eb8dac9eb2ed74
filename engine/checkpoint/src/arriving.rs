//! Shards that are still being downloaded, so that a worker can start on those that are there.
//!
//! The downloader first puts each one's header beside where it will be. The shard itself appears only once it is whole
//! and verified, and a read waits for that.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use plimsoll_protocol::Failure;

use crate::files::{invalid, read_blocks};
use crate::shards::MAX_HEADER;

const LOOK_EVERY: Duration = Duration::from_millis(10);

fn header_of(shard: &Path) -> PathBuf {
    shard.with_added_extension("header")
}

/// Stores the header of `shard`, which `from` is the start of. It appears whole or not at all.
pub fn write_header(shard: &Path, mut from: impl Read) -> io::Result<()> {
    let (mut draft, mut length) = (tempfile::NamedTempFile::new_in(shard.with_file_name(""))?, [0; 8]);
    from.read_exact(&mut length)?;
    draft.write_all(&length)?;
    io::copy(&mut from.take(u64::from_le_bytes(length).min(MAX_HEADER.0)), &mut draft)?;
    draft.persist(header_of(shard)).map(drop).map_err(io::Error::from)
}

/// Deletes those in `folder`, with any that an earlier run has left.
pub fn remove_headers(folder: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| *path == header_of(&path.with_extension(""))).for_each(|path| _ = fs::remove_file(path));
}

pub(crate) fn open_header(shard: &Path) -> Option<File> {
    File::open(header_of(shard)).ok()
}

/// Of the first `length` bytes.
pub(crate) fn digest(file: &File, path: &Path, length: u64) -> Result<u64, Failure> {
    let mut hasher = DefaultHasher::new();
    read_blocks(file, path, 0..length, &mut |bytes| hasher.write(bytes)).map(|()| hasher.finish())
}

/// Waits for the shard at `path`. No checksum covered the header that came ahead of it, so the two must agree.
pub(crate) fn await_shard(path: &Path, header_length: u64, header_digest: u64) -> Result<File, Failure> {
    while !path.exists() {
        std::thread::sleep(LOOK_EVERY);
    }
    let file = File::open(path).map_err(|error| invalid(path, error))?;
    let agrees = digest(&file, path, header_length)? == header_digest;
    if agrees { Ok(file) } else { Err(invalid(path, "its header is not the one that was downloaded ahead of it")) }
}
