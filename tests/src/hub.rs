//! A stand-in for the hub: one repository, served as the real `resolve` route serves it.
//!
//! Small files come straight back. Weights are redirected to a second port, as to a CDN, which must get no token.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::net::{IpAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use futures::StreamExt;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use sha2::{Digest, Sha256};

const COMMIT: &str = "5eed5eed5eed5eed5eed5eed5eed5eed5eed5eed";

/// How the weights' downloads go wrong.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Each breaks off after this many bytes.
    pub cut_after: Option<u64>,
    /// Each falls silent at its end, where it would have closed.
    pub stall: bool,
    /// Those that would start at this byte or later are refused.
    pub refuse_from: Option<u64>,
    /// Each starts from the beginning, whatever its range.
    pub ignore_ranges: bool,
    /// Each has a wrong first byte.
    pub corrupt: bool,
}

/// How the hub differs from the real one, as a mirror may.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mirror {
    /// A file that is not there gets a 404 with no headers.
    pub bare_404s: bool,
    /// There is no list of a revision's files.
    pub no_listing: bool,
    /// Weights come straight back like small files, with their SHA-256 as the ETag.
    pub no_cdn: bool,
    /// This file has a wrong first byte, if it comes straight back.
    pub corrupt: Option<&'static str>,
    /// How long an answer about `main` takes.
    pub delay: Duration,
}

/// An error that answers the next requests for one file.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    /// The requests' method.
    pub method: &'static str,
    /// The file's name.
    pub file: &'static str,
    /// The answers' status.
    pub status: u16,
    /// Their headers.
    pub headers: &'static [(&'static str, &'static str)],
    /// How many requests get it.
    pub times: usize,
}

/// The running stand-in. Dropping it stops it.
pub struct StandInHub {
    url: String,
    repository: Arc<Repository>,
    _runtime: tokio::runtime::Runtime,
}

struct Repository {
    id: String,
    folder: PathBuf,
    digests: HashMap<String, String>,
    cdn: String,
    state: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    token: Option<String>,
    faults: Faults,
    mirror: Mirror,
    outages: Vec<Outage>,
    requests: usize,
    download_starts: Vec<u64>,
}

impl StandInHub {
    /// Serves the files in `folder` as the repository `id`, on a free port of `address`.
    pub fn serve(address: IpAddr, id: &str, folder: &Path) -> Self {
        let [hub, cdn] = [(); 2].map(|()| TcpListener::bind((address, 0)).unwrap());
        let [url, cdn_url] = [&hub, &cdn].map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let digest = |entry: fs::DirEntry| {
            let mut hasher = Sha256::new();
            std::io::copy(&mut File::open(entry.path()).ok()?, &mut hasher).ok()?;
            Some((entry.path().strip_prefix(folder).ok()?.to_str()?.to_owned(), format!("{:x}", hasher.finalize())))
        };
        let inner = fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
        let digests =
            inner.chain([folder.into()]).flat_map(fs::read_dir).flatten().flatten().filter_map(digest).collect();
        let repository = Arc::new(Repository {
            id: id.into(),
            folder: folder.into(),
            digests,
            cdn: cdn_url,
            state: Mutex::default(),
        });

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        for (listener, routes) in [(hub, Router::new().fallback(resolve)), (cdn, Router::new().fallback(download))] {
            listener.set_nonblocking(true).unwrap();
            let routes = routes.with_state(Arc::clone(&repository));
            runtime.spawn(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await });
        }
        Self { url, repository, _runtime: runtime }
    }

    /// The value for `HF_ENDPOINT`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The commit that `main` names.
    pub fn commit(&self) -> &str {
        COMMIT
    }

    /// Gates the repository behind `token`.
    pub fn require_token(&self, token: &str) {
        self.repository.record().token = Some(token.into());
    }

    /// Sets how downloads go wrong from now on.
    pub fn inject(&self, faults: Faults) {
        self.repository.record().faults = faults;
    }

    /// Sets how the hub answers from now on.
    pub fn act_as(&self, mirror: Mirror) {
        self.repository.record().mirror = mirror;
    }

    /// Replaces the outages that are to come, and returns how many requests the earlier ones had yet to fail.
    pub fn schedule(&self, outages: &[Outage]) -> usize {
        let earlier = std::mem::replace(&mut self.repository.record().outages, outages.into());
        earlier.iter().map(|outage| outage.times).sum()
    }

    /// How many requests the hub has had.
    pub fn requests(&self) -> usize {
        self.repository.record().requests
    }

    /// The byte that each download of weights has started at, since the last call.
    pub fn take_download_starts(&self) -> Vec<u64> {
        std::mem::take(&mut self.repository.record().download_starts)
    }
}

