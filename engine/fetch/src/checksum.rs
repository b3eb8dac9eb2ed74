//! Checks a file against its ETag, which on the hub and in a registry is a hash of its contents.

use plimsoll_plan::Bytes;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};

#[derive(Clone)]
pub(crate) struct Checksum {
    pub algorithm: &'static str,
    expected: String,
    /// One of them must come to `expected`.
    hashers: Vec<Context>,
}

impl Checksum {
    /// An LFS file has its SHA-256, and any other its Git blob id. A mirror may give a plain SHA-1, or no hash at all.
    pub(crate) fn from_etag(etag: &str, size: Bytes) -> Option<Self> {
        let (algorithm, hashers) = match etag.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(etag.len())? {
            64 => ("SHA-256", vec![Context::new(&SHA256)]),
            40 => {
                let mut blob = Context::new(&SHA1);
                blob.update(format!("blob {}\0", size.0).as_bytes());
                ("SHA-1", vec![blob, Context::new(&SHA1)])
            }
            _ => return None,
        };
        Some(Self { algorithm, expected: etag.to_ascii_lowercase(), hashers })
    }

    pub(crate) fn update(&mut self, bytes: &[u8]) {
        self.hashers.iter_mut().for_each(|hasher| hasher.update(bytes));
    }

    pub(crate) fn matches(&self) -> bool {
        self.hashers.iter().any(|hasher| hex(hasher.clone().finish().as_ref()) == self.expected)
    }
}

/// 32 hexadecimal digits that stand for `text`.
pub(crate) fn short_digest(text: &str) -> String {
    hex(&digest(&SHA256, text.as_bytes()).as_ref()[..16])
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_hash_tells_the_file_from_another_of_its_length() {
        // From `git hash-object`, `sha1sum` and `sha256sum`.
        for etag in [
            "b45ef6fec89518d314f546fd6c3025367b721684",
            "0A0A9F2A6772942557AB5355D76AF442F8F65E01",
            "dffd6021bb2bd5b0af676290809ec3a53191dd81c7f70a4b28688a362182986f",
        ] {
            let matches = |rest: &str| {
                let mut checksum = Checksum::from_etag(etag, Bytes(13)).unwrap();
                ["Hello, ", rest].iter().for_each(|part| checksum.update(part.as_bytes()));
                checksum.matches()
            };
            assert!(matches("World!") && !matches("world!"), "{etag}");
        }
    }

    #[test]
    fn an_etag_of_another_form_is_no_hash() {
        for etag in ["5f3a-1c", &"a".repeat(32), &"z".repeat(40)] {
            assert!(Checksum::from_etag(etag, Bytes(1)).is_none(), "{etag}");
        }
    }
}
