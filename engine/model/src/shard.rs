//! Tensor parallelism: which part of a model each GPU has.

use std::ops::Range;

use crate::{Attention, Heads, LinearHeads, Mixer, Model};

/// How many GPUs can share a model.
pub const GPU_COUNTS: [usize; 4] = [1, 2, 4, 8];

/// One GPU's part of every layer: some heads, some of each MLP and each expert, and some of the vocabulary.
///
/// Every shard has the same sizes. Where one does not divide, the last ranges are short or empty, and the rest of those
/// GPUs' matrices is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Which GPU, from 0.
    pub rank: usize,
    /// Of how many.
    pub gpus: usize,
}

/// The model does not divide among the GPUs.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the model cannot be sharded over {given} GPUs: use a count among {possible:?}")]
pub struct Indivisible {
    /// The count asked for.
    pub given: usize,
    /// The counts that divide the model.
    pub possible: Vec<usize>,
}

impl Shard {
    /// All of a model.
    pub const WHOLE: Self = Self { rank: 0, gpus: 1 };

    /// That of GPU `rank` among `gpus`. A count that cannot divide the model is refused, with those that can.
    pub fn new(model: &Model, rank: usize, gpus: usize) -> Result<Self, Indivisible> {
        let divides = |&gpus: &usize| Self::divides(model, gpus);
        match GPU_COUNTS.contains(&gpus) && divides(&gpus) {
            true => Ok(Self { rank, gpus }),
            false => Err(Indivisible { given: gpus, possible: GPU_COUNTS.into_iter().filter(divides).collect() }),
        }
    }

    /// Neither a head nor a group of quantised weights is split. Any encoder fits one GPU.
    fn divides(model: &Model, gpus: usize) -> bool {
        let has_whole_heads = |mixer: &Mixer| match mixer {
            Mixer::Attention(Attention { heads: Heads { heads, kv_heads, .. }, .. }) => {
                heads.is_multiple_of(gpus) && (kv_heads.is_multiple_of(gpus) || gpus.is_multiple_of(*kv_heads))
            }
            Mixer::Latent(latent) => latent.heads.is_multiple_of(gpus),
            Mixer::Linear(linear) => linear.heads.key_heads.is_multiple_of(gpus),
        };
        // The second shard starts where the first ends.
        model.layers.iter().flat_map(|layer| &layer.mixer).all(has_whole_heads)
            && (gpus == 1 || model.encoder.is_none())
            && (gpus == 1 || !model.is_quantized() || model.lower(Self { rank: 1, gpus }).packs())
    }

    pub(crate) fn linear_heads(self, whole: LinearHeads) -> LinearHeads {
        LinearHeads { key_heads: whole.key_heads / self.gpus, value_heads: whole.value_heads / self.gpus, ..whole }
    }

    /// KV heads are replicated where there are fewer of them than GPUs.
    pub(crate) fn heads(self, whole: Heads) -> Heads {
        Heads { heads: whole.heads / self.gpus, kv_heads: whole.kv_heads.div_ceil(self.gpus), ..whole }
    }

    /// Its outputs of the key projection, and of the value projection. Neighbours may have the same.
    pub(crate) fn keys(self, whole: Heads) -> Range<usize> {
        let rank = self.rank / self.gpus.div_ceil(whole.kv_heads);
        Self { rank, ..self }.range(self.heads(whole).kv_width(), whole.kv_width())
    }

    /// Its part of `whole`, where each has room for `size`.
    pub(crate) fn range(self, size: usize, whole: usize) -> Range<usize> {
        (self.rank * size).min(whole)..((self.rank + 1) * size).min(whole)
    }
}
