//! One shard of a model, as buffers and the operations on them. An operation is as coarse as a fused kernel.

use std::fmt;
use std::ops::Range;

use crate::tensors::Part;
use crate::{DeltaHeads, Dtype, Gate, Heads, MAX_POSITIONS, Rope, Shard, Tokens};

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
    /// What gives the logits of the rows that are sampled.
    pub output_layer: OutputLayer,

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
    /// If the [quantisable](Role::is_quantizable) matrices are in 4 bits, how many inputs share a scale.
    pub int4_group: Option<usize>,
    pub(crate) parts: Vec<Part>,
}

/// What a matrix is multiplied for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Projection {
    /// Queries, keys and values.
    Qkv,
    /// The logits of the gate on attention's output.
    OutputGate,
    /// Attention's output.
    Out,
    /// A gated DeltaNet's q, k, v and z.
    DeltaIn,
    /// Its b and a.
    DeltaGates,
    /// Its output.
    DeltaOut,
    /// An MLP's gate, and after whole vectors its up projection.
    GateUp,
    /// An MLP's output.
    Down,
    /// The logits of the experts.
    Router,
    /// As `GateUp`, for each expert in turn.
    ExpertGateUp,
    /// As `Down`, for each expert in turn.
    ExpertDown,
    /// The logits of the tokens.
    Head,
}

/// A kind of weights. All of one kind have one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The embedding table.
    Embedding,
    /// The scales of an RMSNorm of the residual stream's width.
    Norm,
    /// A column of the RMSNorm scales of a layer's query heads, and then of its key heads.
    HeadNorm,
    /// What a layer adds to its queries, keys and values: a column, with a row for each output.
    QkvBias,
    /// A gated DeltaNet's convolution: a row for each channel, with the latest position's weight last.
    Convolution,
    /// A column of its `A_log`, and then of its `dt_bias`.
    Decay,
    /// The RMSNorm scales of each of its heads.
    DeltaNorm,
    /// A row for each output.
    Matrix(Projection),
}

/// The weights of one role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "these are the sizes of a run of equal matrices")]
pub struct ParamSpec {
    pub role: Role,
    pub copies: usize,
    pub rows: usize,
    pub width: usize,
}

/// One matrix or vector of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    /// Its kind.
    pub role: Role,
    /// Which of that kind.
    pub copy: usize,
}

/// A matrix with a row for each token of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    /// The residual stream.
    Residual,
    /// The residual stream after a norm.
    Normed,
    /// The queries, keys and values.
    Qkv,
    /// The output of attention.
    Attended,
    /// The logits of its gate.
    OutputGate,
    /// A gated DeltaNet's q, k, v and z.
    DeltaIn,
    /// Its b and a.
    DeltaGates,
    /// Its output.
    DeltaOut,
    /// An MLP's gate and up activations.
    GateUp,
    /// The output of a mixer or an FFN, where it cannot be added to the residual stream as it is.
    Projected,
    /// The logits of the experts.
    RouterLogits,
    /// The logits of the tokens, of all shards. It has rows only for a tile of sample requests.
    Logits,
}

/// The size of a [`Value`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueSpec {
    /// Which.
    pub value: Value,
    /// Of a row, in whole vectors.
    pub width: usize,
}

/// Layers whose keys and values are kept by one policy. They share a pool of blocks, and a sequence's block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheGroup {
    /// Every position is kept. It also has the token ids, so it is there even with no layer.
    Paged,
    /// What has left the window is freed.
    Window,
}

/// What is kept of a sequence: keys and values in blocks, and perhaps a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    /// The layers that have keys and values in it.
    pub layers: usize,
    /// Their sizes.
    pub heads: Heads,
    /// How many of them are in the window's group.
    pub window_layers: usize,
    /// The longest window of those.
    pub window: Option<Tokens>,
    /// The layers that keep a state instead, if any do.
    pub state: Option<StateSpec>,
}

/// The group of the layers that keep one size of a sequence, however long it is. That cannot be rewound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSpec {
    /// How many there are.
    pub layers: usize,
    /// Their sizes.
    pub heads: DeltaHeads,
}

impl StateSpec {
    /// The `f32` values of one slot, in one layer.
    pub fn width(self) -> usize {
        self.heads.value_heads * self.heads.head_state()
    }
}

impl CacheSpec {
    /// The groups that have layers, and how many each has.
    pub fn groups(self) -> impl Iterator<Item = (CacheGroup, usize)> + Clone {
        let all = [(CacheGroup::Paged, self.layers - self.window_layers), (CacheGroup::Window, self.window_layers)];
        all.into_iter().filter(|(_, layers)| *layers > 0)
    }
}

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
    Normalize(Normalize),
    Linear(Linear),
    Attend(Attend),
    /// Multiplies `Attended` by the sigmoid of `OutputGate`.
    GateOutput,
    Delta(Delta),
    Experts(Experts),
    /// Sums a value over the shards.
    AllReduce(Value),
}

/// Fills `Normed` with an RMSNorm of the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    /// If there is one, `Projected` is first added to the stream.
    pub update: Option<Update>,
    /// The norm's scales.
    pub norm: Param,
}

/// What is done to `Projected` as it is added to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// The scales of an RMSNorm of it.
    pub norm: Option<Param>,
    /// What it is then multiplied by.
    pub scale: f32,
}

/// A GEMM.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "output = input x transposed(weights)")]
pub struct Linear {
    pub projection: Projection,
    pub weights: Param,
    pub input: Value,
    /// How many values of each row of the input count.
    pub inputs: usize,
    pub output: Value,
    pub epilogue: Epilogue,
}

