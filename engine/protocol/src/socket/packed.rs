//! Token ids as four bytes each. Postcard's own integers vary in length, and are read a byte at a time.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

use crate::TokenId;

pub(crate) fn serialize<S: Serializer>(tokens: &[TokenId], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes())).as_flattened())
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<TokenId>, D::Error> {
    match <&[u8]>::deserialize(deserializer)?.as_chunks() {
        (tokens, []) => Ok(tokens.iter().copied().map(TokenId::from_le_bytes).collect()),
        _ => Err(D::Error::custom("a token id is cut short")),
    }
}
