//! The name of a model in a bucket or a registry.

use std::fmt;
use std::str::FromStr;

/// `s3://bucket/prefix[@DIGEST]` or `oci://registry/repository[:tag][@sha256:DIGEST]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreModel {
    /// Where it is.
    pub place: Place,
    digest: Option<String>,
}

/// Where a [`StoreModel`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are the stores' own terms")]
pub enum Place {
    /// The prefix has no `/` at either end, and may be empty.
    S3 {
        bucket: String,
        prefix: String,
    },
    Oci {
        registry: String,
        repository: String,
        tag: Option<String>,
    },
}

impl StoreModel {
    /// What it is pinned to: the digest of an image's manifest, or that of the objects' names, ETags and sizes.
    pub fn digest(&self) -> Option<&str> {
        self.digest.as_deref()
    }

    /// The same, pinned to `digest`, if that has the form that its store gives.
    pub fn at(&self, digest: &str) -> Option<Self> {
        let (scheme, digits) = if matches!(self.place, Place::S3 { .. }) { ("", 32) } else { ("sha256:", 64) };
        let is_digest = digest.strip_prefix(scheme).is_some_and(|hex| is_hex(hex, digits));
        is_digest.then(|| Self { digest: Some(digest.into()), ..self.clone() })
    }

    /// The same, whatever it holds now.
    pub fn unpinned(&self) -> Self {
        Self { digest: None, ..self.clone() }
    }

    fn in_bucket(path: &str) -> Option<Self> {
        // A key may have an `@` of its own.
        let (path, digest) = match path.rsplit_once('@') {
            Some((path, digest)) if is_hex(digest, 32) => (path, Some(digest.into())),
            _ => (path, None),
        };
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        let prefix = prefix.strip_suffix('/').unwrap_or(prefix);
        let is_folder = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(char::is_control);
        let place = Place::S3 { bucket: bucket.into(), prefix: prefix.into() };
        let is_sound = is_word(bucket, "-_.") && (prefix.is_empty() || prefix.split('/').all(is_folder));
        is_sound.then_some(Self { place, digest })
    }

    fn in_registry(reference: &str) -> Option<Self> {
        let (name, digest) = split_off(reference, '@');
        let (registry, path) = name.split_once('/')?;
        let ((host, port), (repository, tag)) = (split_off(registry, ':'), split_off(path, ':'));
        // `org/name` means Docker Hub to Docker, and would be asked of a host `org` here.
        let is_host = is_word(host, "-.") && (host.contains('.') || port.is_some() || host == "localhost");
        let is_sound = is_host
            && port.is_none_or(|port| port.parse::<u16>().is_ok())
            && repository.split('/').all(|part| is_word(part, "-_.") && part == part.to_ascii_lowercase())
            && tag.is_none_or(|tag| is_word(tag.trim_start_matches('_'), "-_."));
        let place = Place::Oci { registry: registry.into(), repository: repository.into(), tag: tag.map(Into::into) };
        let model = is_sound.then_some(Self { place, digest: None })?;
        digest.map_or(Some(model.clone()), |digest| model.at(digest))
    }
}

fn split_off(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn is_word(text: &str, marks: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_alphanumeric();
    text.len() <= 255 && text.starts_with(is_plain) && text.chars().all(|it| is_plain(it) || marks.contains(it))
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl FromStr for StoreModel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, form) = match text.strip_prefix("s3://") {
            Some(path) => (Self::in_bucket(path), "s3://bucket/prefix, with no empty, '.' or '..' part"),
            None => (
                text.strip_prefix("oci://").and_then(Self::in_registry),
                "oci://registry/repository:tag or oci://registry/repository@sha256:DIGEST, with the registry's host \
                 (docker.io for Docker Hub) and a lower-case repository",
            ),
        };
        model.ok_or_else(|| format!("{text:?} is not a model in a store: write {form}"))
    }
}

impl fmt::Display for StoreModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Place::Oci { registry, repository, tag: None } => write!(f, "oci://{registry}/{repository}"),
            Place::Oci { registry, repository, tag: Some(tag) } => write!(f, "oci://{registry}/{repository}:{tag}"),
        }?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pinned_uri_reads_back_as_it_was() {
        let (listing, manifest) = ("0a".repeat(16), format!("sha256:{}", "0a".repeat(32)));
        for (uri, digest, other) in [
            ("s3://bucket", &listing, &manifest),
            ("s3://bucket/team a/me@v2/", &listing, &manifest),
            ("oci://localhost:5000/team/model", &manifest, &listing),
            ("oci://ghcr.io/team/model:V1.0", &manifest, &listing),
        ] {
            let model: StoreModel = uri.parse().unwrap();
            let pinned = model.at(digest).unwrap();
            assert_eq!((model.digest(), model.at(other)), (None, None));
            assert_eq!(pinned.to_string().parse(), Ok(pinned.clone()));
            assert_eq!(pinned.unpinned().to_string().trim_end_matches('/'), uri.trim_end_matches('/'));
        }
    }

    #[test]
    fn names_that_would_leave_their_url_are_refused() {
        let buckets = ["s3://", "s3:///a", "s3://b/../c", "s3://b//c", "s3://b?x/c", "s3://b/c\n"];
        let images = ["oci://org/name", "oci://a.io", "oci://a.io/../b", "oci://a.io/B", "oci://u:p@a.io/b"];
        for text in [&buckets[..], &images, &["oci://a.io/b:", "oci://a.io/b@v1", "oci://a.io:x/b"]].concat() {
            assert!(text.parse::<StoreModel>().is_err(), "{text}");
        }
    }
}
