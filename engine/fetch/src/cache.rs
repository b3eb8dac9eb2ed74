//! One repository's part of the cache that all Hugging Face clients share. A model from a store has the same layout.
//!
//! ```text
//! models--org--name/refs/main                 the commit that a revision names
//!                  /snapshots/COMMIT/FILE     a link to a blob, made only when the blob is whole
//!                  /blobs/ETAG[.incomplete]
//!                  /.no_exist/COMMIT/FILE     marks a file that the commit does not have
//! .locks/models--org--name/ETAG.lock
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hf_hub::{Cache, Repo};
use plimsoll_protocol::{Failure, HubModel, Reason};

use crate::checksum::short_digest;

/// Other clients ask only whether a marker is there, and leave theirs empty. An empty one is not trusted, since it may
/// stand for any 404, even a passing one.
const CONFIRMED_ABSENT: &str = "EntryNotFound\n";

pub(crate) struct RepoCache {
    root: PathBuf,
    folder_name: String,
}

/// The value of an environment variable, unless it is blank.
pub(crate) fn setting(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `HF_HOME`, or its default.
fn home() -> Option<PathBuf> {
    let user_cache = || path_setting("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_setting("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// A Dockerfile or a unit file leaves `~` as it is.
fn path_setting(name: &str) -> Option<PathBuf> {
    match setting(name)? {
        path if path == "~" || path.starts_with("~/") => {
            Some(std::env::home_dir()?.join(path[1..].trim_start_matches('/')))
        }
        path => Some(PathBuf::from(path)),
    }
}

/// The token that `hf auth login` saved.
pub(crate) fn saved_token() -> Option<String> {
    Cache::new(home()?.join("hub")).token()
}

impl RepoCache {
    pub(crate) fn of_hub(model: &HubModel) -> Result<Self, Failure> {
        let root = path_setting("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        Self::new(root, Repo::model(model.id().into()).folder_name())
    }

    /// Beside the hub's cache, whose other clients would not know what it is. `place` says where the model is kept.
    pub(crate) fn of_store(place: &str) -> Result<Self, Failure> {
        let words = place.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let readable: String = Vec::from_iter(words).join("-").chars().take(100).collect();
        Self::new(home().map(|home| home.join("stores")), format!("{readable}--{}", short_digest(place)))
    }

    fn new(root: Option<PathBuf>, folder_name: String) -> Result<Self, Failure> {
        let root = root.and_then(|root| std::path::absolute(root).ok());
        let root = root.ok_or_else(|| Failure::new(Reason::EngineError, "there is no home folder: set HF_HOME"))?;
        Ok(Self { root, folder_name })
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    /// The commit that `revision` named when it was last fetched.
    pub(crate) fn recall(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.path("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// A read-only cache still serves, so this and [`Self::note_absent`] may fail.
    pub(crate) fn remember(&self, revision: &str, commit: &str) {
        let path = self.path("refs").join(revision);
        if self.recall(revision).as_deref() != Some(commit)
            && let Err(error) = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, commit))
        {
            tracing::warn!("cannot record the commit in {}: {error}", self.root.display());
        }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.path("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, etag: &str) -> PathBuf {
        self.path("blobs").join(etag)
    }

    pub(crate) fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    pub(crate) fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        fs::read(self.absence_marker(commit, name)).is_ok_and(|marker| marker == CONFIRMED_ABSENT.as_bytes())
    }

    pub(crate) fn note_absent(&self, commit: &str, name: &str) {
        let marker = self.absence_marker(commit, name);
        _ = fs::create_dir_all(marker.with_file_name("")).and_then(|()| fs::write(marker, CONFIRMED_ABSENT));
    }

    /// A wrong marker would hide the file from other clients too.
    pub(crate) fn note_present(&self, commit: &str, name: &str) {
        _ = fs::remove_file(self.absence_marker(commit, name));
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.path(".no_exist").join(commit).join(name)
    }

    /// The file that a process locks while it writes the blob.
    pub(crate) fn lock_file(&self, etag: &str) -> io::Result<File> {
        let locks = self.root.join(".locks").join(&self.folder_name);
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.path("blobs"))?;
        File::create(locks.join(format!("{etag}.lock")))
    }

    /// The link is relative, so that the cache can be moved or mounted elsewhere.
    pub(crate) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        if link.exists() {
            return Ok(());
        }
        fs::create_dir_all(link.with_file_name(""))?;
        // A link whose blob was deleted is in the way.
        _ = fs::remove_file(&link);
        let up = "../".repeat(name.matches('/').count());
        std::os::unix::fs::symlink(Path::new(&up).join("../../blobs").join(etag), link)
    }

    fn path(&self, part: &str) -> PathBuf {
        self.root.join(&self.folder_name).join(part)
    }
}
