//! The hub's `resolve` route, which is all that a mirror has to provide.
//!
//! hf-hub's own clients are not used for this: none of them both resumes a download and trusts the system's
//! certificates, or gives up on a connection that has stalled.

use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, HubModel, Reason};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::{transfer, unavailable};
use crate::cache::{saved_token, setting};
use crate::checksum::Checksum;
use crate::download::Report;
use crate::listing::{Lookup, Remote, RemoteFile};
use crate::network::{CONNECT_TIMEOUT, STALL_TIMEOUT, USER_AGENT, causes, use_ring};
use crate::retry::{Backoff, FEW_RETRIES, Failed, Retry};

const MAX_REDIRECTS: usize = 5;
/// A download that is over waits for this.
const PEEK_WITHIN: Duration = Duration::from_secs(5);
const MAX_LISTING: Bytes = Bytes::mib(1);

/// The variable is the one that the hub's own client reads.
fn stall_timeout() -> Result<Duration, Failure> {
    let Some(text) = setting("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(STALL_TIMEOUT) };
    let seconds = text.parse::<u32>().ok().filter(|&seconds| seconds > 0);
    let problem = || unavailable(format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}, not a whole number of seconds above 0"));
    seconds.map(|seconds| Duration::from_secs(seconds.into())).ok_or_else(problem)
}

pub(super) struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
    model: HubModel,
    /// Whether a cached copy can be served if the hub is out of reach.
    is_cached: bool,
    /// A fetch lists one revision at most.
    file_names: OnceLock<Vec<String>>,
    pub backoff: Backoff,
}

impl Client {
    pub(super) fn from_env(model: &HubModel, is_cached: bool) -> Result<Self, Failure> {
        let text = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint.ok_or_else(|| unavailable(format!("HF_ENDPOINT is {text:?}, not an http(s) URL")))?;
        use_ring();
        let patience = stall_timeout()?;
        let http = reqwest::blocking::Client::builder()
            .user_agent(USER_AGENT)
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(patience)
            .redirect(Policy::none())
            .build()
            .map_err(|error| unavailable(format!("cannot set up TLS: {}", causes(&error))))?;
        Ok(Self {
            http,
            endpoint,
            token: setting("HF_TOKEN").or_else(saved_token),
            model: model.clone(),
            is_cached,
            file_names: OnceLock::new(),
            backoff: Backoff::default(),
        })
    }

    /// The commit that the model's revision names now, where it has the file `name`.
    pub(super) fn commit(&self, name: &str) -> Result<String, Failure> {
        let commit = self.backoff.run(|| {
            let answers = self.send(Method::HEAD, self.model.revision(), name, |request| request)?;
            let last = &answers[answers.len() - 1];
            header(&answers, "x-repo-commit").filter(|_| !is_refusal(last)).ok_or_else(|| self.refusal(last, name))
        })?;
        let commit = self.model.at(&commit).ok().as_ref().and_then(HubModel::commit).map(str::to_owned);
        commit.ok_or_else(|| unavailable("the hub's X-Repo-Commit is not a commit hash"))
    }

    /// Some mirrors give the same 404 for a file that is not there and for one that they failed to get. The commit's
    /// list of files tells them apart. With no list, only asking again can.
    fn check_404(&self, commit: &str, name: &str, count: u32) -> Result<(), Failed> {
        let (model, listed) = (&self.model, self.file_names(commit));
        let problem = match listed {
            [] if count > FEW_RETRIES => {
                tracing::warn!("going on as if {model} had no {name}: the hub answers 404, but does not say why");
                return Ok(());
            }
            [] => format!("the hub answered 404 for {name} of {model}, and did not say why"),
            _ if listed.iter().any(|it| it == name) => format!("{model} has {name}, but the hub answered 404 for it"),
            _ => return Ok(()),
        };
        Err(Retry::WithBackoff.on(unavailable(problem)))
    }

