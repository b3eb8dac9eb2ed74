//! Cards that several processes use. Each keeps its bytes in a file of one folder, and holds a lock on it while it lives.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use crate::settings::SETTINGS;

const WRITABLE: &str = "the folder of a shared card can be written";

static OWN: LazyLock<Option<File>> = LazyLock::new(|| {
    let file = File::create(SETTINGS.shared.as_ref()?.join(std::process::id().to_string())).expect(WRITABLE);
    file.lock().expect(WRITABLE);
    Some(file)
});

/// No other process takes memory until it is dropped.
pub fn turn() -> Option<File> {
    let folder = File::open(SETTINGS.shared.as_ref()?).expect(WRITABLE);
    folder.lock().expect(WRITABLE);
    Some(folder)
}

pub fn publish(device: usize, bytes: u64) {
    OWN.iter().for_each(|own| own.write_all_at(&bytes.to_le_bytes(), 8 * device as u64).expect(WRITABLE));
}

pub fn held_by_others(device: usize) -> u64 {
    let own = std::process::id().to_string();
    let entries = SETTINGS.shared.iter().flat_map(fs::read_dir).flatten().flatten();
    let held = entries
        .filter(|entry| entry.file_name() != *own && entry.file_name().to_string_lossy().parse::<u32>().is_ok())
        .filter_map(|entry| {
            let (file, mut bytes) = (File::open(entry.path()).ok()?, [0; 8]);
            file.try_lock_shared().err()?;
            file.read_exact_at(&mut bytes, 8 * device as u64).ok().map(|()| u64::from_le_bytes(bytes))
        });
    held.sum()
}
