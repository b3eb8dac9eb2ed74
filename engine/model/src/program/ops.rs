//! A program's operations. Each is as coarse as a fused kernel.

use super::{CacheGroup, GemmKind, Lora, Operand, Param, Projection};
use crate::{Activation, Heads, MAX_POSITIONS, Pooling, Routing, Tokens};

/// One step of the work, on every row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it does")]
pub enum Op {
    /// Fills the residual stream with the embeddings times `scale`, and `Normed` with their `norm`.
    /// The rows of other shards' tokens are zeros.
    Embed {
        scale: f32,
        norm: Param,
    },
    /// Fills `LayerInputs` with each token's row of their table, times `scale`.
    EmbedLayers {
        scale: f32,
    },
    /// Adds what the rows' adapters add to their embeddings.
    EmbedLora(Lora),
    /// Fills an encoder's residual stream with the sum of the embeddings of each token, its position and its type.
    EmbedInput {
        positions: Param,
        types: Param,
    },
    Normalize(Normalize),
    LayerNorm(LayerNorm),
    GroupNorm(GroupNorm),
    Linear(Linear),
    ProjectHeads(ProjectHeads),
    Attend(Attend),
    Bidirectional(Bidirectional),
    Activate(Activate),
    Gate(Gating),
    Recur(Recur),
    Experts(Experts),
    /// Sums a value over the shards.
    AllReduce(Operand),
}

/// Fills `Normed` with an RMSNorm of the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// If there is one, `Projected` is first added to the stream.
    pub update: Option<Update>,
    /// The norm's scales. With none, `Normed` is the stream as it is.
    pub norm: Option<Param>,
}

/// What is done to `Projected` as it is added to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// The scales of an RMSNorm of it.
    pub norm: Option<Param>,
    /// What it is then multiplied by.
    pub scale: f32,
    /// What is added besides.
    pub bias: Option<Param>,
    /// One value, which the whole stream is then multiplied by.
    pub stream_scale: Option<Param>,
}

/// Replaces the residual stream by its LayerNorm, and fills `Normed` with that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerNorm {
    /// What is added to the stream first.
    pub bias: Option<Param>,
    /// What the normalised values are multiplied by.
    pub scales: Param,
    /// What is then added.
    pub shifts: Param,
}

/// Attention from each row to all the rows of its input, from `Qkv` to `Attended`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bidirectional {
    /// Its sizes. Each head has keys and values of its own.
    pub heads: Heads,
    /// What is added to the heads. That of the keys changes no softmax, and that of the values is added to the result.
    pub bias: Param,
}

/// Adds a bias to `Intermediate`, and applies an activation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "see above")]
pub struct Activate {
    pub bias: Param,
    pub activation: Activation,
}

/// The columns of an operand, from one of them on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "see above")]
pub struct Columns {
    pub operand: Operand,
    pub first: usize,
}

impl From<Operand> for Columns {
    fn from(operand: Operand) -> Self {
        Self { operand, first: 0 }
    }
}

/// An RMSNorm of each of some runs of columns, which lie side by side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    /// Where they are.
    pub input: Columns,
    /// Where they go, which may be the same.
    pub output: Columns,
    /// How many there are.
    pub groups: usize,
    /// Of each.
    pub width: usize,
    /// The scales.
    pub scales: Param,
    /// From one group's scales to the next one's, which is 0 if they share them.
    pub scales_pitch: usize,
    /// Added to the mean square.
    pub epsilon: f32,
    /// What is added to the result. It may be the output too.
    pub add: Option<Operand>,
    /// Where the mean square comes from.
    pub squares: Squares,
}

/// A group that is spread over the shards takes two passes, with a sum over the shards between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Squares {
    /// It is all here.
    Own,
    /// The first pass only puts its part of the mean in this column of `Squares`.
    Store(usize),
    /// The second takes the mean from there.
    Load(usize),
}

/// A GEMM.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "output = input x transposed(weights)")]
pub struct Linear {
    pub kind: GemmKind,
    pub weights: Param,
    pub input: Operand,
    /// How many values of each row of the input count.
    pub inputs: usize,
    pub output: Operand,
    pub epilogue: Epilogue,
    /// What a row's adapter adds to its sums, before any gate.
    pub lora: Option<Lora>,
}

/// What becomes of a GEMM's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// They replace the output.
    Store,
    /// They are added to it.
    Accumulate,
    /// They go through the program's [`Gate`](crate::Gate), and the result takes the place of the first of them.
    Gate,
}

/// A GEMM for each head, with weights of its own, from the start of its part of the input to that of the output.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each pair is for the input and the output")]
pub struct ProjectHeads {
    pub weights: Param,
    pub heads: usize,
    pub operands: [Operand; 2],
    pub widths: [usize; 2],
    /// From one head to the next.
    pub pitches: [usize; 2],
}

