//! Reads a checkpoint's tensors into buffers of the caller's.

use std::path::Path;
use std::sync::Arc;

use half::{bf16, f16};
use plimsoll_packed::{Stored, Tile, Vector, Window};
use plimsoll_plan::{Bytes, Dtype, ModelShape};
use plimsoll_protocol::Failure;

use crate::noise::Noise;
use crate::shards::{Extent, Shards};
use crate::tensors::{self, Source, Tensor};
use crate::{ModelConfig, locate};

/// A checkpoint's tensors, all found and all of the right shape.
pub struct Weights {
    store: Arc<Store>,
    tensors: Vec<Tensor>,
}

enum Store {
    Files(Shards),
    Noise(Noise),
}

/// Reads the config in `folder`, and finds its weights.
/// As in transformers, a head that differs from the embedding table is used even if the config ties the two.
pub fn open(folder: &Path) -> Result<(ModelConfig, Weights), Failure> {
    let (mut config, shards) = (ModelConfig::read(folder)?, Shards::open(folder)?);
    if config.shape.tied_embeddings && locate::has_own_head(&shards, &config.shape)? {
        tracing::warn!("tie_word_embeddings is true, but lm_head.weight is not the embedding table: using both");
        config.shape.tied_embeddings = false;
    }
    let weights = Weights::among(shards, folder, &config.shape)?;
    Ok((config, weights))
}

impl Weights {
    /// Reads the headers in `folder`, and checks them against `shape`.
    pub fn open(folder: &Path, shape: &ModelShape) -> Result<Self, Failure> {
        Self::among(Shards::open(folder)?, folder, shape)
    }

    fn among(shards: Shards, folder: &Path, shape: &ModelShape) -> Result<Self, Failure> {
        Ok(Self { tensors: locate::tensors(&shards, folder, shape)?, store: Store::Files(shards).into() })
    }

    /// Random weights for `shape`, the same every time. No file is read.
    pub fn random(shape: &ModelShape) -> Self {
        let dtype = if shape.dtype == Dtype::Bf16 { Dtype::Bf16 } else { Dtype::F16 };
        let noise = Noise::new(dtype, shape.quantization_group);
        Self { store: Store::Noise(noise).into(), tensors: tensors::expected(shape, dtype) }
    }

    /// The same files, with `parts` of their tensors in place of the tensors.
    pub fn with_tensors(&self, parts: Vec<Tensor>) -> Self {
        Self { store: Arc::clone(&self.store), tensors: parts }
    }

    /// Every tensor that the model needs.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Their size on disk.
    pub fn size(&self) -> Bytes {
        self.tensors.iter().map(Tensor::size).sum()
    }

    /// The 16-bit format to keep the matrices in: their own, or else f16, which rounds the least.
    pub fn matrix_dtype(&self) -> Dtype {
        let mut matrices =
            self.tensors.iter().filter(|tensor| !tensor.place.kind.is_vector() && tensor.group.is_none());
        if matrices.all(|tensor| tensor.dtype == Dtype::Bf16) { Dtype::Bf16 } else { Dtype::F16 }
    }

    /// Fills `buffer` with whole rows of `tensor`, from `row` on. It must not be in 4 bits.
    pub fn read(&self, tensor: &Tensor, row: usize, buffer: &mut [u8]) -> Result<(), Failure> {
        let ((first_row, column), row_size) = (tensor.origin, tensor.dtype.size() * tensor.width);
        let rows = buffer.len() / row_size.as_usize().max(1);
        let window = [first_row + row..first_row + row + rows, column..column + tensor.width];
        match (&*self.store, &tensor.source) {
            (Store::Files(shards), Source::Plain(extent)) => shards.read(extent, &window, buffer)?,
            (Store::Noise(noise), _) => noise.fill(tensor, &window, buffer),
            _ => unreachable!("{} is read by its tiles", tensor.name),
        }
        Ok(())
    }

    /// Packs one of the tiles of `tensor` into `panels`, `stride` vectors apart.
    /// What it reads takes less memory than [`plimsoll_plan::STAGING`], and is freed again.
    pub fn read_tile(&self, tensor: &Tensor, tile: &Tile, panels: &mut [Vector], stride: usize) -> Result<(), Failure> {
        let ((row, column), Tile { outputs, inputs }) = (tensor.origin, tile);
        let tile = &Tile {
            outputs: row + outputs.start..row + outputs.end,
            inputs: column + inputs.start..column + inputs.end,
        };
        match (&*self.store, tensor.source, tensor.group) {
            (Store::Files(shards), Source::Packed { scheme, stored_group, levels, scales, zeros }, Some(group)) => {
                let windows = scheme.windows(tile, stored_group);
                let (levels, scales) = (&read(shards, &levels, &windows[0])?, &floats(shards, &scales, &windows[1])?);
                let zeros = &zeros.map(|zeros| read(shards, &zeros, &windows[2])).transpose()?.unwrap_or_default();
                Stored { scheme, tile, group: stored_group, levels, scales, zeros }.pack(group, panels, stride);
            }
            (Store::Noise(noise), _, Some(group)) => noise.fill_panels(tensor, tile, group, panels, stride),
            _ => unreachable!("{} is read by its rows", tensor.name),
        }
        Ok(())
    }
}

fn read<T: bytemuck::Pod>(shards: &Shards, extent: &Extent, window: &Window) -> Result<Vec<T>, Failure> {
    let mut values = vec![T::zeroed(); extent.size(window) / size_of::<T>()];
    shards.read(extent, window, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

fn floats(shards: &Shards, extent: &Extent, window: &Window) -> Result<Vec<f32>, Failure> {
    use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
    Ok(match extent.dtype {
        safetensors::Dtype::BF16 => read::<u16>(shards, extent, window)?.reinterpret_cast::<bf16>().to_f32_vec(),
        safetensors::Dtype::F16 => read::<u16>(shards, extent, window)?.reinterpret_cast::<f16>().to_f32_vec(),
        _ => read(shards, extent, window)?,
    })
}
