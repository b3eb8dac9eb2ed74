//! Prompts of a given length. They are random, and differ from run to run, so that no prefix cache has seen them.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::timing::time;
use crate::{Endpoint, Error};

/// With a space before it, each is one token in the common vocabularies.
const WORDS: &str = " the of and to in is that it for on with as was at by this from or have an they which one you had \
    not but what all were when we there can your said if do will each about how up out them then she many some so these \
    would other into has more her two like him see time could no make than first been its who now people my made over";
const TRIAL_LENGTH: usize = 8;

pub(super) enum Prompts {
    /// Token ids, drawn from these. Their number is exact.
    Tokens(Vec<u64>),
    /// Words, for a server such as TGI that takes only text, and that adds this many tokens of its own.
    Words { added: usize },
}

impl Prompts {
    pub(super) async fn discover(endpoint: &Endpoint) -> Result<Self, Error> {
        let trial = async |prompts: &Self| time(endpoint, prompts.make(TRIAL_LENGTH), 1, Instant::now(), &|_| {}).await;
        let tokens = Self::Tokens(ordinary_tokens(endpoint).await);
        match trial(&tokens).await {
            Err(error) if error.is_about_the_body() => {
                let counted = trial(&Self::Words { added: 0 }).await?.prompt_tokens;
                Ok(Self::Words { added: counted.unwrap_or(0).saturating_sub(TRIAL_LENGTH) })
            }
            outcome => outcome.map(|_| tokens),
        }
    }

    pub(super) fn make(&self, length: usize) -> Value {
        match self {
            Self::Tokens(tokens) => (0..length).filter_map(|_| fastrand::choice(tokens).copied()).collect(),
            Self::Words { added } => {
                let words: Vec<&str> = WORDS.split_whitespace().collect();
                let chosen = (0..length.saturating_sub(*added).max(1)).filter_map(|_| fastrand::choice(&words));
                chosen.flat_map(|&word| [" ", word]).collect::<String>().into()
            }
        }
    }
}

/// Those of the words if the server will tell, and otherwise ids that every vocabulary has.
async fn ordinary_tokens(endpoint: &Endpoint) -> Vec<u64> {
    // llama-server reads `content`, and the others `prompt`.
    let question = json!({"prompt": WORDS, "content": WORDS, "add_special_tokens": false});
    let answer = endpoint.post("/tokenize", question).await.unwrap_or_default();
    let tokens: Vec<u64> = answer["tokens"].as_array().into_iter().flatten().filter_map(Value::as_u64).collect();
    if tokens.is_empty() { (36..94).collect() } else { tokens }
}
