//! Times one request.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::Progress;
use crate::{Endpoint, Error};

/// A request that succeeded.
#[derive(Default)]
pub(super) struct Timed {
    /// When each chunk of output came, from the request's start. There is at least one.
    pub chunks: Vec<Duration>,
    /// These are the server's own counts, if it gives any.
    pub prompt_tokens: Option<usize>,
    pub cached_tokens: Option<usize>,
    pub output_tokens: Option<usize>,
}

pub(super) async fn time(
    endpoint: &Endpoint,
    prompt: Value,
    max_tokens: usize,
    since: Instant,
    on_progress: &dyn Fn(Progress),
) -> Result<Timed, Error> {
    let body = json!({
        "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
        "stream_options": {"include_usage": true},
    });
    let (mut events, mut timed) = (endpoint.stream("/v1/completions", body).await?, Timed::default());
    while let Some(chunk) = events.next().await? {
        if chunk["choices"][0]["text"].is_string() && timed.chunks.len() < max_tokens {
            timed.chunks.push(since.elapsed());
            on_progress(Progress::Chunk);
        }
        for (count, path) in [
            (&mut timed.prompt_tokens, "/usage/prompt_tokens"),
            (&mut timed.cached_tokens, "/usage/prompt_tokens_details/cached_tokens"),
            (&mut timed.output_tokens, "/usage/completion_tokens"),
        ] {
            let given = chunk.pointer(path).and_then(Value::as_u64).and_then(|given| u32::try_from(given).ok());
            *count = given.map(|given| given as usize).or(*count);
        }
    }
    // Some servers give the finish reason in a chunk of its own, after the last token.
    timed.chunks.truncate(timed.output().max(1));
    if timed.chunks.is_empty() { Err(Error::Broken("it had no output".into())) } else { Ok(timed) }
}

impl Timed {
    pub(super) fn output(&self) -> usize {
        self.output_tokens.unwrap_or(self.chunks.len())
    }
}
