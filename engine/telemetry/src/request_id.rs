//! The name that one request has in every log.

use http::{HeaderMap, HeaderName, HeaderValue};

const HEADER: HeaderName = HeaderName::from_static("x-request-id");
const MAX_BYTES: usize = 128;

/// The value of `x-request-id`.
#[derive(Clone, Debug)]
pub struct RequestId(HeaderValue);

impl RequestId {
    /// The caller's own, if it is fit for a log. Otherwise a new one.
    pub fn of(headers: &HeaderMap) -> Self {
        let is_fit =
            |id: &&HeaderValue| (1..=MAX_BYTES).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic);
        let new = || HeaderValue::try_from(format!("{:032x}", fastrand::u128(..))).expect("hex digits suit a header");
        Self(headers.get(HEADER).filter(is_fit).cloned().unwrap_or_else(new))
    }

    /// Puts it on a request or a response.
    pub fn mark(&self, headers: &mut HeaderMap) {
        headers.insert(HEADER, self.0.clone());
    }

    /// Its text.
    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_callers_id_is_kept_only_if_it_is_fit_for_a_log() {
        let sent = |given: &str| HeaderMap::from_iter([(HEADER, HeaderValue::from_bytes(given.as_bytes()).unwrap())]);
        let id_for = |given: &str| RequestId::of(&sent(given));
        assert_eq!(id_for("trace-7/a").as_str(), "trace-7/a");
        for unfit in ["", "a status=200", "tab\there", "é", &"x".repeat(MAX_BYTES + 1)] {
            let id = id_for(unfit);
            assert!(id.as_str().len() == 32 && id.as_str().bytes().all(|it| it.is_ascii_hexdigit()), "{id:?}");
        }
        assert_ne!(id_for("").as_str(), id_for("").as_str());
    }
}
