//! `/rerank`, as Cohere and Jina have it, or for `texts` as TEI does.

use plimsoll_http::Dialect;
use plimsoll_plan::RequestBudget;
use serde::Serialize;
use serde_json::{Value, json};

use super::{options, pooler, request};
use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Fields, Parsed, Unsupported, decode};
use crate::error::ApiError;
use crate::text::{Delta, InputOptions, Prompt, TextModel};

const UNSUPPORTED: &Unsupported = &[("rank_fields", &["[\"text\"]", "[]"]), ("max_chunks_per_doc", &["1"])];

#[derive(Serialize)]
struct Document<'a> {
    text: &'a str,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document<'a>>,
}

#[derive(Serialize)]
struct TeiRanked<'a> {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a String>,
}

#[derive(Serialize)]
struct Ranking<'a, R> {
    id: String,
    model: &'a str,
    results: R,
    usage: Value,
    meta: Value,
}

pub(crate) fn parse(fields: &Fields, model: &TextModel) -> Parsed {
    fields.refuse(UNSUPPORTED)?;
    let (dialect, field, echo) = match fields.raw("texts") {
        Some(_) => (Dialect::Tgi, "texts", "return_text"),
        None => (Dialect::OpenAi, "documents", "return_documents"),
    };
    let options = InputOptions {
        query: Some(fields.required_text("query")?),
        document_tokens: fields.positive("max_tokens_per_doc")?,
        ..options(fields, pooler(model)?, field, dialect)?
    };
    let text = |json: &str| {
        if json.starts_with('{') {
            decode::<Fields>(field, json)?.required_text("text")
        } else {
            decode("the item", json)
        }
    };
    let items = fields.list(field, 1..=RequestBudget::MAX_INPUTS)?.into_iter().enumerate();
    let texts = items
        .map(|(index, json)| text(json).map_err(|error| error.within(field, index)))
        .collect::<Result<Vec<String>, ApiError>>()?;

    // vLLM's 0 is all.
    let top = fields.count("top_n")?.or(fields.count("top_k")?).filter(|&count| count > 0).unwrap_or(usize::MAX);
    let (is_raw, returned) =
        (fields.flag("raw_scores", false)?, if fields.flag(echo, false)? { texts.clone() } else { Vec::new() });
    // They are held, and then written.
    let repeated = if returned.is_empty() { 0 } else { 2 * fields.required(field)?.len() };
    let documents = texts.into_iter().map(|text| Prompt::Text { text, add_special_tokens: true }).collect();
    request(fields, (documents, options), (dialect, repeated), move |answer, vectors| {
        // By the logits, which differ where their sigmoids have all come to 1.
        let mut logits = Vec::from_iter(vectors.iter().map(logit).enumerate());
        logits.sort_by(|one, other| other.1.total_cmp(&one.1));
        let best =
            logits.iter().take(top).map(|&(index, it)| (index, if is_raw { it } else { 1.0 / (1.0 + (-it).exp()) }));
        if dialect == Dialect::Tgi {
            return json::write(&Array(best.map(|(index, score)| TeiRanked {
                index,
                score,
                text: returned.get(index),
            })));
        }
        let document = |index: usize| returned.get(index).map(|text| Document { text });
        let tokens = answer.usage.prompt;
        json::write(&Ranking {
            id: answer.nonce.id("rerank-"),
            model: &answer.model_name,
            results: Array(best.map(|(index, relevance_score)| Ranked {
                index,
                relevance_score,
                document: document(index),
            })),
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
            meta: json!({"tokens": {"input_tokens": tokens}}),
        })
    })
}

/// With two, they are those of "no" and "yes", and the softmax of the second is the sigmoid of the difference.
fn logit(delta: &Delta) -> f32 {
    if let [no, yes] = delta.vector[..] { yes - no } else { delta.vector[0] }
}
