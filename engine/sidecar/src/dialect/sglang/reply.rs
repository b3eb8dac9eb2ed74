//! The results of SGLang's `/generate`. A streamed one holds all of its choice so far.

use std::time::Instant;

use plimsoll_checkpoint::Tokenizer;
use plimsoll_plan::Tokens;
use plimsoll_protocol::TokenId;
use serde::Serialize;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Dialect, Reply};
use crate::text::{Ending, Piece, Placed};

/// What was asked of one prompt's results.
pub(super) struct Wishes {
    pub first_choice: usize,
    pub id: Option<String>,
    pub logprobs: Option<usize>,
    pub scored_from: Option<usize>,
}

pub(super) struct Results {
    wishes: Vec<Wishes>,
    is_list: bool,
    with_text: bool,
    /// The choices' own ids count up from this.
    id: u128,
    started: Instant,
}

#[derive(Serialize)]
struct Output<'a, I, S, T> {
    text: &'a str,
    output_ids: I,
    meta_info: Meta<S, T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize)]
struct Meta<S, T> {
    id: String,
    finish_reason: Option<Value>,
    prompt_tokens: Tokens,
    completion_tokens: Tokens,
    cached_tokens: Tokens,
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_logprobs: Option<S>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_logprobs: Option<S>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<T>,
}

impl Results {
    pub(super) fn new(wishes: Vec<Wishes>, is_list: bool, with_text: bool) -> Self {
        Self { wishes, is_list, with_text, id: fastrand::u128(..), started: Instant::now() }
    }

    fn output<'a>(&self, tokenizer: &'a Tokenizer, piece: &'a Piece, index: Option<usize>) -> impl Serialize + use<'a> {
        let wishes = &self.wishes[self.wishes.partition_point(|wishes| wishes.first_choice <= piece.choice) - 1];
        let with_text = self.with_text;
        let triple =
            move |logprob: Option<f32>, token: TokenId| (logprob, token, with_text.then(|| tokenizer.text_of(token)));
        // SGLang gives no score to the first of the prompt's tokens that it lists.
        let scores = |tokens: &'a [Placed], unscored: usize| {
            tokens.iter().enumerate().map(move |(index, Placed { scored, .. })| (scored, index >= unscored))
        };
        let own = |tokens, unscored| {
            let own = scores(tokens, unscored);
            wishes.logprobs.map(|_| {
                Array(own.map(move |(scored, is_shown)| triple(scored.logprob.filter(|_| is_shown), scored.token)))
            })
        };
        let top = |tokens, unscored| {
            let top = scores(tokens, unscored).map(move |(scored, is_shown)| {
                is_shown.then(|| Array(scored.top.iter().map(move |&(token, logprob)| triple(Some(logprob), token))))
            });
            (wishes.logprobs > Some(0)).then_some(Array(top))
        };
        let input = wishes.scored_from.and_then(|start| piece.prompt.get(start..)).unwrap_or_default();
        let meta_info = Meta {
            id: wishes.id.clone().unwrap_or_else(|| format!("{:032x}", self.id.wrapping_add(piece.choice as u128))),
            finish_reason: piece.ending.as_ref().map(|ending| finish_reason(ending, piece.usage.output)),
            prompt_tokens: piece.usage.prompt,
            completion_tokens: piece.usage.output,
            cached_tokens: piece.usage.cached,
            e2e_latency: piece.ending.as_ref().map(|_| self.started.elapsed().as_secs_f64()),
            input_token_logprobs: own(input, 1),
            output_token_logprobs: own(&piece.tokens, 0),
            input_top_logprobs: top(input, 1),
            output_top_logprobs: top(&piece.tokens, 0),
        };
        Output { text: &piece.text, output_ids: Array(piece.token_ids()), meta_info, index }
    }
}

fn finish_reason(ending: &Ending, output: Tokens) -> Value {
    let matched = match ending {
        Ending::Length => return json!({"type": "length", "length": output}),
        Ending::Eos(token) | Ending::StopToken(token) => json!(token),
        Ending::StopString(stop) => json!(stop),
        Ending::Matched => Value::Null,
    };
    json!({"type": "stop", "matched": matched})
}

impl Reply for Results {
    fn dialect(&self) -> Dialect {
        Dialect::Sglang
    }

    fn whole(&self, answer: &Answer, choices: &[Piece]) -> String {
        let output = |piece| self.output(answer.tokenizer(), piece, None);
        if self.is_list { json::write(&Array(choices.iter().map(output))) } else { json::write(&output(&choices[0])) }
    }

    fn event(&mut self, answer: &Answer, piece: &Piece) -> Option<String> {
        Some(json::write(&self.output(answer.tokenizer(), piece, self.is_list.then_some(piece.choice))))
    }
}
