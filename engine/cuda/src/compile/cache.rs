//! Compiled kernels and tuned choices on disk. A file is named by all that went into it, and ends in the checksum of the rest.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// A part of a file's name that stands for all of `parts`.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]));
    format!("{:.32x}", hash.finalize())
}

pub(crate) fn read(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let mut contents = fs::read(folder.join(name)).ok()?;
    let checksum = contents.split_off(contents.len().checked_sub(Sha256::output_size())?);
    (Sha256::digest(&contents)[..] == checksum).then_some(contents)
}

/// The file appears whole or not at all, however many workers write it at once.
pub(crate) fn write(folder: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // One user may fill a cache that another reads.
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.write_all(&Sha256::digest(contents))?;
    file.persist(folder.join(name))?;
    Ok(())
}

/// The right to make one file. The GPUs of a model want the same kernels at once, and only one need compile each.
pub(crate) struct Lock {
    path: PathBuf,
    _file: File,
}

/// Waits for whoever is making `name`. Without it, work is only done twice.
pub(crate) fn lock(folder: &Path, name: &str) -> Option<Lock> {
    let path = folder.join(format!("{name}.lock"));
    let file = fs::create_dir_all(folder).and_then(|()| File::create(&path)).ok()?;
    file.lock().ok().map(|()| Lock { path, _file: file })
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}
