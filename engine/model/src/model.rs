//! What a model computes, and what its tensors are called. Names are those of modules, within a layer where in one.
//! One that ends in `$` is that of a tensor itself.

use crate::quantization::Formats;
use crate::{
    Activation, DenseLayer, Dtype, Ffn, Gate, LinearAttention, Modules, Moe, NormalizedConfig, Pooler, Rope,
    StoredQuantization, Tokens,
};

/// A decoder, or an encoder.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding table.
    pub vocab: usize,
    /// The longest context that it supports.
    pub max_positions: Tokens,
    /// The embedding table.
    pub embedding: &'static str,
    /// What an embedding is multiplied by.
    pub embedding_scale: f32,
    /// In order.
    pub layers: Vec<Layer>,
    /// The module that has them.
    pub stack: &'static str,
    /// What sets it apart, if it is an encoder.
    pub encoder: Option<Encoder>,
    /// What takes the place of its output head, if it embeds or reranks.
    pub pooler: Option<Pooler>,
    /// The layers of the checkpoint's classifier, if it has one.
    pub classifier: Vec<(&'static str, DenseLayer)>,
    /// What its sentence-transformers files say.
    pub modules: Modules,
    /// Whether its matrices have a term for LoRA adapters.
    pub takes_adapters: bool,
    /// An input for each layer, which comes from the token alone.
    pub layer_inputs: Option<LayerInputs>,
    /// The last RMSNorm, or an encoder's first LayerNorm.
    pub norm: &'static str,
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
    /// What they then approach, by tanh.
    pub logit_cap: Option<f32>,
    /// How the checkpoint stores its floats.
    pub dtype: Dtype,
    /// Which of its matrices are quantised, and how.
    pub formats: Formats,
    /// If any are in 4-bit integers, how many inputs share a scale and a zero point in memory.
    pub int4_group: Option<usize>,
    /// How the checkpoint stores those, unless the model was made from a [`NormalizedConfig`].
    pub stored_quantization: Option<StoredQuantization>,
    /// Whether its FP8 weights were made to be multiplied with 16-bit activations only.
    pub is_weight_only: bool,
    /// What the plan can be made from again.
    pub config: NormalizedConfig,
}

/// BERT's form. Attention sees the whole input, so nothing is cached. Every matrix has a bias, an MLP has no gate, and
/// a LayerNorm of the residual stream follows each sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoder {
    /// The tables of the positions and of the token types, whose rows are added to a token's.
    pub tables: [&'static str; 2],
    /// The rows of the first.
    pub positions: usize,
    /// The one that an input starts at.
    pub first_position: usize,
    /// The rows of the second.
    pub token_types: usize,
    /// That of every MLP.
    pub activation: Activation,
}

impl Encoder {
    /// The widest attention head.
    pub const MAX_HEAD_DIM: usize = 128;
}

/// Mixes the positions, and then transforms each, or does only one of the two. Both add to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it is")]
pub struct Layer {
    pub mixer: Option<Mixer>,
    pub ffn: Option<Ffn>,
    pub norms: Norms,
    /// What both outputs are multiplied by as they are added.
    pub residual_scale: f32,
    /// One value, which the whole stream is multiplied by at the layer's end.
    pub stream_scale: Option<&'static str>,
}

/// Per-layer embeddings. A layer's own is gated by the residual stream, projected, normalised and added to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputs {
    /// Of one layer's.
    pub width: usize,
    /// Their table.
    pub table: &'static str,
    /// The projection of the token's embedding that is added to them, and its norm.
    pub projection: [&'static str; 2],
    /// A layer's gate, projection and norm.
    pub in_layer: [&'static str; 3],
}

/// How a position sees those before it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it is")]
pub enum Mixer {
    Attention(Attention),
    Latent(LatentAttention),
    Linear(LinearAttention),
}

/// A layer's norms. An encoder has only those after.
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
    /// One tensor has an output of each, and then the next of each.
    Interleaved(&'static str),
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
    /// Whether each of those is one norm over all the heads.
    pub norm_spans_heads: bool,
    /// Whether each value head has an RMSNorm too, with no scales.
    pub normalizes_values: bool,
    /// For each head, a score that counts in its softmax but has no value.
    pub sinks: Option<&'static str>,
    /// If not, it has only queries, for the keys and values of the last layer before it that is of its type and does.
    pub caches: bool,
    /// Whether each head of the query projection is followed by as many logits, whose sigmoids multiply its output.
    pub has_output_gate: bool,
    /// The output projection.
    pub out: &'static str,
    /// Whether that adds a bias.
    pub has_out_bias: bool,
    /// How many positions a query sees, its own included, if not all.
    pub window: Option<Tokens>,
    /// Which of the model's rotary embeddings it has.
    pub rope: usize,
    /// What the scores are multiplied by, beside the usual `1 / sqrt(head_dim)`.
    pub query_scale: f32,
}

/// Multi-head latent attention, with DeepSeek's names. All heads' keys and values come from one short vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentAttention {
    /// Query heads.
    pub heads: usize,
    /// Width of the compressed queries.
    pub query_rank: usize,
    /// Width of the compressed keys and values.
    pub rank: usize,
    /// Width of the part of a query or a key that does not turn.
    pub nope_dim: usize,
    /// Width of the rest, which all the keys share.
    pub rope_dim: usize,
    /// Width of a value.
    pub value_dim: usize,
    /// What the scores are multiplied by, beside the usual `1 / sqrt(nope_dim + rope_dim)`.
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

impl<const N: usize> Names<N> {
    /// Another tensor, which is laid out as this one tensor is.
    pub(crate) fn renamed(self, name: &'static str) -> Self {
        if let Self::Interleaved(_) = self { Self::Interleaved(name) } else { Self::Fused(name) }
    }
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

impl Model {
    /// The attention of each layer that has one.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers
            .iter()
            .filter_map(|layer| if let Some(Mixer::Attention(it)) = &layer.mixer { Some(it) } else { None })
    }

    /// The same, for a family to change.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut Attention> {
        self.layers
            .iter_mut()
            .filter_map(|layer| if let Some(Mixer::Attention(it)) = &mut layer.mixer { Some(it) } else { None })
    }

    /// The same model, if its checkpoint has each layer's experts in two tensors.
    pub fn with_stacked_experts(mut self) -> Self {
        for layer in &mut self.layers {
            if let Some(Ffn::Experts(Moe { expert, stacked: Some([gate_up, down]), .. })) = &mut layer.ffn {
                (expert.gate_up, expert.down) = (Names::Fused(gate_up), down);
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
