//! The name of a model on a hub.

use std::fmt;
use std::str::FromStr;

/// `org/name` at a revision. Both are checked, so they are safe in a URL's path and in the cache's folders.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubModel {
    id: String,
    revision: String,
}

/// Why some text does not name a model on a hub.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{:?} is not a hub model: write {}", .0, advice(.0))]
pub struct ParseHubModelError(String);

/// The uri itself, if `text` is the address of a model's page.
fn advice(text: &str) -> String {
    let page = ["https://huggingface.co/", "https://hf.co/"].iter().find_map(|site| text.strip_prefix(site));
    let path = page.and_then(|page| page.split(['?', '#']).next()).unwrap_or_default();
    match Vec::from_iter(path.split('/'))[..] {
        [org, name, "tree", revision, ..] => format!("hf://{org}/{name}@{revision}"),
        [org, name, ..] => format!("hf://{org}/{name}"),
        _ => "hf://org/name or hf://org/name@revision, in letters, digits, '-', '_' and '.'".into(),
    }
}

impl HubModel {
    /// `org/name`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// A branch, a tag or a commit: `main` unless one was given.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// The revision, if it is a whole commit hash and so can never move.
    pub fn commit(&self) -> Option<&str> {
        let is_hash = self.revision.len() == 40 && self.revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then_some(&self.revision)
    }

    /// The same model at another revision.
    pub fn at(&self, revision: &str) -> Result<Self, ParseHubModelError> {
        format!("{}@{revision}", self.id).parse()
    }
}

impl FromStr for HubModel {
    type Err = ParseHubModelError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.strip_prefix("hf://").unwrap_or(text);
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_plain = |part: &str| {
            (1..=128).contains(&part.len())
                && !part.starts_with(['.', '-'])
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if id.split('/').count() != 2 || !id.split('/').chain(revision.split('/')).all(is_plain) {
            return Err(ParseHubModelError(text.into()));
        }
        Ok(Self { id: id.into(), revision: revision.into() })
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}@{}", self.id, self.revision)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scheme_and_the_revision_are_optional() {
        let model: HubModel = "org/Name-1.5".parse().unwrap();
        assert_eq!(model.to_string(), "hf://org/Name-1.5@main");
        assert_eq!(model.commit(), None);
        assert_eq!("hf://org/name@refs/pr/1".parse::<HubModel>().unwrap().revision(), "refs/pr/1");
        assert_eq!(model.at(&"a".repeat(40)).unwrap().commit(), Some("a".repeat(40).as_str()));
    }

    #[test]
    fn the_address_of_a_models_page_is_answered_with_its_uri() {
        let refusal =
            |page: &str| format!("https://huggingface.co/{page}").parse::<HubModel>().unwrap_err().to_string();
        assert!(
            refusal("a/b?x=1").ends_with("write hf://a/b") && refusal("a/b/tree/v2").ends_with("write hf://a/b@v2")
        );
    }

    #[test]
    fn names_that_would_leave_their_folder_or_url_are_refused() {
        for text in ["name", "a/b/c", "../b", "a/b@../c", "a/b@", "a/b?x=1", "a/b c", "/a", "s3://a/b", "-a/b"] {
            assert!(text.parse::<HubModel>().is_err(), "{text}");
        }
    }
}
