//! What a program holds: its weights, and the values that pass between its operations.
//!
//! Layers mostly have one shape. Where they differ, in a size or in a format, each has a *variant* with its own buffer.

use std::fmt;

use plimsoll_packed::WeightFormat;

/// What a matrix is multiplied for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Projection {
    /// Queries, keys and values.
    Qkv,
    /// The logits of the gate on attention's output.
    OutputGate,
    /// Attention's output.
    Out,
    /// Latent attention's compressed queries, its compressed keys and values, and the part of a key that turns.
    LatentIn,
    /// Its queries.
    QueryUp,
    /// For each of its heads, what takes a query to the compressed keys' space.
    KeyUp,
    /// For each of its heads, what takes the output from there.
    ValueUp,
    /// Linear attention's q, k, v and z.
    LinearIn,
    /// Its b and a.
    LinearGates,
    /// Its output.
    LinearOut,
    /// An MLP's gate, if it has one, and after whole vectors its up projection.
    GateUp,
    /// An MLP's output.
    Down,
    /// The logits of the experts.
    Router,
    /// The input of experts that are narrower than the residual stream.
    ExpertsIn,
    /// As `GateUp`, for each expert in turn.
    ExpertGateUp,
    /// As `Down`, for each expert in turn.
    ExpertDown,
    /// The output of those narrower experts.
    ExpertsOut,
    /// What a token's embedding adds to its per-layer inputs.
    LayerInputs,
    /// The gate on a layer's own input.
    LayerGate,
    /// What that adds to the residual stream.
    LayerOut,
    /// The logits of the tokens.
    Head,
}

/// What some weights are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The embedding table.
    Embedding,
    /// The table of each token's per-layer inputs.
    LayerEmbedding,
    /// A row for each output.
    Matrix(Projection),
    /// The scales of an RMSNorm of the residual stream's width.
    Norm,
    /// A column of the RMSNorm scales of a layer's query heads, and then of its key heads.
    HeadNorm,
    /// A column of the scales of any other RMSNorm.
    GroupNorm,
    /// A column with a value for each output or channel, which is added to it.
    Bias,
    /// Linear attention's convolution: a row for each channel, with the latest position's weight last.
    Convolution,
    /// A column with a value for each head, expert or layer, or with several such lists in turn.
    Scalars,
    /// A small matrix in `f32`: an encoder's positions or token types, or a dense layer on a pooled vector.
    Table,
}

/// The weights of one role that have one shape and one format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "see the module")]
pub struct ParamKind {
    pub role: Role,
    pub variant: usize,
}

/// The weights of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "these are the sizes of a run of equal matrices")]
pub struct ParamSpec {
    pub kind: ParamKind,
    pub copies: usize,
    pub rows: usize,
    pub width: usize,
    /// As the checkpoint has them.
    pub format: WeightFormat,
}

/// One matrix or vector of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    /// Its kind.
    pub kind: ParamKind,
    /// Which of that kind.
    pub copy: usize,
}

/// What a matrix with a row for each token of a step holds.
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
    /// The sums of squares of a norm whose input is spread over the shards.
    Squares,
    /// What [`Projection::LatentIn`] gives.
    LatentIn,
    /// The compressed queries, after their norm.
    QueryLatent,
    /// Latent attention's queries.
    Queries,
    /// Its heads' outputs.
    LatentOut,
    /// Linear attention's q, k, v and z.
    LinearIn,
    /// Its b and a.
    LinearGates,
    /// Its output.
    LinearOut,
    /// An MLP's gate and up activations.
    GateUp,
    /// The activations of an encoder's MLP.
    Intermediate,
    /// The output of a mixer or an FFN, where it cannot be added to the residual stream as it is.
    Projected,
    /// That of an MLP, while the experts beside it run.
    Beside,
    /// The logits of the experts.
    RouterLogits,
    /// The input of experts that are narrower than the residual stream.
    ExpertsIn,
    /// Their weighted sum.
    ExpertsOut,
    /// The inputs of all the layers, side by side.
    LayerInputs,
    /// What the token's embedding adds to those.
    LayerProjected,
    /// One layer's own, gated.
    LayerGate,
    /// The logits of the tokens, of all shards. It has rows only for a tile of sample requests.
    Logits,
    /// A row for each input that ends in the step: its pooled vector, or what an even number of dense layers make of it.
    Pooled,
    /// What an odd number do.
    Dense,
}

/// A value of one width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "see the module")]
pub struct Operand {
    pub value: Value,
    pub variant: usize,
}

/// The size of an [`Operand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueSpec {
    /// Which.
    pub operand: Operand,
    /// Of a row, in whole vectors.
    pub width: usize,
}

/// The GEMMs of one projection that differ only in their layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "see the module")]
pub struct GemmKind {
    pub projection: Projection,
    pub variant: usize,
}

impl From<Role> for ParamKind {
    fn from(role: Role) -> Self {
        Self { role, variant: 0 }
    }
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self { value, variant: 0 }
    }
}

impl From<Projection> for GemmKind {
    fn from(projection: Projection) -> Self {
        Self { projection, variant: 0 }
    }
}

impl Role {
    /// Whether it is norms, biases or the like: weights so few that they are kept in `f32`.
    pub fn is_vector(self) -> bool {
        match self {
            Self::Norm | Self::HeadNorm | Self::GroupNorm | Self::Bias | Self::Convolution | Self::Scalars => true,
            Self::Table => true,
            Self::Embedding | Self::LayerEmbedding | Self::Matrix(_) => false,
        }
    }

    /// Whether it is one of the layers' large matrices, which are what is quantised. A checkpoint's head may be too.
    pub fn is_quantizable(self) -> bool {
        use Projection::*;
        let Self::Matrix(projection) = self else { return false };
        match projection {
            Qkv | OutputGate | Out | LatentIn | QueryUp | LinearIn | LinearOut => true,
            GateUp | Down | ExpertsIn | ExpertGateUp | ExpertDown | ExpertsOut => true,
            KeyUp | ValueUp | LinearGates | Router | LayerInputs | LayerGate | LayerOut | Head => false,
        }
    }
}

impl Value {
    /// Whether it needs 32 bits, even where other values have 16.
    pub fn is_f32(self) -> bool {
        use Value::*;
        match self {
            Residual | Squares | LinearGates | Projected | Beside | RouterLogits | LayerProjected | Logits => true,
            Pooled | Dense => true,
            Intermediate | Normed | Qkv | Attended | OutputGate | LatentIn | QueryLatent | Queries | LatentOut => false,
            LinearIn | LinearOut | GateUp | ExpertsIn | ExpertsOut | LayerInputs | LayerGate => false,
        }
    }
}

/// Its name in snake case. Stored configs have it.
impl fmt::Display for Projection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = String::new();
        for letter in format!("{self:?}").chars() {
            name.extend((letter.is_uppercase() && !name.is_empty()).then_some('_'));
            name.push(letter.to_ascii_lowercase());
        }
        out.pad(&name)
    }
}

impl fmt::Display for GemmKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.variant {
            0 => self.projection.fmt(out),
            later => out.pad(&format!("{}_{}", self.projection, later + 1)),
        }
    }
}
