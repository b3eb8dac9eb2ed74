//! What a model computes, and what its tensors are called. Names are those of modules, within a layer where in one.

use crate::{Dtype, GatedDelta, NormalizedConfig, Rope, StoredQuantization, Tokens};

/// These are the names of tensors, not of modules.
pub(crate) const STACKED_EXPERTS: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];

/// A decoder.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding table.
    pub vocab: usize,
    /// The longest context that it supports.
    pub max_positions: Tokens,
    /// What an embedding is multiplied by.
    pub embedding_scale: f32,
    /// In order.
    pub layers: Vec<Layer>,
    /// The rotary embeddings that the layers choose from.
    pub ropes: Vec<Rope>,
    /// The activation of every MLP and every expert.
    pub gate: Gate,
    /// Added to the mean square in every RMSNorm.
    pub norm_epsilon: f32,
    /// Added to every RMSNorm's stored scales. Gemma stores them less 1.
    pub norm_offset: f32,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// What the logits are multiplied by.
    pub logit_scale: f32,
    /// How the checkpoint stores its floats.
    pub dtype: Dtype,
    /// If the layers' matrices are in 4 bits, how many inputs share a scale and a zero point in memory.
    pub int4_group: Option<usize>,
    /// How the checkpoint stores those, unless the model was made from a [`NormalizedConfig`].
    pub stored_quantization: Option<StoredQuantization>,
    /// What the plan can be made from again.
    pub config: NormalizedConfig,
}

/// Mixes the positions, and then transforms each. Both add to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it is")]
pub struct Layer {
    pub mixer: Mixer,
    pub ffn: Ffn,
    pub norms: Norms,
    /// What both outputs are multiplied by as they are added.
    pub residual_scale: f32,
}

/// How a position sees those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it is")]
pub enum Mixer {
    Attention(Attention),
    Delta(GatedDelta),
}

/// A layer's feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it is")]
pub enum Ffn {
    Dense(Mlp),
    Experts(Moe),
}

/// A layer's RMSNorms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norms {
    /// Of the input of the mixer, and of the FFN.
    pub before: [&'static str; 2],
    /// Of their outputs.
    pub after: Option<[&'static str; 2]>,
}

/// Matrices that have one input, and are multiplied as one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Names<const N: usize> {
    /// Each is a tensor.
    Apart([&'static str; N]),
    /// One tensor has their outputs in turn.
    Fused(&'static str),
}

/// Grouped-query attention with a rotary embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Its sizes.
    pub heads: Heads,
    /// The query, key and value projections.
    pub qkv: Names<3>,
    /// Whether those add a bias.
    pub has_bias: bool,
    /// The RMSNorm of each query head, and of each key head.
    pub qk_norm: Option<[&'static str; 2]>,
    /// Whether each head of the query projection is followed by as many logits, whose sigmoids multiply its output.
    pub has_output_gate: bool,
    /// The output projection.
    pub out: &'static str,
    /// How many positions a query sees, its own included, if not all.
    pub window: Option<Tokens>,
    /// Which of the model's rotary embeddings it has.
    pub rope: usize,
    /// What the scores are multiplied by, beside the usual `1 / sqrt(head_dim)`.
    pub query_scale: f32,
}

/// The sizes of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, each shared by a group of query heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_dim: usize,
}

/// A gated MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    /// Its inner width.
    pub intermediate: usize,
    /// The gate and the up projection.
    pub gate_up: Names<2>,
    /// The down projection.
    pub down: &'static str,
}

/// A mixture of experts. A token goes to those with the highest logits, weighted by a softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    /// The matrix that gives the logits. It is never quantised.
    pub router: &'static str,
    /// One expert. `{}` in a name stands for its number. Without that, one tensor has all the experts in turn.
    pub expert: Mlp,
    /// How many there are.
    pub count: usize,
    /// How many a token goes to.
    pub top_k: usize,
    /// Whether the softmax is over those alone, and not over all.
    pub renormalizes: bool,
    /// One more expert of the same size, which every token goes to.
    pub shared: Option<SharedExpert>,
}

/// The expert that is not chosen. Its weight is the sigmoid of a logit of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    /// The matrix of one row that gives that logit.
    pub gate: &'static str,
    /// Its gate and up projections.
    pub gate_up: Names<2>,
    /// Its down projection.
    pub down: &'static str,
}

/// What the gate projection goes through before it multiplies the up projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// As in SwiGLU.
    Silu,
    /// GELU, in the approximation by tanh.
    GeluTanh,
}

impl Heads {
    /// The query heads to a KV head.
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// Width of all the query heads together.
    pub fn query_width(self) -> usize {
        self.heads * self.head_dim
    }

    /// Width of all the key heads together, and of all the value heads.
    pub fn kv_width(self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Width of the merged query, key and value projection.
    pub fn qkv_width(self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

impl Ffn {
    /// The MLP, or one expert.
    pub fn mlp(&self) -> &Mlp {
        match self {
            Self::Dense(mlp) | Self::Experts(Moe { expert: mlp, .. }) => mlp,
        }
    }
}

impl Model {
    /// The attention of each layer that has one.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| if let Mixer::Attention(it) = &layer.mixer { Some(it) } else { None })
    }

    /// The same, for a family to change.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers
            .iter_mut()
            .filter_map(|layer| if let Mixer::Attention(it) = &mut layer.mixer { Some(it) } else { None })
    }

    /// The same model, if its checkpoint has each layer's experts in two tensors, as transformers holds them.
    pub fn with_stacked_experts(mut self) -> Self {
        for layer in &mut self.layers {
            if let Ffn::Experts(Moe { expert, .. }) = &mut layer.ffn {
                (expert.gate_up, expert.down) = (Names::Fused(STACKED_EXPERTS[0]), STACKED_EXPERTS[1]);
            }
        }
        self
    }

    /// Gives it a head of its own, where the checkpoint has one in spite of its config.
    pub fn untie_embeddings(&mut self) {
        self.tied_embeddings = false;
        self.config.set("tie_word_embeddings", false.into());
    }
}
