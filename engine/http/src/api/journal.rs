//! How a replica lets the gateway resume its streams elsewhere, and tells it their usage.
//!
//! A stream's *journal* is a first line, which comes in a header, and then an entry for each token. Only a replica can
//! read them. Each entry comes in a record: a comment that closes the events of that token. The gateway passes those
//! events on once it has their record, so the journal always says exactly what the client has been sent.
//! To resume, it sends the request again with the journal after its body.

use std::fmt;

use http::{HeaderMap, HeaderName};

/// In a request, how many of the body's last bytes are a journal. In a response, the journal's first line.
pub const JOURNAL: HeaderName = HeaderName::from_static("x-plimsoll-journal");
/// The usage of a response that is not streamed, as a [`Record`].
pub const USAGE: HeaderName = HeaderName::from_static("x-plimsoll-usage");
/// The name of the request's API key.
pub const KEY_NAME: HeaderName = HeaderName::from_static("x-plimsoll-key-name");
/// The name of its adapter.
pub const ADAPTER_NAME: HeaderName = HeaderName::from_static("x-plimsoll-adapter");

/// Takes out those that are only between a gateway and a replica.
pub fn strip_journal_headers(headers: &mut HeaderMap) {
    for name in [JOURNAL, USAGE, KEY_NAME, ADAPTER_NAME] {
        headers.remove(name);
    }
}

/// What closes the events of one token, or of a stream's end.
#[derive(Debug, PartialEq, Eq)]
pub struct Record {
    /// The request's prompt, cached and output tokens so far.
    pub usage: [u64; 3],
    /// One line for the journal. The last record of a stream has none.
    pub entry: String,
}

impl Record {
    const MARK: char = '~';

    /// From the text of a comment, if that is one.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(text).ok()?.trim().strip_prefix(Self::MARK)?.splitn(4, ' ');
        let mut count = || words.next()?.parse().ok();
        Some(Self { usage: [count()?, count()?, count()?], entry: words.next().unwrap_or_default().into() })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [prompt, cached, output] = self.usage;
        write!(out, "{}{prompt} {cached} {output} {}", Self::MARK, self.entry)
    }
}
