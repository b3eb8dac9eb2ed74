//! Models that give one vector for a text: embedders and rerankers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shape::MAX_WIDTH;
use crate::{ConfigError, Model, Tokens};

/// What the dense layers of sentence-transformers are called, in order, once their files are open beside the model's.
pub const DENSE_MODULES: [&str; 4] = ["dense.0", "dense.1", "dense.2", "dense.3"];

/// What a model is served for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// It continues a text.
    #[default]
    Generate,
    /// It gives a text's embedding.
    Embed,
    /// It scores a document for a query.
    Rerank,
}

/// How a text's hidden states become one. In the order of `kernels/pool.cu`, with sentence-transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pooling {
    /// The first token's.
    Cls,
    /// The largest of each value.
    Max,
    /// The mean.
    Mean,
    /// The sum, over the root of the length.
    MeanSqrtLenTokens,
    /// The mean, weighted by position from 1.
    Weightedmean,
    /// The last token's.
    Lasttoken,
}

impl Pooling {
    /// What the row at `index`, of `count`, is multiplied by in the sum. There is no sum in [`Self::Max`].
    pub fn weight(self, index: usize, count: usize) -> Option<f32> {
        Some(match self {
            Self::Cls => f32::from(index == 0),
            Self::Max => return None,
            Self::Mean => (count as f32).recip(),
            Self::MeanSqrtLenTokens => (count as f32).sqrt().recip(),
            Self::Weightedmean => 2.0 * (index + 1) as f32 / (count as f32 * (count + 1) as f32),
            Self::Lasttoken => f32::from(index + 1 == count),
        })
    }
}

/// A function of one value, with no gate. In the order of `kernels/activation.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is the function of that name")]
pub enum Activation {
    Identity,
    Relu,
    Tanh,
    Gelu,
    GeluTanh,
}

/// A layer on the pooled vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "output = activation(weights x input + bias)")]
pub struct DenseLayer {
    pub outputs: usize,
    pub has_bias: bool,
    pub activation: Activation,
}

/// What a checkpoint's sentence-transformers files say. It is a stored format, under [`Self::KEY`] in a config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Modules {
    /// What the files are for, if there are any.
    pub task: Option<Task>,
    /// The longest input.
    pub max_length: Option<usize>,
    /// Their results lie side by side.
    pub pooling: Vec<Pooling>,
    /// In order.
    pub dense: Vec<DenseLayer>,
    /// Whether an embedding is scaled to length 1.
    pub normalizes: bool,
    /// The tokens whose logits make a decoder's score: any for "no", and then that for "yes".
    pub score_tokens: Vec<usize>,
    /// Why they cannot be followed. The model may still generate.
    pub unsupported: Option<String>,
}

impl Modules {
    /// Its key in a config.
    pub const KEY: &str = "sentence_transformers";
}

/// What takes the place of the output head.
#[derive(Clone, Debug, PartialEq)]
pub struct Pooler {
    /// What the vector is for. A reranker's is a logit, or that of "no" and then that of "yes".
    pub task: Task,
    /// Their results lie side by side.
    pub pooling: Vec<Pooling>,
    /// The layers on that, and their modules.
    pub dense: Vec<(&'static str, DenseLayer)>,
    /// The rows of the output head that follow those, if any do.
    pub score_tokens: Vec<usize>,
    /// Whether an embedding is scaled to length 1.
    pub normalizes: bool,
}

impl Model {
    /// What it is served for.
    pub fn task(&self) -> Task {
        self.pooler.as_ref().map_or(Task::Generate, |pooler| pooler.task)
    }

    /// The same model for `task`, or else for what its checkpoint was made for.
    pub fn for_task(self, task: Option<Task>) -> Result<Self, ConfigError> {
        let Self { modules, classifier, encoder, .. } = &self;
        let own = (!classifier.is_empty()).then_some(Task::Rerank).or(modules.task);
        let task = task.or(own).unwrap_or(if encoder.is_some() { Task::Embed } else { Task::Generate });
        if task == Task::Generate && encoder.is_none() {
            return Ok(Self { pooler: None, ..self });
        }
        let pooler = self.pooler_for(task).map_err(ConfigError::Unsupported)?;
        let longest = modules.max_length.map_or(self.max_positions, |most| Tokens(most).min(self.max_positions));
        Ok(Self { pooler: Some(pooler), max_positions: longest, ..self })
    }

    fn pooler_for(&self, task: Task) -> Result<Pooler, String> {
        let (modules, is_encoder) = (&self.modules, self.encoder.is_some());
        modules.unsupported.clone().map_or(Ok(()), Err)?;
        let of_modules = modules.task == Some(task) && !modules.pooling.is_empty();
        let plain = |pooling| Pooler {
            task,
            pooling: vec![if is_encoder { pooling } else { Pooling::Lasttoken }],
            dense: Vec::new(),
            score_tokens: Vec::new(),
            normalizes: task == Task::Embed,
        };
        let pooler = match task {
            Task::Generate => return Err("it is an encoder, which generates no text".into()),
            _ if of_modules => Pooler {
                pooling: modules.pooling.clone(),
                dense: DENSE_MODULES.into_iter().zip(modules.dense.iter().copied()).collect(),
                normalizes: modules.normalizes,
                ..plain(Pooling::Mean)
            },
            Task::Embed => plain(Pooling::Mean),
            Task::Rerank if !self.classifier.is_empty() => {
                Pooler { dense: self.classifier.clone(), ..plain(Pooling::Cls) }
            }
            Task::Rerank if is_encoder => return Err("it has no classifier, and so cannot rerank".into()),
            // Which they are changes no size, so the checkpoint's tokenizer is asked only as the weights load.
            Task::Rerank if modules.score_tokens.is_empty() => {
                Pooler { score_tokens: vec![0; 2], ..plain(Pooling::Cls) }
            }
            Task::Rerank => Pooler { score_tokens: modules.score_tokens.clone(), ..plain(Pooling::Cls) },
        };
        let width = pooler.width(self.hidden);
        if !is_encoder && pooler.pooling != [Pooling::Lasttoken] {
            Err(format!(
                "the pooling {} is not supported in a decoder: only lasttoken is",
                serde_json::json!(pooler.pooling)
            ))
        } else if task == Task::Rerank && width > 2 {
            Err(format!("its classifier has {width} labels, but a reranker has 1 or 2"))
        } else if pooler.dense.iter().any(|(_, layer)| !(1..=MAX_WIDTH).contains(&layer.outputs)) {
            Err(format!("a dense layer must have from 1 to {MAX_WIDTH} outputs"))
        } else if !pooler.score_tokens.is_empty() && self.logit_cap.is_some() {
            Err("a score from capped logits is not supported".into())
        } else if let Some(token) = pooler.score_tokens.iter().find(|&&token| token >= self.vocab) {
            Err(format!("its score comes from the token {token}, but vocab_size is {}", self.vocab))
        } else {
            Ok(pooler)
        }
    }
}

impl Pooler {
    /// The values in its vector, in a model whose residual stream has `hidden`.
    pub fn width(&self, hidden: usize) -> usize {
        let dense = self.dense.last().map_or(self.pooling.len() * hidden, |(_, layer)| layer.outputs);
        if self.score_tokens.is_empty() { dense } else { self.score_tokens.len() }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        })
    }
}