/// Biases, normalises and turns the heads in `qkv`, caches the keys and values, and fills `attended`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    /// Its sizes.
    pub heads: Heads,
    /// Its input.
    pub qkv: Operand,
    /// Its output.
    pub attended: Operand,
    /// Which layer of the cache.
    pub layer: usize,
    /// The group that has it.
    pub group: CacheGroup,
    /// Which layer of that group.
    pub copy: usize,
    /// If not, it has only queries, for the keys and values that an earlier layer has cached.
    pub caches: bool,
    /// What is added to the heads.
    pub bias: Option<Param>,
    /// The RMSNorm of each query head and each key head.
    pub qk_norm: Option<Param>,
    /// Whether each value head has one too, with no scales.
    pub normalizes_values: bool,
    /// For each head, a score that counts in its softmax but has no value.
    pub sinks: Option<Param>,
    /// Which rotary embedding.
    pub rope: usize,
    /// What the scores are multiplied by, beside the usual `1 / sqrt(head_dim)`.
    pub query_scale: f32,
    /// How many positions a query sees, its own included.
    pub window: Tokens,
    /// In latent attention, where it finds what `qkv` lacks.
    pub latent: Option<Latent>,
}

/// `qkv` has only the start of each query. The ends of the queries and of the key turn, in pairs of neighbours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    /// How much of a head does not turn. As much of the key is the value.
    pub rank: usize,
    /// The key.
    pub key: Columns,
    /// The end of the first query.
    pub queries: Columns,
    /// From there to the end of the next.
    pub query_pitch: usize,
}

impl Attend {
    /// The window of a layer that has none.
    pub const NO_WINDOW: Tokens = Tokens(MAX_POSITIONS);
}

/// Multiplies one operand by another, value by value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gating {
    /// What is multiplied, in place.
    pub target: Operand,
    /// What by.
    pub other: Columns,
    /// How.
    pub by: GateBy,
}

/// In the order of `kernels/rows.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateBy {
    /// The target goes through the program's activation first.
    Activation,
    /// The other goes through a sigmoid first.
    Sigmoid,
    /// The same, where it is one column in `f32`, for all of a row of what SwiGLU gives.
    RowSigmoid,
}

/// Takes each sequence's state through its rows of `LinearIn` and `LinearGates`, and fills `LinearOut`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recur {
    /// Which layer of the state's group.
    pub copy: usize,
    /// The convolution.
    pub convolution: Param,
    /// Its bias.
    pub bias: Option<Param>,
    /// `A_log` for each head, then `dt_bias`, and in Mamba-2 then `D`.
    pub decay: Param,
    /// In a gated DeltaNet, the RMSNorm of each head's output.
    pub norm: Option<Param>,
}

/// Sends each row of `input` to the experts that `RouterLogits` favours, and puts their weighted sum in `output`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// Which pair of formats its matrices have. All of a program's have the same sizes.
    pub variant: usize,
    /// Their input.
    pub input: Operand,
    /// Their output.
    pub output: Operand,
    /// Of both.
    pub width: usize,
    /// Their gate and up projections.
    pub gate_up: Param,
    /// Their down projections.
    pub down: Param,
    /// The biases of both.
    pub biases: Option<[Param; 2]>,
    /// The inner width of one.
    pub intermediate: usize,
    /// How many there are.
    pub count: usize,
    /// How many a row goes to. Of equal scores, the first counts as the higher.
    pub top_k: usize,
    /// How those are chosen and weighted.
    pub routing: Routing<Param>,
    /// If the last expert is shared, and so every row's last: whether the sigmoid of its logit weights it.
    pub shared: Option<bool>,
}

impl Experts {
    /// `count` and `top_k`, of the experts that are chosen among.
    pub fn routed(&self) -> (usize, usize) {
        (self.count - self.shared.iter().len(), self.top_k - self.shared.iter().len())
    }

    /// Its two GEMMs.
    pub fn gemms(&self) -> [GemmKind; 2] {
        [Projection::ExpertGateUp, Projection::ExpertDown]
            .map(|projection| GemmKind { projection, variant: self.variant })
    }
}

/// What a step gives for each of its sample requests.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it does")]
pub enum Head {
    Logits(OutputLayer),
    Pool(Pool),
}

/// Gives a vector for each input that ends in the step.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// What comes first in a decoder.
    pub normalize: Option<Normalize>,
    /// Each makes one row of the input's rows of `Normed`. They lie side by side in the first variant of `Pooled`.
    pub pooling: Vec<Pooling>,
    /// The layers on that.
    pub dense: Vec<Dense>,
    /// Where the vectors end up.
    pub output: Operand,
    /// The values in one.
    pub width: usize,
}

/// A layer on the pooled vectors, all in `f32`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "output = activation(weights x input + bias)")]
pub struct Dense {
    pub weights: Param,
    pub bias: Option<Param>,
    pub activation: Activation,
    pub input: Operand,
    pub output: Operand,
}

/// The last norm and the head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it does")]
pub struct OutputLayer {
    pub normalize: Normalize,
    pub head: Linear,
    /// If there is one, each logit becomes `cap * tanh(logit / cap)`.
    pub cap: Option<f32>,
}
