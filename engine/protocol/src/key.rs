//! What lets the gateway tell a model's API key from a wrong one, without knowing the key.

use std::fmt;
use std::str::FromStr;

use argon2::{Algorithm, Argon2, Params, Version};

/// A scheme fixes its costs, so whoever can publish a verifier cannot choose how hard the gateway works.
const SCHEME: &str = "argon2id-19m-2";
const COSTS: Params = match Params::new(19 << 10, 2, 1, None) {
    Ok(costs) => costs,
    Err(_) => panic!("these are within Argon2's bounds"),
};
const DIGEST_BYTES: usize = 16;

/// A salted, slow and memory-hard hash of a key, written `SCHEME:SALT:DIGEST`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyVerifier {
    salt: String,
    digest: u128,
}

/// Why there is no verifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    /// There is nothing to hash.
    #[error("the API key is empty")]
    Empty,
    /// The salt is not one.
    #[error("a salt must be 8 to 64 letters, digits and hyphens")]
    Salt,
    /// The text is not a verifier that this release knows.
    #[error("it is not a verifier of the scheme {SCHEME}")]
    Unknown,
}

impl KeyVerifier {
    /// Hashes `key`, without the white space round it. This takes 19 MiB, and tens of milliseconds.
    pub fn new(key: &[u8], salt: &str) -> Result<Self, KeyError> {
        let (key, salt) = (key.trim_ascii(), checked(salt)?);
        if key.is_empty() {
            return Err(KeyError::Empty);
        }
        let mut digest = [0; DIGEST_BYTES];
        let hasher = Argon2::new(Algorithm::Argon2id, Version::V0x13, COSTS);
        hasher.hash_password_into(key, salt.as_bytes(), &mut digest).map_err(|_| KeyError::Salt)?;
        Ok(Self { salt, digest: u128::from_be_bytes(digest) })
    }

    /// Whether it was made from `key`. This costs as much as making it.
    pub fn accepts(&self, key: &[u8]) -> bool {
        Self::new(key, &self.salt).is_ok_and(|made| made.digest == self.digest)
    }
}

fn checked(salt: &str) -> Result<String, KeyError> {
    let is_sound = (8..=64).contains(&salt.len()) && salt.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    is_sound.then(|| salt.into()).ok_or(KeyError::Salt)
}

impl fmt::Display for KeyVerifier {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{SCHEME}:{}:{:032x}", self.salt, self.digest)
    }
}

impl FromStr for KeyVerifier {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        match text.trim().split(':').collect::<Vec<_>>()[..] {
            [SCHEME, salt, digest] if digest.len() == 2 * DIGEST_BYTES => {
                let digest = u128::from_str_radix(digest, 16).map_err(|_| KeyError::Unknown)?;
                Ok(Self { salt: checked(salt)?, digest })
            }
            _ => Err(KeyError::Unknown),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the reference implementation: `printf open-sesame | argon2 salt-of-the-sea -id -k 19456 -t 2 -l 16 -r`.
    const STORED: &str = "argon2id-19m-2:salt-of-the-sea:864cc566c84886760d0c745bdb6be020";

    #[test]
    fn a_stored_verifier_accepts_its_key_and_no_other() {
        assert_eq!(KeyVerifier::new(b"open-sesame\r\n", "salt-of-the-sea").unwrap().to_string(), STORED);
        let verifier: KeyVerifier = STORED.parse().unwrap();
        assert!(verifier.accepts(b"open-sesame"));
        assert!(!verifier.accepts(b"open-sesamE") && !verifier.accepts(b"") && !verifier.accepts(STORED.as_bytes()));
    }

    #[test]
    fn what_is_not_a_key_a_salt_or_a_verifier_is_refused() {
        assert_eq!(KeyVerifier::new(b" \n", "salt-of-the-sea"), Err(KeyError::Empty));
        assert_eq!(KeyVerifier::new(b"key", "with:colon"), Err(KeyError::Salt));
        for text in ["", &STORED.replace("19m", "4096m"), &STORED[..STORED.len() - 1], &format!("{STORED}:more")] {
            assert_eq!(text.parse::<KeyVerifier>(), Err(KeyError::Unknown), "{text}");
        }
    }
}