/// What becomes of a GEMM's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// They replace the output.
    Store,
    /// They are added to it.
    Accumulate,
    /// The first half of a row is a gate for the second, and the result takes its place.
    Gate,
}

/// Biases, normalises and turns the heads in `Qkv`, caches the keys and values, and fills `Attended`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attend {
    /// Which layer of the cache.
    pub layer: usize,
    /// The group that has it.
    pub group: CacheGroup,
    /// Which layer of that group.
    pub copy: usize,
    /// What is added to the heads.
    pub bias: Option<Param>,
    /// The RMSNorm of each query head and each key head.
    pub qk_norm: Option<Param>,
    /// Which rotary embedding.
    pub rope: usize,
    /// What the scores are multiplied by, beside the usual `1 / sqrt(head_dim)`.
    pub query_scale: f32,
    /// How many positions a query sees, its own included.
    pub window: Tokens,
}

/// Takes each sequence's state through its rows of `DeltaIn` and `DeltaGates`, and fills `DeltaOut`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each role says what it is")]
pub struct Delta {
    /// Which layer of the state's group.
    pub copy: usize,
    pub convolution: Param,
    pub decay: Param,
    pub norm: Param,
}

/// Sends each row of `Normed` to the experts that `RouterLogits` favours, and puts their weighted sum in `Projected`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// Their gate and up projections.
    pub gate_up: Param,
    /// Their down projections.
    pub down: Param,
    /// The inner width of one.
    pub intermediate: usize,
    /// How many there are.
    pub count: usize,
    /// How many a row goes to. Of equal logits, the first counts as the higher.
    pub top_k: usize,
    /// Whether the softmax is over those alone, and not over all.
    pub renormalizes: bool,
    /// Whether the last expert is shared: it is every row's last, and is weighted by the sigmoid of its logit.
    pub has_shared: bool,
}

impl Experts {
    /// `count` and `top_k`, of the experts that are chosen among.
    pub fn routed(&self) -> (usize, usize) {
        (self.count - usize::from(self.has_shared), self.top_k - usize::from(self.has_shared))
    }
}

/// The last norm and the head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each type says what it does")]
pub struct OutputLayer {
    pub normalize: Normalize,
    pub head: Linear,
}

impl Role {
    /// Whether it is norms, biases or the like: weights so few that they are kept in `f32`.
    pub fn is_vector(self) -> bool {
        match self {
            Self::Norm | Self::HeadNorm | Self::QkvBias | Self::Convolution | Self::Decay | Self::DeltaNorm => true,
            Self::Embedding | Self::Matrix(_) => false,
        }
    }

    /// Whether it is one of the layers' matrices that a quantised model keeps in 4 bits or 8.
    pub fn is_quantizable(self) -> bool {
        use Projection::*;
        match self {
            Self::Matrix(Qkv | OutputGate | Out | DeltaIn | DeltaOut) => true,
            Self::Matrix(GateUp | Down | ExpertGateUp | ExpertDown) => true,
            Self::Matrix(DeltaGates | Router | Head) | Self::Embedding => false,
            Self::Norm | Self::HeadNorm | Self::QkvBias | Self::Convolution | Self::Decay | Self::DeltaNorm => false,
        }
    }
}

impl Value {
    /// Whether it needs 32 bits, even where other values have 16.
    pub fn is_f32(self) -> bool {
        match self {
            Self::Residual | Self::Projected | Self::DeltaGates | Self::RouterLogits | Self::Logits => true,
            Self::Normed | Self::Qkv | Self::Attended | Self::OutputGate | Self::GateUp => false,
            Self::DeltaIn | Self::DeltaOut => false,
        }
    }
}

impl Attend {
    /// The window of a layer that has none.
    pub const NO_WINDOW: Tokens = Tokens(MAX_POSITIONS);
}

impl fmt::Display for Projection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Qkv => "qkv",
            Self::OutputGate => "output_gate",
            Self::Out => "out",
            Self::DeltaIn => "delta_in",
            Self::DeltaGates => "delta_gates",
            Self::DeltaOut => "delta_out",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Router => "router",
            Self::ExpertGateUp => "expert_gate_up",
            Self::ExpertDown => "expert_down",
            Self::Head => "head",
        })
    }
}

impl Program {
    /// The operations of a step, before its output layer.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.embed.iter().chain(self.layers.iter().flatten())
    }

    /// Every GEMM of a step but the experts', the head's last.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let in_layers = self.ops().filter_map(|op| if let Op::Linear(linear) = op { Some(linear) } else { None });
        in_layers.chain([&self.output_layer.head])
    }

    /// The attention of each layer of the cache.
    pub fn attends(&self) -> impl Iterator<Item = &Attend> {
        self.ops().filter_map(|op| if let Op::Attend(attend) = op { Some(attend) } else { None })
    }

    /// The recurrence of each layer that keeps a state.
    pub fn deltas(&self) -> impl Iterator<Item = &Delta> {
        self.ops().filter_map(|op| if let Op::Delta(delta) = op { Some(delta) } else { None })
    }

    /// Each mixture of experts. They all have the same sizes.
    pub fn experts(&self) -> impl Iterator<Item = &Experts> {
        self.ops().filter_map(|op| if let Op::Experts(experts) = op { Some(experts) } else { None })
    }

    /// How many layers it takes, from the first, to meet every kind of weights. The rest only repeat their kernels.
    pub fn distinct_layers(&self) -> usize {
        let first_of = |spec: &ParamSpec| self.parts.iter().find(|part| part.place.param.role == spec.role)?.layer;
        self.params.iter().filter_map(first_of).max().map_or(1, |last| last + 1)
    }
}
