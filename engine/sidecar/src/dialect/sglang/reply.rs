//! The results of SGLang's `/generate`. A streamed one holds all of its choice so far.

use std::time::Instant;

use plimsoll_http::{Dialect, Event};
use plimsoll_plan::Tokens;
use plimsoll_protocol::TokenId;
use plimsoll_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::dialect::common::Reply;
use crate::dialect::common::json::{self, Array};
use crate::text::{Delta, FinishReason, Placed};

/// What was asked of one prompt's results.
pub(super) struct PromptOptions {
    pub first_choice: usize,
    pub id: Option<String>,
    pub logprobs: Option<usize>,
    pub scored_from: Option<usize>,
}

pub(super) struct Results {
    options: Vec<PromptOptions>,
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
    pub(super) fn new(options: Vec<PromptOptions>, is_list: bool, with_text: bool, id: u128) -> Self {
        Self { options, is_list, with_text, id, started: Instant::now() }
    }

    fn output<'a>(&self, tokenizer: &'a Tokenizer, delta: &'a Delta, index: Option<usize>) -> impl Serialize + use<'a> {
        let options = &self.options[self.options.partition_point(|options| options.first_choice <= delta.choice) - 1];
        let with_text = self.with_text;
        let triple =
            move |logprob: Option<f32>, token: TokenId| (logprob, token, with_text.then(|| tokenizer.text_of(token)));
        // SGLang gives no score to the first of the prompt's tokens that it lists.
        let scores = |tokens: &'a [Placed], unscored: usize| {
            tokens.iter().enumerate().map(move |(index, Placed { scored, .. })| (scored, index >= unscored))
        };
        let own = |tokens, unscored| {
            let own = scores(tokens, unscored);
            options.logprobs.map(|_| {
                Array(own.map(move |(scored, is_shown)| triple(scored.logprob.filter(|_| is_shown), scored.token)))
            })
        };
        let top = |tokens, unscored| {
            let top = scores(tokens, unscored).map(move |(scored, is_shown)| {
                is_shown.then(|| Array(scored.top.iter().map(move |&(token, logprob)| triple(Some(logprob), token))))
            });
            (options.logprobs > Some(0)).then_some(Array(top))
        };
        let input = options.scored_from.and_then(|start| delta.prompt.get(start..)).unwrap_or_default();
        let meta_info = Meta {
            id: options.id.clone().unwrap_or_else(|| format!("{:032x}", self.id.wrapping_add(delta.choice as u128))),
            finish_reason: delta.finish.as_ref().map(|finish| finish_reason(finish, delta.usage.output)),
            prompt_tokens: delta.usage.prompt,
            completion_tokens: delta.usage.output,
            cached_tokens: delta.usage.cached,
            e2e_latency: delta.finish.as_ref().map(|_| self.started.elapsed().as_secs_f64()),
            input_token_logprobs: own(input, 1),
            output_token_logprobs: own(&delta.tokens, 0),
            input_top_logprobs: top(input, 1),
            output_top_logprobs: top(&delta.tokens, 0),
        };
        Output { text: &delta.text, output_ids: Array(delta.token_ids()), meta_info, index }
    }
}

fn finish_reason(finish: &FinishReason, output: Tokens) -> Value {
    let matched = match finish {
        FinishReason::Length => return json!({"type": "length", "length": output}),
        FinishReason::Eos(token) | FinishReason::StopToken(token) => json!(token),
        FinishReason::StopString(stop) => json!(stop),
        FinishReason::Matched => Value::Null,
    };
    json!({"type": "stop", "matched": matched})
}

impl Reply for Results {
    fn dialect(&self) -> Dialect {
        Dialect::Sglang
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        let output = |delta| self.output(answer.tokenizer(), delta, None);
        if self.is_list { json::write(&Array(choices.iter().map(output))) } else { json::write(&output(&choices[0])) }
    }

    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        vec![json::write(&self.output(answer.tokenizer(), delta, self.is_list.then_some(delta.choice))).into()]
    }
}