impl Repository {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.state.lock().unwrap()
    }
}

/// The ETag that the hub gives a file that is not in LFS.
pub fn git_blob_id(contents: &[u8]) -> String {
    let blob = [format!("blob {}\0", contents.len()).as_bytes(), contents].concat();
    digest(&SHA1, &blob).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn refusal(status: StatusCode, code: &'static str) -> Response {
    (status, [("x-error-code", code)]).into_response()
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

async fn resolve(State(repository): State<Arc<Repository>>, request: Request) -> Response {
    let mirror = repository.record().mirror;
    if request.uri().path().contains("/resolve/main/") {
        tokio::time::sleep(mirror.delay).await;
    }
    let mut record = repository.record();
    record.requests += 1;
    if let Some(revision) = request.uri().path().strip_prefix(&format!("/api/models/{}/revision/", repository.id)) {
        if mirror.no_listing || !["main", COMMIT].contains(&revision) {
            return StatusCode::NOT_FOUND.into_response();
        }
        let files: Vec<_> = repository.digests.keys().map(|name| serde_json::json!({"rfilename": name})).collect();
        return serde_json::json!({"siblings": files}).to_string().into_response();
    }
    let rest = request.uri().path().strip_prefix(&format!("/{}/resolve/", repository.id));
    let Some((revision, name)) = rest.and_then(|rest| rest.split_once('/')) else {
        return refusal(StatusCode::UNAUTHORIZED, "RepoNotFound");
    };
    let applies = |outage: &&mut Outage| outage.times > 0 && outage.file == name && request.method() == outage.method;
    if let Some(outage) = record.outages.iter_mut().find(applies) {
        outage.times -= 1;
        let headers = AppendHeaders(outage.headers.iter().copied());
        return (StatusCode::from_u16(outage.status).unwrap(), headers).into_response();
    }
    let given = header(&request, "authorization").and_then(|value| value.strip_prefix("Bearer "));
    if record.token.as_deref().is_some_and(|token| given != Some(token)) {
        return refusal(StatusCode::UNAUTHORIZED, "GatedRepo");
    }
    if !["main", COMMIT].contains(&revision) {
        return refusal(StatusCode::NOT_FOUND, "RevisionNotFound");
    }
    let (path, commit) = (repository.folder.join(name), ("x-repo-commit", COMMIT.to_owned()));
    let digest = match repository.digests.get(name) {
        Some(digest) => digest,
        None if mirror.bare_404s => return StatusCode::NOT_FOUND.into_response(),
        None => return ([commit], refusal(StatusCode::NOT_FOUND, "EntryNotFound")).into_response(),
    };

    let is_lfs = name.ends_with(".safetensors");
    if !is_lfs || mirror.no_cdn {
        let mut contents = fs::read(path).unwrap();
        let etag = if is_lfs { digest.clone() } else { git_blob_id(&contents) };
        if mirror.corrupt == Some(name) {
            contents[0] ^= 1;
        }
        return ([commit, ("etag", format!("\"{etag}\""))], contents).into_response();
    }
    let headers = [
        commit,
        ("x-linked-etag", format!("\"{digest}\"")),
        ("x-linked-size", path.metadata().unwrap().len().to_string()),
        ("location", format!("{}/{name}", repository.cdn)),
    ];
    (StatusCode::FOUND, headers).into_response()
}

async fn download(State(repository): State<Arc<Repository>>, request: Request) -> Response {
    let name = request.uri().path().trim_start_matches('/');
    if request.method() != Method::GET
        || header(&request, "authorization").is_some()
        || !repository.digests.contains_key(name)
    {
        return StatusCode::BAD_REQUEST.into_response();
    }
    let mut record = repository.record();
    let faults = record.faults;
    let range = header(&request, "range").filter(|_| !faults.ignore_ranges);
    let start = range.and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok());
    let (status, start) = start.map_or((StatusCode::OK, 0), |start| (StatusCode::PARTIAL_CONTENT, start));
    if faults.refuse_from.is_some_and(|from| start >= from) {
        return StatusCode::FORBIDDEN.into_response();
    }
    record.download_starts.push(start);

    let mut file = File::open(repository.folder.join(name)).unwrap();
    file.seek(SeekFrom::Start(start)).unwrap();
    let mut rest = file.take(faults.cut_after.unwrap_or(u64::MAX));
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        (&mut rest).take(1 << 20).read_to_end(&mut chunk).unwrap();
        *chunk.first_mut()? ^= u8::from(faults.corrupt);
        Some(chunk)
    });
    let chunks = futures::stream::iter(chunks).chain(futures::stream::pending().take(faults.stall.into()));
    (status, Body::from_stream(chunks.map(Ok::<_, std::io::Error>))).into_response()
}
