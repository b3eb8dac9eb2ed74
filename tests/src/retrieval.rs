//! Compares a server with sentence-transformers, as `tests/reference/make_retrieval.py` records it.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::program::root;
use crate::server::Server;

/// The route for embeddings.
pub const EMBEDDINGS: &str = "/v1/embeddings";
/// The route for reranking.
pub const RERANK: &str = "/v1/rerank";

/// A tiny BERT with every kind of pooling, two dense layers, and a default prompt. Its embeddings have 12 values.
pub const BERT: &str = "bert-dense";
/// A tiny BERT that reranks.
pub const CROSS_ENCODER: &str = "bert-two-labels";
/// The tiny checkpoints that both back ends run, each with its flags.
pub const TINY_POOLERS: [(&str, &str); 6] = [
    (BERT, ""),
    ("qwen3-embedding", ""),
    (CROSS_ENCODER, ""),
    ("xlm-roberta-cross", ""),
    ("qwen3-reranker", "--task rerank"),
    ("qwen3-cross", ""),
];
/// Real ones, on the hub.
pub const REAL_POOLERS: [&str; 3] =
    ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"];

/// The folder of a tiny checkpoint.
pub fn pooler(name: &str) -> PathBuf {
    root().join("tests/reference/retrieval").join(name)
}

/// Some texts, and their embeddings or their scores for a query.
#[derive(Deserialize)]
pub struct Recorded {
    /// The last may be too long.
    pub texts: Vec<String>,
    /// For an embedder.
    #[serde(default)]
    pub vectors: Vec<Vec<f64>>,
    /// For a reranker.
    pub query: Option<String>,
    #[serde(default)]
    logits: Vec<f64>,
}

/// The cosine of the angle between two vectors.
pub fn cosine(one: &[f64], other: &[f64]) -> f64 {
    assert_eq!(one.len(), other.len());
    let dot = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(one, other)| one * other).sum::<f64>();
    dot(one, other) / (dot(one, one) * dot(other, other)).sqrt()
}

/// The embeddings in an answer of OpenAI's.
pub fn vectors(answer: &Value) -> Vec<Vec<f64>> {
    answer["data"].as_array().unwrap().iter().map(|item| Vec::deserialize(&item["embedding"]).unwrap()).collect()
}

impl Recorded {
    /// That of a tiny checkpoint or a real one.
    pub fn of(name: &str) -> Self {
        let file = pooler(&format!("{}.json", name.rsplit('/').next().unwrap()));
        serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
    }

    /// Asserts that `model` has at least this cosine with each embedding and its length, or each logit within `error`.
    pub fn assert_agrees(&self, server: &Server, model: Option<&str>, (least_cosine, error): (f64, f64)) {
        let Some(query) = &self.query else {
            let got =
                vectors(&server.answer(EMBEDDINGS, &json!({"model": model, "input": self.texts, "truncate": true})));
            let worst = got.iter().zip(&self.vectors).map(|(got, wanted)| cosine(got, wanted)).fold(1.0, f64::min);
            println!("the least cosine is {worst:.6}");
            let length = |vectors: &[Vec<f64>]| vectors.concat().iter().map(|value| value * value).sum::<f64>().sqrt();
            return assert!(
                worst >= least_cosine && (length(&got) / length(&self.vectors) - 1.0).abs() < 0.01,
                "{got:?}"
            );
        };
        let request =
            json!({"model": model, "query": query, "texts": self.texts, "truncate": true, "raw_scores": true});
        let ranked = server.answer("/rerank", &request);
        let differs =
            |it: &Value| (it["score"].as_f64().unwrap() - self.logits[it["index"].as_u64().unwrap() as usize]).abs();
        let errors = Vec::from_iter(ranked.as_array().unwrap().iter().map(differs));
        println!("the worst logit is off by {:.5}", errors.iter().copied().fold(0.0, f64::max));
        assert!(
            errors.len() == self.texts.len() && errors.iter().all(|&it| it <= error),
            "{ranked}, not {:?}",
            self.logits
        );
    }
}
