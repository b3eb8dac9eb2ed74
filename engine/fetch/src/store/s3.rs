//! A prefix in an S3 bucket. Its endpoint and credentials come from the `AWS_` variables.

use std::io;
use std::ops::Range;

use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, Error, GetOptions, ObjectMeta, ObjectStore, RetryConfig};
use plimsoll_plan::Bytes;
use plimsoll_protocol::{Failure, Reason, StoreModel};
use tokio::runtime::Runtime;

use super::{Body, Contents, Object, Store, is_read, unavailable};
use crate::cache::setting;
use crate::checksum::short_digest;
use crate::network::{CONNECT_TIMEOUT, STALL_TIMEOUT, USER_AGENT, causes};
use crate::retry::{Failed, Retry};

const MAX_OBJECTS: usize = 20_000;

pub(super) struct Bucket<'a> {
    model: &'a StoreModel,
    prefix: Path,
    client: AmazonS3,
    runtime: Runtime,
}

/// If it is not Amazon's own. It has no password, since it is logged.
pub(super) fn endpoint() -> Option<String> {
    ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(setting).map(|text| {
        match text.split_once("://").zip(text.rsplit_once('@')) {
            Some(((scheme, _), (_, host))) => format!("{scheme}://{host}"),
            None => text,
        }
    })
}

impl<'a> Bucket<'a> {
    pub(super) fn new(model: &'a StoreModel, bucket: &str, prefix: &str, runtime: Runtime) -> Result<Self, Failure> {
        let mut builder = AmazonS3Builder::new();
        // Not `from_env`, which would keep the newline that a Secret made from a file ends in.
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if let (true, Ok(key), Some(value)) =
                (name.starts_with("AWS_"), name.to_lowercase().parse(), setting(&name))
            {
                builder = builder.with_config(key, value);
            }
        }
        for (key, value) in [
            (ClientConfigKey::ConnectTimeout, format!("{}s", CONNECT_TIMEOUT.as_secs())),
            (ClientConfigKey::ReadTimeout, format!("{}s", STALL_TIMEOUT.as_secs())),
            (ClientConfigKey::Timeout, "1h".into()),
            (ClientConfigKey::UserAgent, USER_AGENT.into()),
        ] {
            builder = builder.with_config(AmazonS3ConfigKey::Client(key), value);
        }
        if let Some(endpoint) = endpoint() {
            let url = reqwest::Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let url = url.ok_or_else(|| unavailable(format!("the S3 endpoint is {endpoint:?}, not an http(s) URL")))?;
            builder = builder.with_allow_http(url.scheme() == "http").with_config(AmazonS3ConfigKey::S3Endpoint, url);
        }
        // Retries are ours, so that they are the same for every source.
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let client = builder.with_bucket_name(bucket).with_retry(once).build().map_err(|error| {
            Failure::new(Reason::ModelAccessDenied, format!("the AWS_ variables for {model} are not usable: {error}"))
        })?;
        let prefix = Path::parse(prefix).map_err(|error| Failure::new(Reason::ModelNotFound, error))?;
        Ok(Self { model, prefix, client, runtime })
    }

    /// `what` is a file's name, or "the list of files".
    fn refusal(&self, what: &str, error: Error) -> Failed {
        let (model, words) = (self.model.unpinned(), causes(&error));
        // The body of an error is XML, whose code is the part to search for.
        let code = words.split_once("<Code>").and_then(|(_, rest)| Some(rest.split_once("</Code>")?.0));
        let (reason, problem) = match (&error, code) {
            (Error::PermissionDenied { .. } | Error::Unauthenticated { .. }, _)
            | (_, Some("ExpiredToken" | "InvalidToken" | "AuthorizationHeaderMalformed" | "AccessDenied")) => {
                let code = code.unwrap_or("AccessDenied");
                (Reason::ModelAccessDenied, format!("access to {what} of {model} was denied ({code})"))
            }
            (Error::InvalidPath { source }, _) => {
                (Reason::InvalidModel, format!("{model} cannot be listed until this key is renamed: {source}"))
            }
            (_, Some("NoSuchBucket")) => (Reason::ModelNotFound, format!("{model} was not found: no such bucket")),
            (Error::Precondition { .. } | Error::NotFound { .. }, _) => {
                return Retry::Never.on(unavailable(format!("{what} of {model} changed or went during the download")));
            }
            _ => return Retry::WithBackoff.on(unavailable(format!("cannot fetch {what} of {model}: {words}"))),
        };
        Failure::new(reason, problem).into()
    }

    fn name(&self, object: &ObjectMeta) -> String {
        object.location.as_ref()[self.prefix.as_ref().len()..].trim_start_matches('/').into()
    }
}

impl Store for Bucket<'_> {
    fn list(&self) -> Result<Contents, Failed> {
        let listing = self.client.list(Some(&self.prefix)).take(MAX_OBJECTS + 1).try_collect::<Vec<_>>();
        let mut objects = self.runtime.block_on(listing).map_err(|error| self.refusal("the list of files", error))?;
        let (model, refuse) =
            (self.model.unpinned(), |reason, problem: String| Err(Failure::new(reason, problem).into()));
        match objects.len() {
            0 => {
                return refuse(Reason::ModelNotFound, format!("{model} was not found: no object is under that prefix"));
            }
            1..=MAX_OBJECTS => objects.sort_by(|a, b| a.location.cmp(&b.location)),
            _ => {
                return refuse(Reason::InvalidModel, format!("{model} has over {MAX_OBJECTS} objects: name one model"));
            }
        }
        let (read, others): (Vec<_>, Vec<_>) = objects.iter().partition(|it| is_read(&self.name(it)));
        let files = Vec::from_iter(read.iter().map(|object| {
            let (name, version) = (self.name(object), object.e_tag.clone().unwrap_or_default());
            let identity = object.e_tag.as_ref().map_or(object.last_modified.to_string(), |it| it.replace('"', ""));
            let blob = short_digest(&format!("{name} {identity} {}", object.size));
            Object { name, version, blob, size: Bytes(object.size) }
        }));
        let digest = short_digest(&String::from_iter(files.iter().map(|file| file.blob.as_str())));
        if let Some(pinned) = self.model.digest().filter(|pinned| *pinned != digest) {
            let newest = read.iter().max_by_key(|it| it.last_modified);
            let newest =
                newest.map(|it| format!(" The last to be written was {}, at {}", self.name(it), it.last_modified));
            let found = format!("the files in {model} have the fingerprint {digest}, but {pinned} is pinned.");
            return refuse(Reason::ModelChanged, found + &newest.unwrap_or_default());
        }
        let other_names = others.into_iter().map(|it| self.name(it)).collect();
        Ok(Contents { digest, files, archives: Vec::new(), other_names })
    }

    fn open(&self, object: &Object, range: Range<u64>) -> Result<(Body, u64), Failed> {
        let if_match = Some(object.version.clone()).filter(|etag| !etag.is_empty());
        let options = GetOptions { if_match, range: Some(range.into()), ..GetOptions::default() };
        let refusal = |error| self.refusal(&object.name, error);
        let path = Path::parse(format!("{}/{}", self.prefix, object.name)).map_err(|error| refusal(error.into()))?;
        let answer = self.runtime.block_on(self.client.get_opts(&path, options)).map_err(refusal)?;
        let start = answer.range.start;
        Ok((answer.into_stream().map_err(io::Error::other).boxed(), start))
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }
}