    /// The names of the revision's files. A mirror may have no such route, and give none.
    pub(super) fn file_names(&self, revision: &str) -> &[String] {
        self.file_names.get_or_init(|| {
            let route = ["api", "models"].into_iter().chain(self.model.id().split('/'));
            let mut request = self.http.get(self.url(route.chain(["revision", revision])));
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            let read = |answer: Response| serde_json::from_reader(BufReader::new(answer.take(MAX_LISTING.0))).ok();
            let listing: serde_json::Value =
                request.timeout(CONNECT_TIMEOUT).send().ok().and_then(read).unwrap_or_default();
            let files = listing["siblings"].as_array().into_iter().flatten();
            files.filter_map(|file| Some(file["rfilename"].as_str()?.to_owned())).collect()
        })
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    /// The file from byte `start` on, or all of it (status 200) from a server that ignores ranges.
    pub(super) fn open(&self, commit: &str, name: &str, start: u64) -> Result<Response, Failed> {
        let range = |request: RequestBuilder| match start {
            0 => request,
            _ => request.header(RANGE, format!("bytes={start}-")),
        };
        match self.send(Method::GET, commit, name, range)?.pop() {
            Some(answer) if answer.status().is_success() => Ok(answer),
            // The file was found a moment ago, so this is a mirror or a CDN in trouble, not a wrong name.
            Some(answer) if matches!((answer.status().as_u16(), error_code(&answer)), (401 | 403 | 404, None)) => {
                let retry = if answer.status() == StatusCode::NOT_FOUND { Retry::WithBackoff } else { Retry::Briefly };
                Err(retry.on(unavailable(format!("the download of {name} was refused with {}", answer.status()))))
            }
            Some(answer) => Err(self.refusal(&answer, name)),
            None => unreachable!("`send` returns at least one answer"),
        }
    }

    /// Returns every answer along the redirects, since the first ones carry the hub's own headers.
    /// The token goes to the hub alone, and only a download follows it elsewhere.
    fn send(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Vec<Response>, Failed> {
        let mut url = self.url(self.model.id().split('/').chain(["resolve", revision]).chain(name.split('/')));
        let mut answers = Vec::new();
        while answers.len() <= MAX_REDIRECTS {
            let mut request =
                adjust(self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity"));
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            let answer = request.send().map_err(|error| self.out_of_reach(&method, &url, error))?;
            let location = answer.headers().get("location").and_then(|location| url.join(location.to_str().ok()?).ok());
            let is_described = method == Method::HEAD && answer.headers().contains_key("x-linked-size");
            let next = location.filter(|_| answer.status().is_redirection() && !is_described);
            answers.push(answer);
            let Some(next) = next else { return Ok(answers) };
            url = next;
        }
        Err(unavailable(format!("the hub redirected {name} more than {MAX_REDIRECTS} times")).into())
    }

    /// A machine with a cached copy may have no network at all, and is not kept waiting for one.
    fn out_of_reach(&self, method: &Method, url: &Url, error: reqwest::Error) -> Failed {
        let retry = match (self.is_cached && method == Method::HEAD, error.is_timeout()) {
            (true, true) => Retry::Never,
            (true, false) | (false, true) => Retry::Briefly,
            (false, false) => Retry::WithBackoff,
        };
        let host = url.origin().ascii_serialization();
        retry.on(unavailable(format!("cannot reach {host}: {}", causes(&error.without_url()))))
    }

    fn refusal(&self, answer: &Response, name: &str) -> Failed {
        let (model, status) = (&self.model, answer.status());
        let token = match self.token {
            Some(_) => "check that HF_TOKEN has access to it",
            None => "set HF_TOKEN",
        };
        let code = error_code(answer);
        let (reason, problem) = match (code, status.as_u16()) {
            (Some("GatedRepo"), _) => (Reason::ModelAccessDenied, format!("is gated: accept its terms, and {token}")),
            (Some("RevisionNotFound"), _) => (Reason::ModelNotFound, "was not found: there is no such revision".into()),
            (Some("EntryNotFound"), _) => (Reason::InvalidModel, format!("has no {name}")),
            // The hub does not tell a private repository from one that is not there.
            (_, 401 | 403 | 404) => {
                let problem =
                    format!("was not found (HTTP {status}): check the name, or if it is private or gated, {token}");
                (Reason::ModelNotFound, problem)
            }
            (_, 200..=399) => (Reason::HubUnavailable, "came with no X-Repo-Commit: is HF_ENDPOINT a hub?".into()),
            _ => (Reason::HubUnavailable, format!("cannot be fetched: the hub answered {status} for {name}")),
        };
        let retry = match (code, status) {
            (None, StatusCode::NOT_FOUND) => Retry::Briefly,
            _ => Retry::for_answer(status, answer.headers(), Timestamp::now()),
        };
        retry.on(Failure::new(reason, format!("{model} {problem}")))
    }
}

impl Remote for Client {
    fn find(&self, commit: &str, name: &str) -> Result<Lookup, Failure> {
        let mut bare_404s = 0;
        self.backoff.run(|| {
            let answers = self.send(Method::HEAD, commit, name, |request| request)?;
            let last = &answers[answers.len() - 1];
            let is_of_commit = header(&answers, "x-repo-commit").is_some_and(|it| it.eq_ignore_ascii_case(commit));
            match (last.status(), error_code(last)) {
                (StatusCode::NOT_FOUND, Some("EntryNotFound")) if is_of_commit => Ok(Lookup::Absent),
                (StatusCode::NOT_FOUND, Some("EntryNotFound") | None) => {
                    bare_404s += 1;
                    self.check_404(commit, name, bare_404s).map(|()| Lookup::Unconfirmed)
                }
                _ if is_refusal(last) => Err(self.refusal(last, name)),
                _ => Ok(Lookup::Found(describe(&answers, name)?)),
            }
        })
    }

    fn peek(
        &self,
        commit: &str,
        file: &RemoteFile,
        read: &mut dyn FnMut(&mut dyn Read) -> io::Result<()>,
    ) -> Option<()> {
        let answer = self.send(Method::GET, commit, &file.name, |request| request.timeout(PEEK_WITHIN)).ok()?.pop();
        read(&mut answer.filter(|answer| answer.status().is_success())?).ok()
    }

    fn transfer(&self, commit: &str, file: &RemoteFile, partial: &Path, report: Report) -> Result<(), Failure> {
        transfer::complete(self, commit, file, partial, report)
    }
}

fn describe(answers: &[Response], name: &str) -> Result<RemoteFile, Failure> {
    let tag = |name| Some(header(answers, name)?.trim_start_matches("W/").trim_matches('"').to_owned());
    let is_file_name = |tag: &String| tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let etag = tag("x-linked-etag").or_else(|| tag("etag")).filter(|tag| !tag.is_empty() && is_file_name(tag));
    let size = header(answers, "x-linked-size").or_else(|| header(answers, "content-length"));
    let (Some(etag), Some(Ok(size))) = (etag, size.map(|size| size.parse().map(Bytes))) else {
        return Err(unavailable(format!("the hub gave no usable ETag and size for {name}")));
    };
    // A CDN's own ETag may look like a hash of the contents, and be none.
    let is_the_hubs =
        tag("x-linked-etag").is_some() || answers[answers.len() - 1].headers().contains_key("x-repo-commit");
    let checksum = Checksum::from_etag(&etag, size).filter(|_| is_the_hubs);
    Ok(RemoteFile { name: name.into(), etag, size, checksum })
}

fn error_code(answer: &Response) -> Option<&str> {
    answer.headers().get("x-error-code")?.to_str().ok()
}

fn is_refusal(answer: &Response) -> bool {
    answer.status().is_client_error() || answer.status().is_server_error()
}

/// The hub's own headers come from the first answer that has them; the others describe only the last.
fn header(answers: &[Response], name: &str) -> Option<String> {
    let answers = if name.starts_with("x-") { answers } else { &answers[answers.len() - 1..] };
    answers.iter().find_map(|answer| Some(answer.headers().get(name)?.to_str().ok()?.to_owned()))
}
