//! TGI's answers, and its event for each token.

use std::time::Instant;

use plimsoll_http::{Dialect, Event};
use plimsoll_plan::Tokens;
use plimsoll_protocol::{Scored, TokenId};
use plimsoll_text::Tokenizer;
use serde::Serialize;
use serde_json::json;

use crate::answer::Answer;
use crate::dialect::common::Reply;
use crate::dialect::common::json::{self, Array};
use crate::text::{Delta, FinishReason, Placed};

pub(super) struct Generated {
    pub is_listed: bool,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    /// Of the first choice, if it is sampled.
    pub seed: Option<u64>,
    pub characters: usize,
    pub started: Instant,
    /// The text so far, for the last event.
    pub streamed: String,
}

#[derive(Serialize)]
struct Token {
    id: TokenId,
    text: String,
    logprob: Option<f32>,
    special: bool,
}

#[derive(Serialize)]
struct Whole<D> {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<D>,
}

/// A choice other than the best has its text beside its details.
#[derive(Serialize)]
struct Other<D> {
    generated_text: String,
    #[serde(flatten)]
    details: D,
}

#[derive(Serialize)]
struct Best<D, O> {
    #[serde(flatten)]
    details: D,
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<O>,
}

#[derive(Serialize)]
struct Details<P, T, A> {
    finish_reason: &'static str,
    generated_tokens: Tokens,
    seed: Option<u64>,
    prefill: P,
    tokens: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<A>,
}

impl Token {
    /// `text` is what it added to the answer, where that is known.
    fn new(tokenizer: &Tokenizer, id: TokenId, logprob: Option<f32>, text: Option<String>) -> Self {
        let special = tokenizer.is_special(id);
        Self { id, text: text.filter(|_| !special).unwrap_or_else(|| tokenizer.text_of(id)), logprob, special }
    }

    fn alternatives(tokenizer: &Tokenizer, scored: &Scored) -> Vec<Self> {
        scored.top.iter().map(|&(id, logprob)| Self::new(tokenizer, id, Some(logprob), None)).collect()
    }
}

fn finish_reason(delta: &Delta) -> &'static str {
    match delta.finish {
        Some(FinishReason::Length) | None => "length",
        Some(FinishReason::StopString(_)) => "stop_sequence",
        Some(FinishReason::Eos(_) | FinishReason::StopToken(_) | FinishReason::Matched) => "eos_token",
    }
}

fn mean_logprob(delta: &Delta) -> f32 {
    delta.tokens.iter().filter_map(|placed| placed.scored.logprob).sum::<f32>() / delta.tokens.len().max(1) as f32
}

impl Generated {
    fn details<'a>(&self, tokenizer: &'a Tokenizer, delta: &'a Delta) -> impl Serialize + use<'a> {
        let prefill = if self.prefill { &delta.prompt[..] } else { &[] };
        let prefill =
            prefill.iter().map(|Placed { scored, .. }| Token::new(tokenizer, scored.token, scored.logprob, None));
        let ends = delta.tokens.iter().skip(1).map(|next| next.offset).chain([usize::MAX]);
        let tokens =
            delta.tokens.iter().zip(ends).scan(delta.text.chars(), |rest, (Placed { scored, offset }, end)| {
                Some(Token::new(tokenizer, scored.token, scored.logprob, Some(rest.take(end - offset).collect())))
            });
        let top = delta.tokens.iter().map(|placed| Token::alternatives(tokenizer, &placed.scored));
        Details {
            finish_reason: finish_reason(delta),
            generated_tokens: delta.usage.output,
            seed: self.seed.map(|seed| seed.wrapping_add(delta.choice as u64)),
            prefill: Array(prefill),
            tokens: Array(tokens),
            top_tokens: self.top_tokens.then_some(Array(top)),
        }
    }
}

impl Reply for Generated {
    fn dialect(&self) -> Dialect {
        Dialect::Tgi
    }

    fn whole(&self, answer: &Answer, choices: &[Delta]) -> String {
        let details = |delta| self.details(answer.tokenizer(), delta);
        let best = choices.iter().max_by(|a, b| mean_logprob(a).total_cmp(&mean_logprob(b))).unwrap_or(&choices[0]);
        let others = choices.iter().filter(|delta| delta.choice != best.choice);
        let others = others.map(|delta| Other { generated_text: delta.echoed_text(), details: details(delta) });
        let best_of_sequences = (choices.len() > 1).then_some(Array(others));
        let whole = Whole {
            generated_text: best.echoed_text(),
            details: self.details.then(|| Best { details: details(best), best_of_sequences }),
        };
        if self.is_listed { json::write(&[whole]) } else { json::write(&whole) }
    }

    fn events(&mut self, answer: &Answer, delta: &mut Delta) -> Vec<Event> {
        self.streamed += &delta.echoed_text();
        let (tokenizer, text) = (answer.tokenizer(), delta.text.clone());
        let scored = delta.tokens.first().map(|placed| &placed.scored);
        let token = match scored {
            Some(scored) => Token::new(tokenizer, scored.token, scored.logprob, Some(text)),
            // The answer has ended after its last token was sent, and every event must have one.
            None => Token { id: 0, special: text.is_empty(), text, logprob: Some(0.0) },
        };
        let details = (self.details && delta.finish.is_some()).then(|| {
            json!({
                "finish_reason": finish_reason(delta),
                "generated_tokens": delta.usage.output,
                "seed": self.seed,
                "input_length": delta.usage.prompt,
            })
        });
        #[derive(Serialize)]
        struct Data<'a> {
            index: Tokens,
            token: Token,
            #[serde(skip_serializing_if = "Option::is_none")]
            top_tokens: Option<Vec<Token>>,
            generated_text: Option<&'a str>,
            details: Option<serde_json::Value>,
        }
        let top_tokens = scored.filter(|_| self.top_tokens).map(|scored| Token::alternatives(tokenizer, scored));
        let generated_text = delta.finish.as_ref().map(|_| &*self.streamed);
        vec![json::write(&Data { index: delta.usage.output, token, top_tokens, generated_text, details }).into()]
    }

    fn headers(&self, answer: &Answer) -> Vec<(&'static str, String)> {
        let elapsed = self.started.elapsed();
        vec![
            ("x-compute-time", elapsed.as_secs_f64().to_string()),
            ("x-compute-characters", self.characters.to_string()),
            ("x-total-time", elapsed.as_millis().to_string()),
            ("x-prompt-tokens", answer.usage.prompt.0.to_string()),
            ("x-generated-tokens", answer.usage.output.0.to_string()),
        ]
    }
}
