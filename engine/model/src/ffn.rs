//! A layer's feed-forward network: an MLP, or a mixture of experts.

use crate::Names;

/// A layer's feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, clippy::large_enum_variant, reason = "each type says what it is, and a model has few")]
pub enum Ffn {
    Dense(Mlp),
    Experts(Moe),
}

/// An MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    /// Its inner width.
    pub intermediate: usize,
    /// The gate and the up projection. With no gate, it is fused and has only the latter.
    pub gate_up: Names<2>,
    /// The down projection.
    pub down: &'static str,
}

/// The activation of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// `silu(gate) up`, as in SwiGLU.
    Silu,
    /// `gelu(gate) up`, in the approximation by tanh.
    GeluTanh,
    /// `g sigmoid(1.702 g) (u + 1)`, where `g` is the gate but at most 7, and `u` is the up projection within 7 of 0.
    ClampedSwiglu,
    /// `max(up, 0)²`, with no gate.
    Relu2,
}

impl Gate {
    /// How many projections it takes.
    pub const fn inputs(self) -> usize {
        if matches!(self, Self::Relu2) { 1 } else { 2 }
    }
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moe {
    /// The matrix that gives the logits. It is never quantised in memory.
    pub router: &'static str,
    /// One expert. `{}` in a name stands for its number. Without that, one tensor has all the experts in turn.
    pub expert: Mlp,
    /// Two such tensors, which some checkpoints have in place of those.
    pub stacked: Option<[&'static str; 2]>,
    /// Whether a tensor that is not quantised has a row for each input.
    pub is_transposed: bool,
    /// The biases of an expert's two matrices.
    pub biases: Option<[&'static str; 2]>,
    /// How many there are.
    pub count: usize,
    /// How many a token goes to.
    pub top_k: usize,
    /// How those are chosen and weighted.
    pub routing: Routing<&'static str>,
    /// What every token goes through besides.
    pub shared: Option<Shared>,
    /// If the experts' input and output are narrower than the residual stream: how wide, and the projections there and back.
    pub latent: Option<(usize, [&'static str; 2])>,
}

/// A token goes to the experts whose scores are highest, and those weight them. `T` stands for a value for each expert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing<T> {
    /// Whether a score is the sigmoid of a logit, and not the softmax.
    pub is_sigmoid: bool,
    /// Whether the weights are made to add up to 1.
    pub renormalizes: bool,
    /// What they are then multiplied by.
    pub scale: f32,
    /// The experts are in so many groups, and chosen from so many: those whose best two have the highest sum.
    pub groups: (usize, usize),
    /// Added to the logits.
    pub logit_bias: Option<T>,
    /// Added to the scores for the choice, but not for the weights.
    pub choice_bias: Option<T>,
    /// What each expert's weight is multiplied by at last.
    pub expert_scales: Option<T>,
}

impl<T> Routing<T> {
    /// A softmax over the chosen experts.
    pub const SOFTMAX: Self = Self {
        is_sigmoid: false,
        renormalizes: true,
        scale: 1.0,
        groups: (1, 1),
        logit_bias: None,
        choice_bias: None,
        expert_scales: None,
    };

    /// The same, with `each` of those values in another form.
    pub fn map<U>(self, mut each: impl FnMut(T) -> U) -> Routing<U> {
        let Self { is_sigmoid, renormalizes, scale, groups, .. } = self;
        let [logit_bias, choice_bias, expert_scales] =
            [self.logit_bias, self.choice_bias, self.expert_scales].map(|it| it.map(&mut each));
        Routing { is_sigmoid, renormalizes, scale, groups, logit_bias, choice_bias, expert_scales }
    }
}

/// An MLP that is not chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant says what it has")]
pub enum Shared {
    /// One more expert of the same size. With a `gate`, which is one row, the sigmoid of that logit weights it.
    Expert { mlp: Mlp, gate: Option<&'static str> },
    /// The same, of any size and format, in GEMMs of its own.
    Beside { mlp: Mlp, gate: Option<&'static str> },
    /// Of any size, where the router and the experts have `norms` of their own before them, and both outputs one after.
    Normed { mlp: Mlp, norms: [&'static str; 4] },
}

impl Shared {
    /// The same MLP, in GEMMs of its own.
    pub(crate) fn apart(self) -> Self {
        if let Self::Expert { mlp, gate } = self { Self::Beside { mlp, gate } } else { self }
    }
}
