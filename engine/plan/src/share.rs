//! Which part of a model each GPU has, when several share it.

use std::ops::Range;

use crate::{ModelShape, SizingError, padded};

/// How many GPUs can share a model.
pub const GPU_COUNTS: [usize; 4] = [1, 2, 4, 8];

/// One GPU's part of a model: some heads, some of the MLP and some of the vocabulary, through every layer.
///
/// Every GPU has the same [`Self::shape`]. Where a size does not divide, the last ranges are short or empty, and the
/// rest of those GPUs' matrices is zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    whole: ModelShape,
    part: ModelShape,
    rank: usize,
    gpus: usize,
}

impl Share {
    /// That of GPU `rank` among `gpus`. A count that cannot divide the model is refused, with those that can.
    pub fn new(whole: &ModelShape, rank: usize, gpus: usize) -> Result<Self, SizingError> {
        let part = |count: usize| GPU_COUNTS.contains(&count).then(|| divide(whole, count)).flatten();
        let possible = || GPU_COUNTS.into_iter().filter(|&count| part(count).is_some()).collect();
        let part = part(gpus).ok_or_else(|| SizingError::IndivisibleGpus { given: gpus, possible: possible() })?;
        Ok(Self { whole: *whole, part, rank, gpus })
    }

    /// The sizes of its weights.
    pub fn shape(&self) -> ModelShape {
        self.part
    }

    /// Its outputs of the query projection, which are also its inputs of attention's output projection.
    pub fn queries(&self) -> Range<usize> {
        nth(self.rank, self.part.query_width(), self.whole.query_width())
    }

    /// Its outputs of the key projection, and of the value projection. Neighbours may have the same.
    pub fn keys(&self) -> Range<usize> {
        let copies = self.gpus.div_ceil(self.whole.kv_heads);
        nth(self.rank / copies, self.part.kv_width(), self.whole.kv_width())
    }

    /// Its outputs of the gate and up projections, which are also its inputs of the down projection.
    pub fn mlp(&self) -> Range<usize> {
        nth(self.rank, self.part.intermediate, self.whole.intermediate)
    }

    /// Its rows of the embedding table and of the head. Only the last has padding, so the parts of the logits join up.
    pub fn tokens(&self) -> Range<usize> {
        nth(self.rank, padded(self.part.vocab), self.whole.vocab)
    }
}

/// KV heads are replicated where there are fewer of them than GPUs. A group of 4-bit weights is never split.
fn divide(whole: &ModelShape, gpus: usize) -> Option<ModelShape> {
    let &ModelShape { heads, kv_heads, quantization_group: group, .. } = whole;
    let part = ModelShape {
        heads: heads / gpus,
        kv_heads: kv_heads.div_ceil(gpus),
        intermediate: whole.intermediate.div_ceil(gpus).next_multiple_of(group.unwrap_or(1)),
        vocab: whole.vocab.div_ceil(gpus),
        ..*whole
    };
    let heads_divide = heads.is_multiple_of(gpus) && (kv_heads.is_multiple_of(gpus) || gpus.is_multiple_of(kv_heads));
    (heads_divide && group.is_none_or(|group| part.packs_in(group))).then_some(part)
}

fn nth(index: usize, size: usize, whole: usize) -> Range<usize> {
    (index * size).min(whole)..((index + 1) * size).min(whole)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, Tokens};

    const SHAPE: ModelShape = ModelShape {
        layers: 1,
        hidden: 128,
        intermediate: 640,
        heads: 8,
        kv_heads: 2,
        head_dim: 64,
        vocab: 50,
        max_positions: Tokens(64),
        tied_embeddings: false,
        qkv_bias: false,
        qk_norm: false,
        quantization_group: Some(128),
        dtype: Dtype::F16,
    };

    #[test]
    fn the_ranks_ranges_cover_the_model_in_whole_groups_and_repeat_only_kv_heads() {
        let all =
            |range: fn(&Share) -> Range<usize>| [0, 1, 2, 3].map(|rank| range(&Share::new(&SHAPE, rank, 4).unwrap()));
        assert_eq!(all(Share::queries), [0..128, 128..256, 256..384, 384..512]);
        assert_eq!(all(Share::keys), [0..64, 0..64, 64..128, 64..128]);
        assert_eq!(all(Share::mlp), [0..256, 256..512, 512..640, 640..640]);
        assert_eq!(all(Share::tokens), [0..16, 16..32, 32..48, 48..50]);
    }

    #[test]
    fn a_count_that_would_split_a_head_or_a_group_is_refused_with_those_that_do_not() {
        let refusal =
            |given, possible: &[usize]| Err(SizingError::IndivisibleGpus { given, possible: possible.into() });
        assert_eq!(Share::new(&SHAPE, 0, 8), refusal(8, &[1, 2, 4]));
        assert_eq!(Share::new(&ModelShape { heads: 24, kv_heads: 6, ..SHAPE }, 0, 4), refusal(4, &[1, 2]));
    }
}
