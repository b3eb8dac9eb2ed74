//! A request in token ids, and what comes of it.

use std::path::PathBuf;
use std::sync::Arc;

use plimsoll_plan::{Bytes, Limits, MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, RequestBudget, Tokens};
use serde::{Deserialize, Serialize};

use crate::{Constraint, Sampling};

/// An index into the vocabulary.
pub type TokenId = u32;

/// Names a request between one sidecar and its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

impl RequestId {
    /// The worker's own first request. The sidecar's ids follow it, each greater than the last.
    pub const WARM_UP: Self = Self(0);
}

/// Requests share the prefix cache only within one scope. It is a digest, whose meaning only the sidecar knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CacheScope(pub [u8; 32]);

/// Stands for an API key. The default is for an API that has one key or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct KeyId(pub u64);

/// Whose work a generation is. The worker is shared fairly among keys, and among the requests of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    /// The key.
    pub key: KeyId,
    /// The client's request, whose choices all have the same number.
    pub request: u64,
}

/// A LoRA adapter. Each request carries all of this, so a worker needs no other word of it, after a restart or an edit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    /// What its files must be. Adapters that have the same are one.
    pub fingerprint: String,
    /// Where they are.
    pub folder: PathBuf,
    /// How many slots it takes.
    pub slots: usize,
}

/// A request, as the worker sees it. To a model that pools, it is a prompt and a `max_tokens` of 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// The tokens to continue.
    #[serde(with = "crate::socket::packed")]
    pub prompt: Vec<TokenId>,
    /// What an earlier worker generated, if the request is being resumed. It counts towards `max_tokens`, and is not
    /// reported again.
    #[serde(with = "crate::socket::packed")]
    pub resumed: Vec<TokenId>,
    /// The most tokens to generate. It may be 0, to score the prompt.
    pub max_tokens: Tokens,
    /// How to choose them.
    pub sampling: Sampling,
    /// Tokens that end the output, as its last token.
    pub stop_tokens: Vec<TokenId>,
    /// How many alternatives to give with each log probability, or `None` for no log probabilities.
    pub logprobs: Option<usize>,
    /// Whether to score each token of the prompt after the first.
    pub score_prompt: bool,
    /// What to add to the logits of some tokens, after the penalties.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// No stop token is sampled until the output has this many tokens, unless the constraint allows nothing else.
    pub min_tokens: Tokens,
    /// The form that the output must have. A stop token is sampled only where the output has it.
    pub constraint: Option<Constraint>,
    /// Where a pair's second text starts in the prompt, for an encoder's token types.
    pub second_text: Option<usize>,
    /// What it runs with, if not the base model.
    pub adapter: Option<Arc<Adapter>>,
    /// Whose cached blocks it may reuse, and who may reuse its own.
    pub cache_scope: CacheScope,
    /// Whose share it runs in.
    pub owner: Owner,
    /// The id that it was first submitted with. One that is resumed keeps its place in line by this.
    pub first_id: Option<RequestId>,
}

impl Generation {
    /// The most stop tokens in one request.
    pub const MAX_STOP_TOKENS: usize = MAX_STOP_TOKENS;

    /// A greedy request that stops only at `max_tokens`.
    pub fn greedy(prompt: Vec<TokenId>, max_tokens: Tokens) -> Self {
        Self {
            prompt,
            resumed: Vec::new(),
            max_tokens,
            sampling: Sampling::GREEDY,
            stop_tokens: Vec::new(),
            logprobs: None,
            score_prompt: false,
            logit_bias: Vec::new(),
            min_tokens: Tokens(0),
            constraint: None,
            second_text: None,
            adapter: None,
            cache_scope: CacheScope::default(),
            owner: Owner::default(),
            first_id: None,
        }
    }

    /// The tokens that it has so far.
    pub fn size(&self) -> Tokens {
        Tokens(self.prompt.len() + self.resumed.len())
    }

    /// Its biases and its constraint, as the number of tokens that would take as much of the worker's memory.
    pub fn logits_processor_tokens(&self) -> Tokens {
        let bytes = size_of_val(&self.logit_bias[..]) + self.constraint.as_ref().map_or(0, Constraint::size);
        Tokens(bytes.div_ceil(2 * size_of::<TokenId>()))
    }

    /// What its biases and its constraint take from the budget's `output_bytes`.
    pub fn logits_processor_bytes(&self) -> Bytes {
        RequestBudget::OUTPUT_PER_TOKEN * self.logits_processor_tokens().0
    }

    /// The most tokens that the request can come to.
    pub fn longest(&self) -> Tokens {
        Tokens(self.prompt.len().saturating_add(self.max_tokens.0))
    }

