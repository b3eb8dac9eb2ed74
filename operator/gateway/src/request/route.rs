//! What a path means.

use crate::error::Error;

/// The routes whose body names its model.
const BY_NAME: [&str; 9] = [
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
];

/// A namespace of `None` is the gateway's root.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route<'a> {
    /// `/health`, or `/`, which Google's load balancer checks: whether the gateway itself takes requests.
    Health,
    /// `[/NAMESPACE]/v1/models[/NAME]`
    List { namespace: Option<&'a str>, name: Option<&'a str> },
    /// `[/NAMESPACE]/v1/...`, for the model that the body names.
    ByName { namespace: Option<&'a str>, rest: &'a str },
    /// `/NAMESPACE/NAME[/...]`
    ByPath { namespace: &'a str, name: &'a str, rest: &'a str },
}

impl<'a> Route<'a> {
    /// The routes under `/v1` are matched whole, so a namespace or a model may itself be called `v1`.
    pub fn parse(path: &'a str) -> Result<Self, Error> {
        if matches!(path, "/health" | "/") {
            return Ok(Self::Health);
        }
        if let Some(route) = Self::shared(None, path) {
            return Ok(route);
        }
        let unknown = || Error::unknown_route(path);
        let (namespace, path) = segment(path).ok_or_else(unknown)?;
        if let Some(route) = Self::shared(Some(namespace), path) {
            return Ok(route);
        }
        let (name, rest) = segment(path).ok_or_else(unknown)?;
        Ok(Self::ByPath { namespace, name, rest: if rest.is_empty() { "/" } else { rest } })
    }

    /// The routes that all the models of a namespace share.
    pub fn shared(namespace: Option<&'a str>, path: &'a str) -> Option<Self> {
        match path {
            _ if BY_NAME.contains(&path) => Some(Self::ByName { namespace, rest: path }),
            "/v1/models" => Some(Self::List { namespace, name: None }),
            _ => Some(Self::List { namespace, name: Some(path.strip_prefix("/v1/models/")?) }),
        }
    }
}

fn segment(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/')?;
    Some(path.split_at(path.find('/').unwrap_or(path.len()))).filter(|(first, _)| !first.is_empty())
}

/// Whether a segment reads as an API's version, such as `v1` or `v1beta`.
pub(crate) fn is_version(segment: &str) -> bool {
    let number = segment.trim_end_matches("alpha").trim_end_matches("beta").strip_prefix('v');
    number.is_some_and(|number| number.parse::<u8>().is_ok())
}

/// Whether a request is worth a replica's start. Clients ask these questions first; a crawler or a scraper asks others.
pub(crate) fn may_wait(method: &http::Method, rest: &str) -> bool {
    method == http::Method::POST || method == http::Method::GET && (rest == "/info" || rest.ends_with("_info"))
}

#[cfg(test)]
mod tests {
    use super::Route::*;
    use super::*;

    #[test]
    fn each_path_has_one_meaning() {
        let by_path = |namespace, name, rest| ByPath { namespace, name, rest };
        for (path, route) in [
            ("/", Health),
            ("/v1/completions", ByName { namespace: None, rest: "/v1/completions" }),
            ("/team/v1/chat/completions", ByName { namespace: Some("team"), rest: "/v1/chat/completions" }),
            ("/v1/messages/count_tokens", ByName { namespace: None, rest: "/v1/messages/count_tokens" }),
            ("/team/v1/responses", ByName { namespace: Some("team"), rest: "/v1/responses" }),
            ("/v1/models", List { namespace: None, name: None }),
            ("/team/v1/models/org/name", List { namespace: Some("team"), name: Some("org/name") }),
            ("/team/chat", by_path("team", "chat", "/")),
            ("/team/chat/v1/models", by_path("team", "chat", "/v1/models")),
            ("/team/v1/v1/completions", by_path("team", "v1", "/v1/completions")),
            ("/v1/chat/generate", by_path("v1", "chat", "/generate")),
            ("/team/chat/../../other/chat", by_path("team", "chat", "/../../other/chat")),
        ] {
            assert_eq!(Route::parse(path), Ok(route), "{path}");
        }
        for path in ["*", "/team", "/team/", "//team/chat", "/team//chat"] {
            assert_eq!(Route::parse(path), Err(Error::unknown_route(path)), "{path}");
        }
    }
}
