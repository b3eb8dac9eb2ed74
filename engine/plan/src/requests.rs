//! The memory that requests may take outside the back end, most of it in the sidecar.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Limits, Processor, Tokens};

/// Bounds on open requests. The sidecar draws on them, and the worker checks its own share again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestBudget {
    /// Requests that may be open at once, running or waiting.
    pub max_open: usize,
    /// The largest request body.
    pub max_body_bytes: Bytes,
    /// For bodies being read, and prompts that wait.
    pub queue_bytes: Bytes,
    /// For parsing, templates and tokenizing.
    pub text_bytes: Bytes,
    /// For the requests that the worker holds, and their output until the client has read it.
    pub output_bytes: Bytes,
}

impl RequestBudget {
    /// What each token of a request, prompt or output, takes from `output_bytes`.
    pub const OUTPUT_PER_TOKEN: Bytes = Bytes(64);
    /// What each log probability takes from `output_bytes`, the alternatives' too.
    pub const OUTPUT_PER_LOGPROB: Bytes = Bytes(160);
    /// What each value of a pooled vector takes from `output_bytes`: itself, and its digits.
    pub const OUTPUT_PER_VALUE: Bytes = Bytes(20);
    /// The most texts in a request to embed or rerank, as in OpenAI's API.
    pub const MAX_INPUTS: usize = 2048;
    /// What tokenizing takes from `text_bytes` for each token that it makes.
    pub const TEXT_PER_TOKEN: Bytes = Bytes(512);
    /// What tokenizing takes from `text_bytes` for each byte that it reads.
    pub const TEXT_PER_BYTE: Bytes = Bytes(64);
    /// What parsing a body takes from `text_bytes`, as a multiple of its size.
    pub const PARSE_FACTOR: usize = 8;
    const PER_CONNECTION: Bytes = Bytes::kib(32);

    /// The budget for `limits`, and for vectors of so many `pooled` values if the model gives any.
    /// Where memory is short, `thrift` divides the parts that can give way.
    pub(crate) fn new(limits: &Limits, processor: Processor, pooled: Option<usize>, thrift: usize) -> Self {
        let part = |mib: u64| Bytes(Bytes::mib(mib).0 / thrift as u64);
        let context = limits.max_context.0;
        let max_body_bytes = part(if pooled.is_some() { 8 } else { 2 }).max(Bytes(16) * context);
        let full_prompt = (Self::TEXT_PER_TOKEN + Self::TEXT_PER_BYTE * 8) * context;
        let output = match processor {
            Processor::Cpu => part(32),
            Processor::Gpu => part(256),
        };
        // The largest request's vectors, beside its tokens and the documents that a reranker gives back.
        let vectors =
            pooled.map(|width| Self::OUTPUT_PER_VALUE * width * (Self::MAX_INPUTS / thrift) + max_body_bytes * 3);
        let output = output.max(vectors.unwrap_or_default());
        Self {
            max_open: limits.max_sequences + 1024 / thrift,
            max_body_bytes,
            queue_bytes: part(32).max(max_body_bytes * 2),
            text_bytes: (part(16) + full_prompt).max(max_body_bytes * Self::PARSE_FACTOR),
            output_bytes: output.max(Self::OUTPUT_PER_TOKEN * context * 2),
        }
    }

    /// Connections that may be open at once: more than the requests, so that there is room to say 429.
    pub fn max_connections(&self) -> usize {
        self.max_open + self.max_open / 4
    }

    /// For answers with no `max_tokens`, as they grow past their first share of `output_bytes`.
    pub fn growth_bytes(&self) -> Bytes {
        Bytes(self.output_bytes.0 / 2)
    }

    /// The most tokens, prompt and output so far, that the requests in the worker may have when it takes another.
    pub fn max_open_tokens(&self) -> Tokens {
        Tokens((self.output_bytes + self.growth_bytes()).as_usize() / Self::OUTPUT_PER_TOKEN.as_usize())
    }

    /// All but [`Self::growth_bytes`], which only a model that generates draws on.
    pub(crate) fn total(&self) -> Bytes {
        Self::PER_CONNECTION * self.max_connections() + self.queue_bytes + self.text_bytes + self.output_bytes
    }
}