    /// Refuses what can never be served. The sidecar calls this to answer at once, and the worker to protect itself.
    pub fn check(&self, limits: &Limits, vocab: usize) -> Result<(), Refusal> {
        if self.prompt.is_empty() {
            return Err(Refusal::invalid("prompt", "the prompt is empty: give at least one token".into()));
        }
        if self.longest() > limits.max_context {
            let (prompt, max_tokens) = (Tokens(self.prompt.len()), self.max_tokens);
            return Err(Refusal::TooLong { prompt, max_tokens, max_context: limits.max_context });
        }
        if !self.resumed.is_empty() && (self.score_prompt || Tokens(self.resumed.len()) >= self.max_tokens) {
            return Err(Refusal::invalid("resumed", "only unfinished output can be resumed".into()));
        }
        if self.min_tokens > self.max_tokens {
            let message = format!("min_tokens is {}, but max_tokens is only {}", self.min_tokens.0, self.max_tokens.0);
            return Err(Refusal::invalid("min_tokens", message));
        }
        if let Some(adapter) = self.adapter.as_ref().filter(|it| !(1..=limits.adapter_slots).contains(&it.slots)) {
            let message = format!("the adapter takes {} slots, but there are {}", adapter.slots, limits.adapter_slots);
            return Err(Refusal::invalid("model", message));
        }
        let biased = self.biased_tokens()?;
        for (name, tokens) in [
            ("prompt", &self.prompt),
            ("resumed", &self.resumed),
            ("stop_token_ids", &self.stop_tokens),
            ("logit_bias", &biased),
        ] {
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
                let message = format!("{name} has the token id {token}, but the model's ids are below {vocab}");
                return Err(Refusal::invalid(name, message));
            }
        }
        for (name, given, most) in [
            ("stop_token_ids", self.stop_tokens.len(), Self::MAX_STOP_TOKENS),
            ("logprobs", self.logprobs.unwrap_or(0), MAX_TOP_LOGPROBS),
        ] {
            if given > most {
                return Err(Refusal::invalid(name, format!("{given} {name} were asked for, but the limit is {most}")));
            }
        }
        self.constraint.as_ref().map_or(Ok(()), Constraint::check)?;
        self.sampling.check()
    }

    /// The tokens of `logit_bias`, if it is within its limits and names each once.
    fn biased_tokens(&self) -> Result<Vec<TokenId>, Refusal> {
        let refuse = |problem: String| Err(Refusal::invalid("logit_bias", format!("logit_bias {problem}")));
        if self.logit_bias.len() > MAX_LOGIT_BIASES {
            return refuse(format!("has {} tokens, but the limit is {MAX_LOGIT_BIASES}", self.logit_bias.len()));
        }
        if let Some((token, bias)) = self.logit_bias.iter().find(|(_, bias)| !(-100.0..=100.0).contains(bias)) {
            return refuse(format!("is {bias} for the token {token}, but must be from -100 to 100"));
        }
        let mut tokens: Vec<TokenId> = self.logit_bias.iter().map(|&(token, _)| token).collect();
        tokens.sort_unstable();
        match tokens.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => refuse(format!("has the token {} twice", pair[0])),
            None => Ok(tokens),
        }
    }
}

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It can never fit the context. LiteLLM and LangChain know an overflow by the words "prompt is too long".
    #[error(
        "the prompt is too long: it has {} tokens and {} more were asked for, {} in all, but the maximum context \
         length is {} tokens: shorten the prompt or lower max_tokens",
        prompt.0, max_tokens.0, prompt.0.saturating_add(max_tokens.0), max_context.0
    )]
    TooLong {
        /// The length of its prompt.
        prompt: Tokens,
        /// The output that it asked for.
        max_tokens: Tokens,
        /// The limit on the two together.
        max_context: Tokens,
    },
    /// A value is out of range.
    #[error("{message}")]
    Invalid {
        /// Which.
        parameter: String,
        /// What it was, and what it may be.
        message: String,
    },
    /// The queue is full for now.
    #[error("the worker's queue is full")]
    QueueFull,
}

impl Refusal {
    pub(crate) fn invalid(parameter: &str, message: String) -> Self {
        Self::Invalid { parameter: parameter.into(), message }
    }
}

/// The likeliest tokens at a position with their log probabilities, best first.
pub type TopLogprobs = Vec<(TokenId, f32)>;

/// A token, with what the model thought of it before temperature and filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scored {
    /// The token.
    pub token: TokenId,
    /// Its log probability, if the request asked for them.
    pub logprob: Option<f32>,
    /// The alternatives that the request asked for.
    pub top: TopLogprobs,
}

/// How a request ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// Its last token was a stop token.
    StopToken,
    /// It reached `max_tokens`.
    Length,
    /// It was not taken.
    Refused(Refusal),
    /// The model's results for it were not finite numbers.
    NotFinite,
    /// Its adapter could not be loaded, for this reason.
    AdapterFailed(String),
    /// Its constraint allows no more, and it has no stop token to end with.
    Matched,
    /// Its constraint could not be followed any further, for this reason.
    ConstraintFailed(String),
    /// No constraint can be followed for now, for this reason.
    GuideUnavailable(String),
}

/// An event of a request. Unless it is cancelled, each gets exactly one `Finished`, and nothing after that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// It has begun to run.
    Started {
        /// How much of its prompt was in the prefix cache.
        cached: Tokens,
    },
    /// The next token of the prompt, from the second on.
    Prompt(Scored),
    /// The next token of the output.
    Output(Scored),
    /// The prompt's vector, from a model that pools.
    Pooled(Vec<f32>),
    /// Its end.
    Finished(Finish),
}
