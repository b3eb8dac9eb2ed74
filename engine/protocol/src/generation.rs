//! A request in token ids, and what comes of it.

use plimsoll_plan::{Limits, MAX_TOP_LOGPROBS, Tokens};
use serde::{Deserialize, Serialize};

/// An index into the vocabulary.
pub type TokenId = u32;

/// Names a request between one sidecar and its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

impl RequestId {
    /// The worker's own first request. The sidecar's ids follow it, each greater than the last.
    pub const WARM_UP: Self = Self(0);
}

/// How to choose each token. The settings apply in this order: penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Makes tokens that have come before less likely.
    pub penalties: Penalties,
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that have this share of the probability.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// With a token's position, this alone decides the random number that draws it.
    pub seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self =
        Self { penalties: Penalties::NONE, temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Whether it always takes the likeliest token. Dividing by a tiny temperature would only lose precision.
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_k == 1
    }

    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<(), Refusal> {
        let Penalties { repetition, frequency, presence } = self.penalties;
        for (name, given, is_valid, range) in [
            ("repetition_penalty", repetition, (0.01..=100.0).contains(&repetition), "from 0.01 to 100"),
            ("frequency_penalty", frequency, (-2.0..=2.0).contains(&frequency), "from -2 to 2"),
            ("presence_penalty", presence, (-2.0..=2.0).contains(&presence), "from -2 to 2"),
            ("temperature", self.temperature, (0.0..f32::INFINITY).contains(&self.temperature), "0 or more"),
            ("top_p", self.top_p, (0.0..=1.0).contains(&self.top_p), "from 0 to 1"),
            ("min_p", self.min_p, (0.0..=1.0).contains(&self.min_p), "from 0 to 1"),
        ] {
            if !is_valid {
                return Err(Refusal::invalid(name, format!("{name} is {given}, but must be {range}")));
            }
        }
        Ok(())
    }
}

/// What is taken from the logits of tokens that have come before, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Penalties {
    /// Divides a positive logit and multiplies a negative one, for each token that is in the prompt or the output.
    pub repetition: f32,
    /// Is subtracted once for each time that the token is in the output.
    pub frequency: f32,
    /// Is subtracted if the token is in the output.
    pub presence: f32,
}

impl Penalties {
    /// No change.
    pub const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };
}

/// A request, as the worker sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// The tokens to continue.
    pub prompt: Vec<TokenId>,
    /// What an earlier worker generated, if the request is being resumed. It counts towards `max_tokens`, and is not
    /// reported again.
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
}

impl Generation {
    /// The most stop tokens in one request.
    pub const MAX_STOP_TOKENS: usize = 64;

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
        }
    }

    /// The tokens that it has so far.
    pub fn size(&self) -> Tokens {
        Tokens(self.prompt.len() + self.resumed.len())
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
        for (name, tokens) in
            [("prompt", &self.prompt), ("resumed", &self.resumed), ("stop_token_ids", &self.stop_tokens)]
        {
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
        self.sampling.check()
    }
}

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// It can never fit the context.
    #[error(
        "the prompt has {} tokens and {} more were asked for, {} in all, but the maximum context length is {} tokens: \
         shorten the prompt or lower max_tokens",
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
    fn invalid(parameter: &str, message: String) -> Self {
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
    /// The model's logits for it were not finite numbers.
    NotFinite,
}

/// News of a request. Unless it is cancelled, each gets exactly one `Finished`, and nothing after that.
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
    /// Its end.
    Finished(Finish),
}
