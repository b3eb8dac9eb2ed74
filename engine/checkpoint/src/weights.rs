//! Reads a checkpoint's tensors into buffers of the caller's.

use std::path::Path;
use std::sync::Arc;

use half::{bf16, f16};
use plimsoll_model::{Bytes, Dtype, Model, Program, StoredQuantization, TensorSpec};
use plimsoll_packed::{Stored, Tile, Vector, Window};
use plimsoll_protocol::Failure;

use crate::noise::Noise;
use crate::shards::{Extent, Shards};
use crate::tensors::{Source, Tensor};
use crate::{locate, read_model};

/// What a program reads of a checkpoint, all found and all of the right shape.
pub struct Weights {
    store: Arc<Store>,
    tensors: Vec<Tensor>,
}

enum Store {
    Files(Shards, Option<StoredQuantization>),
    Noise(Noise, Dtype),
}

/// Reads the config in `folder`, and finds its weights.
/// As in transformers, a head that differs from the embedding table is used even if the config ties the two.
pub fn open(folder: &Path) -> Result<(Model, Weights), Failure> {
    let (mut model, shards) = (read_model(folder)?, Shards::open(folder)?);
    if model.tied_embeddings && locate::has_own_head(&shards, &model)? {
        tracing::warn!("tie_word_embeddings is true, but lm_head.weight is not the embedding table: using both");
        model.untie_embeddings();
    }
    let model = locate::with_stacked_experts(&shards, &model).unwrap_or(model);
    let weights = Weights::within(Store::Files(shards, model.stored_quantization).into(), &model.program())?;
    Ok((model, weights))
}

impl Weights {
    /// Random weights for `model`, the same every time. No file is read.
    pub fn random(model: &Model) -> Self {
        let dtype = if model.dtype == Dtype::Bf16 { Dtype::Bf16 } else { Dtype::F16 };
        let store = Store::Noise(Noise::new(dtype, model.int4_group), dtype);
        Self::within(store.into(), &model.program()).expect("noise has every tensor")
    }

    /// What one shard of the same model needs, placed in its own layout. Nothing else of the files is read.
    pub fn of_shard(&self, program: &Program) -> Result<Self, Failure> {
        Self::within(Arc::clone(&self.store), program)
    }

    fn within(store: Arc<Store>, program: &Program) -> Result<Self, Failure> {
        let find = |spec: TensorSpec| {
            let whole = match &*store {
                Store::Files(shards, quantization) => locate::tensor(shards, program, *quantization, &spec)?,
                Store::Noise(_, dtype) => Tensor::whole(&spec, program, *dtype),
            };
            Ok(whole.part(spec.rows, spec.columns))
        };
        Ok(Self { tensors: program.tensors().map(find).collect::<Result<_, Failure>>()?, store })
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
            self.tensors.iter().filter(|tensor| !tensor.place.param.role.is_vector() && tensor.group.is_none());
        if matrices.all(|tensor| tensor.dtype == Dtype::Bf16) { Dtype::Bf16 } else { Dtype::F16 }
    }

    /// Fills `buffer` with whole rows of `tensor`, from `row` on. It must not be in 4 bits.
    pub fn read(&self, tensor: &Tensor, row: usize, buffer: &mut [u8]) -> Result<(), Failure> {
        let ((first_row, column), row_size) = (tensor.origin, tensor.dtype.size() * tensor.width);
        let rows = buffer.len() / row_size.as_usize().max(1);
        let window = [first_row + row..first_row + row + rows, column..column + tensor.width];
        match (&*self.store, &tensor.source) {
            (Store::Files(shards, _), Source::Plain(extent)) => shards.read(extent, &window, buffer)?,
            (Store::Noise(noise, _), _) => noise.fill(tensor, &window, buffer),
            _ => unreachable!("{} is read by its tiles", tensor.name),
        }
        Ok(())
    }

    /// The values of a norm or a bias, as they are to be used.
    pub fn read_vector(&self, tensor: &Tensor) -> Result<Vec<f32>, Failure> {
        let mut bytes = vec![0; tensor.size().as_usize()];
        self.read(tensor, 0, &mut bytes)?;
        let [offset, scale] = tensor.affine;
        Ok(widen(tensor.dtype, &bytes).into_iter().map(|value| (value + offset) * scale).collect())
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
            (Store::Files(shards, _), Source::Packed { scheme, stored_group, quants, scales, zeros }, Some(group)) => {
                let windows = scheme.windows(tile, stored_group);
                let (quants, scales) =
                    (&read(shards, &quants, &windows[0])?, &read::<u8>(shards, &scales, &windows[1])?);
                let scales = &widen(tensor.dtype, scales);
                let zeros = &zeros.map(|zeros| read(shards, &zeros, &windows[2])).transpose()?.unwrap_or_default();
                Stored { scheme, tile, group: stored_group, quants, scales, zeros }.pack(group, panels, stride);
            }
            (Store::Noise(noise, _), _, Some(group)) => noise.fill_panels(tensor, tile, group, panels, stride),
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

fn widen(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    match dtype {
        Dtype::Bf16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
        Dtype::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
        Dtype::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        Dtype::Fp8 => unreachable!("no checkpoint in fp8 is opened"),
    }
}
