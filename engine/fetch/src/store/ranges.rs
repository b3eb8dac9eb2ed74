//! Downloads an object in parallel ranges. A file beside it has a byte for each range, which is 1 once that is on disk.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use plimsoll_plan::Bytes;
use plimsoll_protocol::Failure;

use super::reader::ObjectReader;
use super::{Object, Store, parallel, unavailable};
use crate::download::{MOST_UNSYNCED, Report, disk_failure};
use crate::retry::{Backoff, Retry};

const RANGE: Bytes = Bytes::mib(32);
const AT_ONCE: usize = 8;

pub(super) fn complete(store: &dyn Store, object: &Object, path: &Path, report: Report) -> Result<(), Failure> {
    let marks = &path.with_extension("ranges");
    Backoff::default().run(|| {
        // Marks without their file would pass holes off as data.
        if !path.exists() {
            _ = fs::remove_file(marks);
        }
        let file = download(store, object, path, marks, report)?;
        if is_intact(object, &file, path)? {
            return Ok(());
        }
        fs::remove_file(path).map_err(|error| disk_failure(path, error))?;
        let problem = format!("{} does not have the SHA-256 that its manifest gives", object.name);
        Err(Retry::Briefly.on(unavailable(problem)))
    })?;
    fs::remove_file(marks).map_err(|error| disk_failure(marks, error))
}

fn download(store: &dyn Store, object: &Object, path: &Path, marks: &Path, report: Report) -> Result<File, Failure> {
    let disk = |error| disk_failure(path, error);
    let open = |path| File::options().create(true).truncate(false).read(true).write(true).open(path).map_err(disk);
    let (marked, file, marks) = (fs::read(marks).unwrap_or_default(), open(path)?, open(marks)?);
    let ranges = (0..object.size.0).step_by(RANGE.as_usize()).map(|at| at..object.size.0.min(at + RANGE.0));
    let left: Vec<Range<u64>> = ranges.filter(|it| marked.get((it.start / RANGE.0) as usize) != Some(&1)).collect();
    let before = object.size - left.iter().map(|range| Bytes(range.end - range.start)).sum();
    let sync_every = MOST_UNSYNCED.0 / AT_ONCE as u64;
    parallel::for_each(&left, AT_ONCE, &mut |done, awaits| report(before + done, awaits), |range, shared| {
        let (mut reader, mut at) = (ObjectReader::new(store, object, range.clone(), shared), range.start);
        while at < range.end {
            let bytes = reader.receive()?;
            file.write_all_at(&bytes, at).map_err(disk)?;
            let from = at;
            at += bytes.len() as u64;
            if at == range.end || at / sync_every > from / sync_every {
                file.sync_data().map_err(disk)?;
            }
        }
        marks.write_all_at(&[1], range.start / RANGE.0).map_err(disk)
    })?;
    Ok(file)
}

/// The ranges come in any order, so the file is hashed afterwards.
fn is_intact(object: &Object, file: &File, path: &Path) -> Result<bool, Failure> {
    let Some(mut checksum) = object.checksum() else { return Ok(true) };
    plimsoll_checkpoint::files::read_blocks(file, path, 0..object.size.0, &mut |bytes| checksum.update(bytes))?;
    Ok(checksum.matches())
}
