//! The ways that a request can carry an API key.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};

const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// The headers that can hold a key.
pub const KEY_HEADERS: [HeaderName; 2] = [AUTHORIZATION, X_API_KEY];

/// The keys in `Authorization: Bearer` and in `x-api-key`. Some clients fill both, one of them with a placeholder.
pub fn presented_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
    });
    let plain = headers.get(X_API_KEY).map(|value| value.as_bytes());
    bearer.into_iter().chain(plain).map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}
