//! Random weights, for measuring a model that has not been downloaded.

use std::array::from_fn;
use std::hash::{DefaultHasher, Hash, Hasher};

use half::{bf16, f16};
use plimsoll_model::{Dtype, Role};
use plimsoll_packed::float::{Float, StoredRow};
use plimsoll_packed::{PANEL, Tile, Vector, Window, header, vectors};

use crate::Tensor;

/// Rows are cut from a ring of this many values, so that gigabytes of weights cost only their copying.
const RING: usize = 1 << 16;
/// The same for panels of 4-bit weights, in groups.
const RING_GROUPS: usize = 256;
/// About the spread of trained weights.
const AMPLITUDE: f32 = 0.035;
/// Gives random E4M3 that spread.
const SMALL_SCALE: f32 = AMPLITUDE / 200.0;

pub(crate) struct Noise {
    ring: Vec<u8>,
    ones: Vec<u8>,
    groups: Vec<Vector>,
    /// For small floats. No byte is a NaN in E4M3.
    quants: Vec<u8>,
    /// One scale for each of them, in the order of [`Float::ALL`], often enough for any row.
    scales: [Vec<u8>; 4],
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// It is the same for all layers but the first.
fn seed(tensor: &Tensor) -> u64 {
    let in_layer = tensor.name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    hash((in_layer.map_or(&*tensor.name, |(_, name)| name), tensor.place.param.copy.min(1)))
}

/// Fills `buffer` from `ring`, going round from `start`.
fn cut<T: Copy>(ring: &[T], start: usize, mut buffer: &mut [T]) {
    let mut rest = &ring[start % ring.len()..];
    while let Some(part) = buffer.split_off_mut(..rest.len().min(buffer.len())).filter(|part| !part.is_empty()) {
        part.copy_from_slice(&rest[..part.len()]);
        rest = ring;
    }
}

impl Noise {
    /// Values in bf16 if that is `dtype`, and otherwise in f16. Those in 4 bits are in groups of `group`.
    pub(crate) fn new(dtype: Dtype, group: Option<usize>) -> Self {
        let encode = |value| match dtype {
            Dtype::Bf16 => bf16::from_f32(value).to_le_bytes(),
            _ => f16::from_f32(value).to_le_bytes(),
        };
        let values = (0..RING).map(|index| (hash(index) as f32 / u64::MAX as f32 * 2.0 - 1.0) * AMPLITUDE);
        let in_group = group.map_or(0, |group| vectors(group, group));
        let word = |vector: usize, lane: usize| match (vector % in_group, hash((vector, lane)) as u32) {
            (0, random) => header(AMPLITUDE / 8.0, 7 + random % 2),
            (_, random) => random,
        };
        let groups = (0..RING_GROUPS * in_group).map(|vector| from_fn(|lane| word(vector, lane))).collect();
        let quants =
            (0..4 * RING).map(|index| hash(index) as u8).map(|byte| byte - u8::from(byte & 0x7f == 0x7f)).collect();
        // 2^-8 in E8M0, and 32 in E4M3, which the channel's scale then multiplies.
        let scales = [Vec::new(), SMALL_SCALE.to_le_bytes().repeat(RING / 4), vec![119; RING], vec![0x60; RING]];
        Self { ring: values.flat_map(encode).collect(), ones: encode(1.0).repeat(RING), groups, quants, scales }
    }

    /// Fills `buffer` with `window` of the whole of `tensor`. The same value is always the same.
    pub(crate) fn fill(&self, tensor: &Tensor, [rows, columns]: &Window, buffer: &mut [u8]) {
        let is_norm = matches!(tensor.place.param.kind.role, Role::Norm | Role::HeadNorm | Role::GroupNorm)
            || tensor.rows * tensor.width == 1;
        let (ring, seed) = (if is_norm { &self.ones } else { &self.ring }, seed(tensor));
        for (row, bytes) in rows.clone().zip(buffer.chunks_mut(2 * columns.len().max(1))) {
            cut(ring, 2 * (hash((seed, row)) as usize % RING + columns.start), bytes);
        }
    }

    /// The rows of a tile of a tensor that is in small floats.
    pub(crate) fn rows_of(&self, tensor: &Tensor, tile: &Tile, float: Float) -> impl Iterator<Item = StoredRow<'_>> {
        let (seed, [first, length]) =
            (seed(tensor), [tile.inputs.start, tile.inputs.len()].map(|it| it * float.bits() / 8));
        let groups = float.group().map_or(0, |group| tile.inputs.len().div_ceil(group));
        let scales = &self.scales[float as usize][..groups * if float == Float::Fp8Block { 4 } else { 1 }];
        tile.outputs.clone().step_by(tensor.step).map(move |row| {
            let quants = &self.quants[hash((seed, row)) as usize % RING + first..][..length];
            StoredRow { float, quants, scales, channel: SMALL_SCALE }
        })
    }

    /// The same for one that is in 4-bit integers.
    pub(crate) fn fill_panels(&self, tensor: &Tensor, tile: &Tile, group: usize, panels: &mut [Vector], stride: usize) {
        let seed = seed(tensor);
        for (output, panel) in tile.outputs.clone().step_by(PANEL).zip(panels.chunks_mut(stride)) {
            let input = hash((seed, output)) as usize % RING_GROUPS * group + tile.inputs.start;
            cut(&self.groups, vectors(input, group), &mut panel[..vectors(tile.inputs.len(), group)]);
        }
    }
}
