//! Allocations that can outlive their process. Each is a file in the card's folder, and takes the card's memory for as
//! long as any descriptor or mapping holds the lock on it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::driver::Handle;
use crate::settings::SETTINGS;

/// With none, memory cannot be exported.
pub fn folder() -> Option<&'static Path> {
    SETTINGS.shared.as_deref().or(SETTINGS.state.as_deref())
}

pub fn create(folder: &Path, device: usize, bytes: u64) -> io::Result<File> {
    // Pods have the same process ids.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!("exported-{device}-{}-{}-{now}", std::process::id(), Handle::fresh().0);
    let draft = folder.join(format!(".{name}"));
    let file = File::create_new(&draft)?;
    file.lock()?;
    file.set_len(bytes)?;
    fs::rename(draft, folder.join(name)).map(|()| file)
}

fn device_in(path: &Path) -> Option<usize> {
    path.file_name()?.to_str()?.strip_prefix("exported-")?.split('-').next()?.parse().ok()
}

/// The card that `file` is an allocation on, if it is one.
pub fn device_of(file: &File) -> Option<usize> {
    device_in(&fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?)
}

/// The bytes of all that are alive on `device`, whoever holds them. It deletes the others.
pub fn held(device: usize) -> u64 {
    let paths =
        folder().iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path()).collect::<Vec<_>>();
    let held = paths.iter().filter(|path| device_in(path) == Some(device)).filter_map(|path| {
        let file = File::open(path).ok()?;
        if file.try_lock_shared().is_ok() {
            _ = fs::remove_file(path);
            return None;
        }
        Some(file.metadata().ok()?.len())
    });
    held.sum()
}
