//! Reads the model's weights into the arena, through the staging buffer.

use half::{bf16, f16};
use plimsoll_checkpoint::{Tensor, Weights};
use plimsoll_model::{Param, Place};
use plimsoll_packed::{PANEL, int8};
use plimsoll_plan::{Bytes, Dtype, STAGING};
use plimsoll_protocol::{Failure, Progress, Reason};

use crate::element::Element;
use crate::kernels::int16::Int16;
use crate::matrix::set_output;
use crate::parameters::{Matrices, Parameters};

/// Small enough to stay in L2 between the read and the packing.
const READ_AT_ONCE: Bytes = Bytes::kib(256);

impl Parameters {
    pub(crate) fn load(&mut self, weights: &Weights, on_progress: &mut dyn FnMut(Progress)) -> Result<(), Failure> {
        // Of `f32`, to be aligned for any format.
        let mut staging = vec![0f32; STAGING.as_usize() / size_of::<f32>()];
        let mut progress = Progress { done_bytes: Bytes(0), total_bytes: weights.size() };
        for tensor in weights.tensors() {
            match tensor.dtype {
                _ if tensor.place.param.kind.role.is_vector() => self.read_vector(weights, tensor)?,
                _ if tensor.format.is_quantized() => self.read_tiles(weights, tensor)?,
                Dtype::Bf16 => self.read::<bf16>(weights, tensor, bytemuck::cast_slice_mut(&mut staging))?,
                Dtype::F16 => self.read::<f16>(weights, tensor, bytemuck::cast_slice_mut(&mut staging))?,
                Dtype::F32 => self.read::<f32>(weights, tensor, &mut staging)?,
                Dtype::Fp8 => unreachable!("rows in fp8 are decoded"),
            }
            progress.done_bytes = progress.done_bytes + tensor.size();
            on_progress(progress);
        }
        Ok(())
    }

    fn read_vector(&mut self, weights: &Weights, tensor: &Tensor) -> Result<(), Failure> {
        let Place { param: Param { kind, copy }, first_row } = tensor.place;
        let (values, region) = (weights.read_vector(tensor)?, self.vectors_mut(kind));
        let start = first_row * region.width();
        region[copy][start..][..values.len()].copy_from_slice(&values);
        Ok(())
    }

    fn read_tiles(&mut self, weights: &Weights, tensor: &Tensor) -> Result<(), Failure> {
        let Place { param: Param { kind, copy }, first_row } = tensor.place;
        let (Matrices::Int4(region, _) | Matrices::Float(region, ..)) = self.matrices_mut(kind) else { unreachable!() };
        let (stride, panels) = (region.width(), region[copy].as_chunks_mut().0);
        tensor.tiles().try_for_each(|tile| {
            let start = (first_row + tile.outputs.start) / PANEL * stride + tensor.vectors(&tile.inputs).start;
            weights.read_tile(tensor, &tile, &mut panels[start..], stride)
        })
    }

    fn read<T: Element>(&mut self, weights: &Weights, tensor: &Tensor, staging: &mut [T]) -> Result<(), Failure> {
        let at_once = if tensor.transposed.is_some() { STAGING.as_usize() / 4 } else { READ_AT_ONCE.as_usize() };
        let rows_at_once = (at_once / size_of::<T>()).div_ceil(tensor.width);
        for first in (0..tensor.rows).step_by(rows_at_once) {
            let rows = &mut staging[..rows_at_once.min(tensor.rows - first) * tensor.width];
            weights.read(tensor, first, bytemuck::cast_slice_mut(rows))?;
            for (index, row) in rows.chunks_exact(tensor.width).enumerate() {
                self.store(tensor, tensor.place.first_row + first + index, row)?;
            }
        }
        Ok(())
    }

    fn store<T: Element>(&mut self, tensor: &Tensor, output: usize, row: &[T]) -> Result<(), Failure> {
        let Param { kind, copy } = tensor.place.param;
        match self.matrices_mut(kind) {
            Matrices::Bf16(region) => store_plain(&mut region[copy], tensor, output, row),
            Matrices::F16(region) => store_plain(&mut region[copy], tensor, output, row),
            Matrices::Int16(region) => {
                let panel = &mut region[copy][output / PANEL * PANEL * row.len()..][..PANEL * row.len()];
                Int16::set_output(bytemuck::cast_slice_mut(panel), output % PANEL, &T::to_f32s(row));
                Ok(())
            }
            Matrices::Int8(region) => {
                let (stride, panels) = (region.width(), region[copy].as_chunks_mut().0);
                int8::set_output(&mut panels[output / PANEL * stride..][..stride], output % PANEL, row, T::to_f32);
                Ok(())
            }
            Matrices::Int4(..) | Matrices::Float(..) => unreachable!("they are read in tiles"),
        }
    }
}

fn store_plain<T: Element, W: Element>(
    panels: &mut [W],
    tensor: &Tensor,
    output: usize,
    row: &[T],
) -> Result<(), Failure> {
    if T::DTYPE == W::DTYPE {
        set_output(panels, output, bytemuck::cast_slice(row).iter().copied());
    } else if let Some(large) = row.iter().find(|value| value.to_f32().abs() > W::LARGEST) {
        let problem = format!("{} has the value {}, which is too large for {}", tensor.name, large.to_f32(), W::DTYPE);
        return Err(Failure::new(Reason::UnsupportedModel, format!("{problem}: convert the checkpoint to bf16")));
    } else {
        set_output(panels, output, row.iter().map(|value| W::from_f32(value.to_f32())));
    }
    Ok(())
}
