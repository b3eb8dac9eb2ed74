//! The kinds of buffer that a back end holds, and the measures of one.

use plimsoll_model::{CacheGroup, Operand, Param, ParamKind, Role, Value};

use crate::{Bytes, Item};

/// cuBLASLt assumes this alignment, and it is a whole number of cache lines.
const ALIGNMENT: Bytes = Bytes(256);

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// Weights.
    Param(ParamKind),
    /// What passes between a program's operations.
    Value(Operand),
    /// A slot of LoRA adapters.
    Adapters,
    /// For each row, what each slot's `A` makes of its input.
    Shrunk,
    /// The cached keys of each layer of a group.
    Keys(CacheGroup),
    /// The cached values of each.
    Values(CacheGroup),
    /// The slots of each layer that keeps a state.
    States,
    /// The id of each cached token, for the penalties.
    CachedTokens,
    /// The cosines and sines of a step's positions: for each row, those of each rotary embedding.
    Rotation,
    /// For each row, the experts that it goes to.
    Routes,
    /// The inner activations of the experts.
    ExpertHidden,
    /// Their outputs.
    ExpertOutput,
    /// On a GPU, the tiles of rows that have one expert.
    ExpertTiles,
    /// For each row of the tile, the logits after penalties, and on the CPU the sampler's weights.
    Sampler,
    /// On a GPU, the frequencies of each rotary embedding.
    Frequencies,
    /// On a GPU, a step's tokens, positions, sample requests, block tables, biases and masks.
    StepInputs,
    /// On a GPU, each head's attention to one split of its keys.
    Partials,
    /// On a GPU, what linear attention works out for the rows of a prompt before it needs their state.
    Prepared,
    /// On a GPU, how many splits are done, of a KV head's keys or of a GEMM's tile.
    Arrivals,
    /// On a GPU, the scratch of cuBLASLt, or the partial sums of a GEMM's splits.
    GemmWorkspace,
    /// On a GPU, some outputs of a quantised matrix in 16 bits, for cuBLASLt.
    Unpacked,
    /// On a GPU, where the cache is: the keys and values of each layer, the tokens, and each layer's states.
    CacheAddresses,
    /// On a GPU, the token and log probability of each sample request.
    Sampled,
    /// On a GPU, the likeliest tokens of each sample request.
    Alternatives,
}

impl From<Role> for BufferKind {
    fn from(role: Role) -> Self {
        Self::Param(role.into())
    }
}

impl From<Value> for BufferKind {
    fn from(value: Value) -> Self {
        Self::Value(value.into())
    }
}

impl From<ParamKind> for BufferKind {
    fn from(kind: ParamKind) -> Self {
        Self::Param(kind)
    }
}

impl From<Param> for BufferKind {
    fn from(param: Param) -> Self {
        Self::Param(param.kind)
    }
}

impl From<Operand> for BufferKind {
    fn from(operand: Operand) -> Self {
        Self::Value(operand)
    }
}

impl BufferKind {
    pub(crate) fn item(self) -> Item {
        use BufferKind::*;
        match self {
            Param(_) | Frequencies => Item::Weights,
            Keys(_) | Values(_) | CachedTokens => Item::KvCache,
            States => Item::States,
            Adapters => Item::Adapters,
            Value(Operand { value: plimsoll_model::Value::Logits, .. }) => Item::Logits,
            Value(_) | Shrunk | Rotation | Routes | ExpertHidden | ExpertOutput | ExpertTiles => Item::Activations,
            StepInputs | Partials | Prepared | Arrivals | GemmWorkspace | Unpacked | CacheAddresses => {
                Item::Activations
            }
            Sampler | Sampled | Alternatives => Item::Sampler,
        }
    }

    /// Whether it is the KV cache or the states, which a GPU allocates last and by themselves.
    pub fn is_cache(self) -> bool {
        matches!(self.item(), Item::KvCache | Item::States)
    }
}

/// A run of equal matrices, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// What it holds.
    pub kind: BufferKind,
    /// How many matrices there are: often one a layer.
    pub copies: usize,
    /// Rows of one matrix.
    pub rows: usize,
    /// Values in one row.
    pub width: usize,
    /// The size of one value.
    pub value_size: Bytes,
    /// Where the first matrix starts in the arena.
    pub offset: Bytes,
}

impl Buffer {
    /// The size of one matrix.
    pub fn size(&self) -> Bytes {
        self.value_size * self.rows * self.width
    }

    /// From the start of one matrix to the start of the next.
    pub fn stride(&self) -> Bytes {
        self.size().rounded_up(ALIGNMENT)
    }

    /// The size of all the matrices.
    pub fn total(&self) -> Bytes {
        self.stride() * self.copies
    }
}
