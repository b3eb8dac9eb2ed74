//! Fetches the shards' headers beside the download, so that a worker can load the first shards while the rest arrive.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use plimsoll_checkpoint::arriving::{remove_headers, write_header};
use plimsoll_plan::Bytes;
use plimsoll_protocol::Failure;

use crate::cache::RepoCache;
use crate::listing::{Remote, RemoteFile};
use crate::{Download, download};

/// A smaller download is over before a worker could gain anything.
const LEAST: Bytes = Bytes::mib(128);

/// Downloads `files`, of which the shards come last. If a header cannot be had, the load just follows the download.
pub(crate) fn download_beside(
    remote: &dyn Remote,
    cache: &RepoCache,
    commit: &str,
    files: &[RemoteFile],
    on_progress: &mut dyn FnMut(Download),
) -> Result<(), Failure> {
    let (others, shards) = files.split_at(files.partition_point(|file| !file.is_shard()));
    let is_large = shards.iter().map(|shard| shard.size).sum::<Bytes>() >= LEAST;
    let (folder, is_over, has_all) = (cache.snapshot(commit), AtomicBool::new(false), AtomicBool::new(false));
    let fetch = |shard: &RemoteFile| {
        let write = &mut |start: &mut dyn std::io::Read| write_header(&folder.join(&shard.name), start);
        !is_over.load(Relaxed) && remote.peek(commit, shard, write).is_some()
    };
    let before_shards: Bytes = others.iter().map(|file| file.size).sum();
    let outcome = thread::scope(|scope| {
        scope.spawn(|| has_all.store(is_large && shards.iter().all(fetch), Relaxed));
        let outcome = download::all(remote, cache, commit, files, &mut |download| {
            let is_loadable = download.progress.done_bytes > before_shards && has_all.load(Relaxed);
            on_progress(Download { loadable: is_loadable.then_some(&folder), ..download });
        });
        is_over.store(true, Relaxed);
        outcome
    });
    remove_headers(&folder);
    outcome
}
