//! One repository's part of the cache that all Hugging Face clients share.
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

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use plimsoll_protocol::{Failure, HubModel, Reason};

/// Other clients ask only whether a marker is there, and leave theirs empty. An empty one is not trusted, since it may
/// stand for any 404, even a passing one.
const CONFIRMED_ABSENT: &str = "EntryNotFound\n";

pub(super) struct RepoCache {
    model: HubModel,
    home: Cache,
    root: PathBuf,
    repo: CacheRepo,
    folder_name: String,
}

/// The value of an environment variable, unless it is blank.
pub(super) fn setting(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

impl RepoCache {
    pub(super) fn from_env(model: &HubModel) -> Result<Self, Failure> {
        // A Dockerfile or a unit file leaves `~` as it is.
        let path = |name| match setting(name)? {
            path if path == "~" || path.starts_with("~/") => {
                Some(std::env::home_dir()?.join(path[1..].trim_start_matches('/')))
            }
            path => Some(PathBuf::from(path)),
        };
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface"))).map(|home| home.join("hub"));
        let root = path("HF_HUB_CACHE").or(home.clone()).and_then(|root| std::path::absolute(root).ok());
        let root = root.ok_or_else(|| Failure::new(Reason::EngineError, "there is no home folder: set HF_HOME"))?;
        let repo = Repo::with_revision(model.id().into(), RepoType::Model, model.revision().into());
        Ok(Self {
            model: model.clone(),
            home: Cache::new(home.unwrap_or_else(|| root.clone())),
            folder_name: repo.folder_name(),
            repo: Cache::new(root.clone()).repo(repo),
            root,
        })
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// The token that `hf auth login` saved.
    pub(super) fn saved_token(&self) -> Option<String> {
        self.home.token()
    }

    /// The commit that the revision named when it was last fetched.
    pub(super) fn commit(&self) -> Option<String> {
        let saved = || fs::read_to_string(self.path("refs").join(self.model.revision())).ok();
        let commit = self.model.commit().map(str::to_owned).or_else(saved)?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// A read-only cache still serves, so this and [`Self::note_absent`] may fail.
    pub(super) fn remember(&self, commit: &str) {
        if self.commit().as_deref() != Some(commit)
            && let Err(error) = self.repo.create_ref(commit)
        {
            tracing::warn!("cannot record the commit in {}: {error}", self.root.display());
        }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.repo.pointer_path(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.path("blobs").join(etag)
    }

    pub(super) fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    pub(super) fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        fs::read(self.absence_marker(commit, name)).is_ok_and(|marker| marker == CONFIRMED_ABSENT.as_bytes())
    }

    pub(super) fn note_absent(&self, commit: &str, name: &str) {
        let marker = self.absence_marker(commit, name);
        _ = fs::create_dir_all(marker.with_file_name("")).and_then(|()| fs::write(marker, CONFIRMED_ABSENT));
    }

    /// A wrong marker would hide the file from other clients too.
    pub(super) fn note_present(&self, commit: &str, name: &str) {
        _ = fs::remove_file(self.absence_marker(commit, name));
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.path(".no_exist").join(commit).join(name)
    }

    /// The file that a process locks while it writes the blob.
    pub(super) fn lock_file(&self, etag: &str) -> io::Result<File> {
        let locks = self.root.join(".locks").join(&self.folder_name);
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.path("blobs"))?;
        File::create(locks.join(format!("{etag}.lock")))
    }

    /// The link is relative, so that the cache can be moved or mounted elsewhere.
    pub(super) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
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
