//! Log probabilities in their three shapes. There can be a hundred thousand in one answer, so each is turned into text
//! only as it is written.

use std::collections::BTreeMap;

use plimsoll_protocol::{Scored, TokenId};
use plimsoll_text::Tokenizer;
use serde::{Serialize, Serializer};

use crate::dialect::common::json::Array;
use crate::text::Placed;

/// A token's text. One that is only part of a character is spelled out, so that no two look alike.
fn spell(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |text, byte| text + &format!("\\x{byte:02x}")),
    }
}

/// The alternatives by their text. As with OpenAI, the token itself is among them, however unlikely.
struct Alternatives<'a>(&'a Tokenizer, &'a Scored);

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(tokenizer, scored) = self;
        let mut entries: Vec<(String, f32)> = Vec::new();
        for (token, logprob) in scored.top.iter().copied().chain(scored.logprob.map(|logprob| (scored.token, logprob)))
        {
            let text = spell(&tokenizer.bytes_of(token));
            if entries.iter().all(|(seen, _)| *seen != text) {
                entries.push((text, logprob));
            }
        }
        serializer.collect_map(entries)
    }
}

/// Parallel arrays, for completions.
pub(super) fn columns<'a>(
    tokenizer: &'a Tokenizer,
    tokens: impl Iterator<Item = &'a Placed> + Clone,
) -> impl Serialize {
    #[derive(Serialize)]
    struct Columns<A, B, C, D> {
        tokens: A,
        token_logprobs: B,
        top_logprobs: C,
        text_offset: D,
    }
    let scores = tokens.clone().map(|placed| &placed.scored);
    Columns {
        tokens: Array(scores.clone().map(|scored| spell(&tokenizer.bytes_of(scored.token)))),
        token_logprobs: Array(scores.clone().map(|scored| scored.logprob)),
        top_logprobs: Array(scores.map(|scored| scored.logprob.map(|_| Alternatives(tokenizer, scored)))),
        text_offset: Array(tokens.map(|placed| placed.offset)),
    }
}

#[derive(Serialize)]
struct Entry {
    token: String,
    logprob: Option<f32>,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry>>,
}

/// An object a token, for chat.
pub(super) fn entries<'a>(tokenizer: &'a Tokenizer, tokens: &'a [Placed]) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct Entries<A> {
        content: A,
    }
    let entry = |token: TokenId, logprob, top_logprobs| {
        let bytes = tokenizer.bytes_of(token);
        Entry { token: spell(&bytes), logprob, bytes, top_logprobs }
    };
    let content = tokens.iter().map(move |Placed { scored, .. }| {
        let top = scored.top.iter().map(|&(token, logprob)| entry(token, Some(logprob), None)).collect();
        entry(scored.token, scored.logprob, Some(top))
    });
    Entries { content: Array(content) }
}

/// vLLM's `prompt_logprobs`: for each token, an object by id. The rank of a token is known only among the alternatives.
pub(super) fn ranked<'a>(tokenizer: &'a Tokenizer, tokens: &'a [Placed]) -> impl Serialize + 'a {
    #[derive(Serialize)]
    struct Ranked {
        logprob: f32,
        rank: Option<usize>,
        decoded_token: String,
    }
    let entry =
        |token, logprob, rank| (token, Ranked { logprob, rank, decoded_token: spell(&tokenizer.bytes_of(token)) });
    Array(tokens.iter().map(move |Placed { scored, .. }| {
        let mut entries = BTreeMap::from([entry(scored.token, scored.logprob?, None)]);
        entries.extend(scored.top.iter().zip(1..).map(|(&(token, logprob), rank)| entry(token, logprob, Some(rank))));
        Some(entries)
    }))
}
