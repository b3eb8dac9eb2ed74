//! One shard of a model, as buffers and the operations on them.

mod buffers;
mod cache;
mod lora;
mod ops;

use std::ops::Range;

pub use buffers::*;
pub use cache::*;
pub use lora::*;
pub use ops::*;

use crate::tensors::Part;
use crate::{Dtype, Gate, Rope, Shard};

/// All that a back end needs to know of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The weights.
    pub params: Vec<ParamSpec>,
    /// What passes from one operation to the next.
    pub values: Vec<ValueSpec>,
    /// What is kept of each token.
    pub cache: CacheSpec,
    /// What starts a step, up to the first layer's input norm.
    pub embed: Vec<Op>,
    /// The operations of each layer.
    pub layers: Vec<Vec<Op>>,
    /// What gives the results.
    pub head: Head,
    /// What LoRA adapters may change, which is nothing unless the model takes them.
    pub adapted: Adapted,

    /// Which part of the model this is.
    pub shard: Shard,
    /// The tokens that this shard has the embeddings and the logits of.
    pub tokens: Range<usize>,
    /// The tokens of all the shards.
    pub vocab: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// The rotary embeddings.
    pub ropes: Vec<Rope>,
    /// The activation of [`Epilogue::Gate`].
    pub gate: Gate,
    /// Added to the mean square in every RMSNorm.
    pub norm_epsilon: f32,
    /// How the checkpoint stores its floats.
    pub dtype: Dtype,
    /// Whether activations must stay in 16 bits where the weights are in FP8.
    pub is_weight_only: bool,
    pub(crate) parts: Vec<Part>,
}

impl Program {
    /// The operations of a step, before its output layer.
    pub fn ops(&self) -> impl DoubleEndedIterator<Item = &Op> + Clone {
        self.embed.iter().chain(self.layers.iter().flatten())
    }

    /// Every GEMM of a step but the experts' and the heads', the output head's last.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let in_layers = self.ops().filter_map(|op| if let Op::Linear(linear) = op { Some(linear) } else { None });
        in_layers.chain(self.output_layer().map(|layer| &layer.head))
    }

    /// What gives the logits, if it generates.
    pub fn output_layer(&self) -> Option<&OutputLayer> {
        if let Head::Logits(layer) = &self.head { Some(layer) } else { None }
    }

    /// The cap on its logits, if it has both.
    pub fn logit_cap(&self) -> Option<f32> {
        self.output_layer()?.cap
    }

    /// What gives the vectors, if it embeds or reranks.
    pub fn pool(&self) -> Option<&Pool> {
        if let Head::Pool(pool) = &self.head { Some(pool) } else { None }
    }

    /// Whether it is an encoder's, which caches nothing and so takes each input in one step.
    pub fn is_encoder(&self) -> bool {
        self.cache.layers == 0
    }

    /// The attention of each layer that has one.
    pub fn attends(&self) -> impl Iterator<Item = &Attend> + Clone {
        self.ops().filter_map(|op| if let Op::Attend(attend) = op { Some(attend) } else { None })
    }

    /// The recurrence of each layer that keeps a state.
    pub fn recurs(&self) -> impl Iterator<Item = &Recur> + Clone {
        self.ops().filter_map(|op| if let Op::Recur(recur) = op { Some(recur) } else { None })
    }

    /// Each mixture of experts. They all have the same sizes.
    pub fn experts(&self) -> impl Iterator<Item = &Experts> + Clone {
        self.ops().filter_map(|op| if let Op::Experts(experts) = op { Some(experts) } else { None })
    }

    /// Whether any of its weights are those of `module`.
    pub fn has_module(&self, module: &str) -> bool {
        self.parts.iter().any(|part| part.module == module)
    }

    /// The sizes of one kind of its weights.
    pub fn spec(&self, kind: ParamKind) -> &ParamSpec {
        self.params.iter().find(|spec| spec.kind == kind).expect("the program has these weights")
    }

    /// The cosines and the sines of one position, in the widest rotary embedding.
    pub fn rotation_width(&self) -> usize {
        2 * self.ropes.iter().map(|rope| rope.frequencies.len()).max().unwrap_or(0)
    }

    /// How many layers it takes, from the first, to meet every kind of weights. The rest only repeat their kernels.
    pub fn distinct_layers(&self) -> usize {
        let first_of = |spec: &ParamSpec| self.parts.iter().find(|part| part.place.param.kind == spec.kind)?.layer;
        self.params.iter().filter_map(first_of).max().map_or(1, |last| last + 1)
    }
}
