//! Linear attention, which keeps a matrix for each head in place of its keys and values.
//!
//! A token's queries, keys and values pass a causal depthwise convolution and SiLU. For each value head, with `S` its
//! matrix and `dt = softplus(a + dt_bias)`, `S` is multiplied by `exp(-exp(A_log) dt)`, and then:
//!
//! ```text
//! Gated DeltaNet    S += k (sigmoid(b) (v - S'k))'    output = rms_norm(S'q) silu(z)
//! Mamba-2           S += k (dt v)'                    output = (S'q + D v) silu(z)
//! ```
//!
//! A gated DeltaNet first scales its keys to length 1, and its queries to `1 / sqrt(key_dim)`. Mamba-2 calls q, k and v
//! C, B and x, and its key heads groups. Its convolution has a bias, and a norm of each group's outputs follows.

/// How a token is written to the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "see the module")]
pub enum LinearRule {
    GatedDelta,
    Mamba2,
}

/// The layer, and what its tensors are called.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearAttention {
    /// Its sizes.
    pub heads: LinearHeads,
    /// The projections of its input.
    pub inputs: LinearInputs,
    /// The convolution.
    pub convolution: &'static str,
    /// `A_log` and `dt_bias`.
    pub decay: [&'static str; 2],
    /// The RMSNorm of the output. Its scales are stored as they are used.
    pub norm: &'static str,
    /// The output projection.
    pub out: &'static str,
}

/// How a checkpoint has the projections to q, k, v and z, and those to b and a.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each tensor is named for what it has")]
pub enum LinearInputs {
    /// All heads of one come before any of the next.
    Apart { qkv: &'static str, z: &'static str, gates: [&'static str; 2] },
    /// All that belongs to one key head comes before anything of the next.
    ByKeyHead { qkvz: &'static str, gates: &'static str },
    /// One tensor has z, v, k, q and a. The other is `D`.
    Mamba { all: &'static str, skip: &'static str },
}

/// The sizes of linear attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearHeads {
    /// Which it is.
    pub rule: LinearRule,
    /// Query and key heads, each shared by a group of value heads.
    pub key_heads: usize,
    /// Value heads.
    pub value_heads: usize,
    /// Width of a query head and of a key head.
    pub key_dim: usize,
    /// Width of a value head.
    pub value_dim: usize,
    /// How many positions the convolution sees.
    pub taps: usize,
}

impl LinearHeads {
    /// Added to the squared length of a query or a key.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The value heads to a key head.
    pub fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Width of all the key heads together, and of all the query heads.
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    /// Width of all the value heads together, and of z.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Width of q, k and v, which are convolved. z comes after them.
    pub fn convolved_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The values of q, k and v that one value head takes of a token.
    pub fn channels(self) -> usize {
        2 * self.key_dim + self.value_dim
    }

    /// Where those are in a row.
    pub fn columns(self, head: usize) -> [std::ops::Range<usize>; 3] {
        let (key, value) = (head / self.group() * self.key_dim, 2 * self.key_width() + head * self.value_dim);
        let keys = |first: usize| first + key..first + key + self.key_dim;
        [keys(0), keys(self.key_width()), value..value + self.value_dim]
    }

    /// The values that a value head keeps of a sequence: its matrix, and the convolution's latest inputs.
    /// It has its own copy of those of its key head, so that no head waits for another.
    pub fn head_state(self) -> usize {
        self.key_dim * self.value_dim + (self.taps - 1) * self.channels()
    }
}
