//! The model's weights: read into the arena through the staging buffer, and multiplied by.

use half::{bf16, f16};
use plimsoll_checkpoint::{Place, Tensor, Weights};
use plimsoll_packed::{PANEL, vectors};
use plimsoll_plan::{BufferKind, Bytes, Dtype, ModelShape, STAGING};
use plimsoll_protocol::{Failure, Progress, Reason};

use crate::arena::{Arena, Region};
use crate::element::Element;
use crate::kernels::Output;
use crate::kernels::matmul::matmul;
use crate::kernels::packed::Packed;
use crate::matrix::{Panels, Rows, set_output};
use crate::pool::Pool;
use crate::simd::Simd;

/// Small enough to stay in L2 between the read and the packing.
const READ_AT_ONCE: Bytes = Bytes::kib(256);

/// The model's weights, with its matrices in panels.
pub(crate) struct Parameters<W> {
    pub norms: Region<f32>,
    pub head_norms: Region<f32>,
    pub biases: Region<f32>,
    matrices: [(BufferKind, Matrices<W>); 6],
}

enum Matrices<W> {
    Plain(Region<W>),
    /// With the inputs of a group.
    Packed(Region<u32>, usize),
}

impl<W: Element> Parameters<W> {
    pub(crate) fn load(
        arena: &mut Arena,
        shape: &ModelShape,
        weights: &Weights,
        on_progress: &mut dyn FnMut(Progress),
    ) -> Result<Self, Failure> {
        use BufferKind::*;
        let matrices = [Embedding, Head, QkvWeights, OutWeights, GateUpWeights, DownWeights].map(|kind| {
            match shape.quantization_group.filter(|_| kind.is_projection()) {
                Some(group) => (kind, Matrices::Packed(arena.take(kind), group)),
                None => (kind, Matrices::Plain(arena.take(kind))),
            }
        });
        let [norms, head_norms, biases] = [Norm, HeadNorm, QkvBias].map(|kind| arena.take(kind));
        let mut parameters = Self { norms, head_norms, biases, matrices };
        // Of `f32`, to be aligned for any format.
        let mut staging = vec![0f32; STAGING.as_usize() / size_of::<f32>()];
        let mut progress = Progress { done_bytes: Bytes(0), total_bytes: weights.size() };
        for tensor in weights.tensors() {
            match tensor.dtype {
                _ if tensor.group.is_some() => parameters.read_tiles(weights, tensor)?,
                Dtype::Bf16 => parameters.read::<bf16>(weights, tensor, bytemuck::cast_slice_mut(&mut staging))?,
                Dtype::F16 => parameters.read::<f16>(weights, tensor, bytemuck::cast_slice_mut(&mut staging))?,
                Dtype::F32 => parameters.read::<f32>(weights, tensor, &mut staging)?,
                Dtype::Fp8 => unreachable!("no checkpoint in fp8 is opened"),
            }
            progress.done_bytes = progress.done_bytes + tensor.size();
            on_progress(progress);
        }
        Ok(parameters)
    }

    pub(crate) fn embedding(&self) -> Panels<'_, W> {
        let Matrices::Plain(table) = &self.matrices[self.index(BufferKind::Embedding)].1 else { unreachable!() };
        Panels::new(&table[0], table.width())
    }

    /// Multiplies `input` by one layer's matrix of `kind`. A tied head is the embedding table.
    pub(crate) fn multiply(
        &self,
        simd: impl Simd,
        pool: &mut Pool,
        input: Rows,
        (kind, layer): (BufferKind, usize),
        output: &mut [f32],
        mode: Output,
    ) {
        match &self.matrices[self.index(kind)].1 {
            Matrices::Plain(head) if head.copies() == 0 => matmul(simd, pool, input, self.embedding(), output, mode),
            Matrices::Plain(all) => matmul(simd, pool, input, Panels::new(&all[layer], all.width()), output, mode),
            Matrices::Packed(all, group) => {
                matmul(simd, pool, input, Packed::new(&all[layer], all.width(), *group), output, mode);
            }
        }
    }

    fn index(&self, kind: BufferKind) -> usize {
        self.matrices.iter().position(|(held, _)| *held == kind).expect("only matrices of weights are asked for")
    }

    fn read_tiles(&mut self, weights: &Weights, tensor: &Tensor) -> Result<(), Failure> {
        let Place { kind, copy, first_row } = tensor.place;
        let Matrices::Packed(region, group) = &mut self.matrices[self.index(kind)].1 else { unreachable!() };
        let (stride, panels) = (region.width(), region[copy].as_chunks_mut().0);
        tensor.tiles().try_for_each(|tile| {
            let start = (first_row + tile.outputs.start) / PANEL * stride + vectors(tile.inputs.start, *group);
            weights.read_tile(tensor, &tile, &mut panels[start..], stride)
        })
    }

    fn read<T: Element>(&mut self, weights: &Weights, tensor: &Tensor, staging: &mut [T]) -> Result<(), Failure> {
        let rows_at_once = (READ_AT_ONCE.as_usize() / size_of::<T>()).div_ceil(tensor.width);
        for first in (0..tensor.rows).step_by(rows_at_once) {
            let rows = &mut staging[..rows_at_once.min(tensor.rows - first) * tensor.width];
            weights.read(tensor, first, bytemuck::cast_slice_mut(rows))?;
            for (index, row) in rows.chunks_exact(tensor.width).enumerate() {
                self.store(tensor, first + index, row)?;
            }
        }
        Ok(())
    }

    fn store<T: Element>(&mut self, tensor: &Tensor, index: usize, row: &[T]) -> Result<(), Failure> {
        let Place { kind, copy, first_row } = tensor.place;
        if kind.is_vector() {
            let region = match kind {
                BufferKind::HeadNorm => &mut self.head_norms,
                BufferKind::QkvBias => &mut self.biases,
                _ => &mut self.norms,
            };
            let values = &mut region[copy][(first_row + index) * row.len()..];
            values.iter_mut().zip(row).for_each(|(value, stored)| *value = stored.to_f32());
            return Ok(());
        }
        let Matrices::Plain(region) = &mut self.matrices[self.index(kind)].1 else { unreachable!() };
        let panels = &mut region[copy];
        if T::DTYPE == W::DTYPE {
            set_output(panels, first_row + index, bytemuck::cast_slice(row).iter().copied());
        } else if let Some(large) = row.iter().find(|value| value.to_f32().abs() > W::LARGEST) {
            let problem =
                format!("{} has the value {}, which is too large for {}", tensor.name, large.to_f32(), W::DTYPE);
            return Err(Failure::new(Reason::UnsupportedModel, format!("{problem}: convert the checkpoint to bf16")));
        } else {
            set_output(panels, first_row + index, row.iter().map(|value| W::from_f32(value.to_f32())));
        }
        Ok(())
    }
}
