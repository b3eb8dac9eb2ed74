//! Reads the model's weights into the arena on all threads, each through its share of the staging buffer.

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use plimsoll_checkpoint::{Tensor, Weights};
use plimsoll_model::{Param, Place};
use plimsoll_packed::{PANEL, Tile, int8};
use plimsoll_plan::{Bytes, Dtype, STAGING};
use plimsoll_protocol::{Failure, Progress, Reason};

use crate::arena::Region;
use crate::element::Element;
use crate::kernels::int16::Int16;
use crate::matrix::set_outputs;
use crate::parameters::{Matrices, Parameters};
use crate::pool::Pool;
use crate::simd::Simd;

/// Small enough to stay in L2 between the read and the packing.
const READ_AT_ONCE: Bytes = Bytes::kib(256);
/// A tile's rows on disk may run along its outputs, so more parts would make its reads short.
const MOST_TILE_PARTS: usize = 4;

/// What a tensor is read with.
struct Reader<'a> {
    pool: &'a mut Pool,
    weights: &'a Weights,
    tensor: &'a Tensor,
    /// Of `f32`, to be aligned for any format.
    staging: &'a mut [f32],
}

impl Parameters {
    pub(crate) fn load(
        &mut self,
        simd: impl Simd,
        pool: &mut Pool,
        weights: &Weights,
        on_progress: &mut dyn FnMut(Progress),
    ) -> Result<(), Failure> {
        let staging = &mut vec![0f32; STAGING.as_usize() / size_of::<f32>()];
        let mut progress = Progress { done_bytes: Bytes(0), total_bytes: weights.size() };
        for tensor in weights.tensors() {
            let (kind, reader) = (tensor.place.param.kind, Reader { pool, weights, tensor, staging });
            match tensor.dtype {
                _ if kind.role.is_vector() => reader.vector(self.vectors_mut(kind))?,
                _ if tensor.format.is_quantized() => reader.tiles(self.matrices_mut(kind))?,
                Dtype::Bf16 => reader.rows::<bf16>(simd, self.matrices_mut(kind))?,
                Dtype::F16 => reader.rows::<f16>(simd, self.matrices_mut(kind))?,
                Dtype::F32 => reader.rows::<f32>(simd, self.matrices_mut(kind))?,
                Dtype::Fp8 => unreachable!("rows in fp8 are decoded"),
            }
            progress.done_bytes = progress.done_bytes + tensor.size();
            on_progress(progress);
        }
        Ok(())
    }
}

impl Reader<'_> {
    fn vector(self, region: &mut Region<f32>) -> Result<(), Failure> {
        let Place { param: Param { copy, .. }, first_row } = self.tensor.place;
        let (values, start) = (self.weights.read_vector(self.tensor)?, first_row * region.width());
        region[copy][start..][..values.len()].copy_from_slice(&values);
        Ok(())
    }

    fn tiles(self, matrices: &mut Matrices) -> Result<(), Failure> {
        let (Self { pool, weights, tensor, .. }, failure) = (self, OnceLock::new());
        let Place { param: Param { copy, .. }, first_row } = tensor.place;
        let (Matrices::Int4(region, _) | Matrices::Float(region, ..)) = matrices else { unreachable!() };
        let (stride, panels) = (region.width(), region[copy].as_chunks_mut().0);
        for Tile { outputs, inputs } in tensor.tiles() {
            let own =
                &mut panels[(first_row + outputs.start) / PANEL * stride..][..outputs.len().div_ceil(PANEL) * stride];
            let part = outputs.len().div_ceil(PANEL * pool.threads().min(MOST_TILE_PARTS));
            pool.for_chunks(own, part * stride, |index, panels| {
                let first = outputs.start + index * part * PANEL;
                let tile = Tile { outputs: first..outputs.end.min(first + part * PANEL), inputs: inputs.clone() };
                let read = weights.read_tile(tensor, &tile, &mut panels[tensor.vectors(&inputs).start..], stride);
                _ = read.map_err(|it| failure.set(it));
            });
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn rows<T: Element>(self, simd: impl Simd, matrices: &mut Matrices) -> Result<(), Failure> {
        let tensor = self.tensor;
        match matrices {
            Matrices::Bf16(region) => {
                self.panels(region, |panel, first, rows| store::<T, _>(panel, first, rows, tensor))
            }
            Matrices::F16(region) => {
                self.panels(region, |panel, first, rows| store::<T, _>(panel, first, rows, tensor))
            }
            Matrices::Int16(region) => self.panels(region, |panel, first, rows: &[T]| {
                Int16::set_outputs(simd, cast_slice_mut(panel), first, rows);
                Ok(())
            }),
            Matrices::Int8(region) => self.panels(region, |panel, first, rows: &[T]| {
                for (row, output) in rows.chunks_exact(tensor.width).zip(first..) {
                    int8::set_output(cast_slice_mut(panel), output, row, T::to_f32);
                }
                Ok(())
            }),
            Matrices::Int4(..) | Matrices::Float(..) => unreachable!("they are read in tiles"),
        }
    }

    /// Calls `store` with a panel, one of its outputs, and the rows of that and some of the next.
    fn panels<T: Element, W: Pod + Send>(
        self,
        region: &mut Region<W>,
        store: impl Fn(&mut [W], usize, &[T]) -> Result<(), Failure> + Sync,
    ) -> Result<(), Failure> {
        let (Self { pool, weights, tensor, staging }, failure) = (self, OnceLock::new());
        let (Place { param: Param { copy, .. }, first_row }, width) = (tensor.place, tensor.width);
        // A transposed tensor needs long reads, and as much again to turn them round in.
        let (staging, at_once) = match (cast_slice_mut::<_, T>(staging), tensor.transposed) {
            (all, None) => (all, READ_AT_ONCE.as_usize()),
            (all, Some(_)) => (&mut all[..STAGING.as_usize() / 2 / size_of::<T>()], STAGING.as_usize() / 4),
        };
        let rows_at_once = (at_once / size_of::<T>() / width).max(1);
        let (panel, task_rows) = (PANEL * region.width(), (rows_at_once / PANEL).max(1) * PANEL);
        let (start, end) = (first_row / PANEL * PANEL, first_row + tensor.rows);
        let own = &mut region[copy][start / PANEL * panel..end.div_ceil(PANEL) * panel];
        let tasks = Mutex::new(own.chunks_mut(task_rows / PANEL * panel).zip((start..).step_by(task_rows)));

        let read = |panels: &mut [W], origin: usize, outputs: Range<usize>, buffer: &mut [T]| {
            let rows = &mut buffer[..outputs.len() * width];
            weights.read(tensor, outputs.start - first_row, cast_slice_mut(rows))?;
            (outputs.start / PANEL..outputs.end.div_ceil(PANEL)).try_for_each(|index| {
                let (from, to) = (outputs.start.max(index * PANEL), outputs.end.min((index + 1) * PANEL));
                let rows = &rows[(from - outputs.start) * width..(to - outputs.start) * width];
                store(&mut panels[(index - origin / PANEL) * panel..][..panel], from % PANEL, rows)
            })
        };
        let shares = (staging.len() / (rows_at_once * width)).min(pool.threads());
        pool.for_chunks(&mut staging[..shares * rows_at_once * width], rows_at_once * width, |_, buffer| {
            let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
            while let Some((panels, origin)) = next().filter(|_| failure.get().is_none()) {
                let last = end.min(origin + task_rows);
                for first in (origin.max(first_row)..last).step_by(rows_at_once) {
                    _ = read(panels, origin, first..last.min(first + rows_at_once), buffer)
                        .map_err(|it| failure.set(it));
                }
            }
        });
        assert!(shares > 0, "{} has a row that is larger than the staging buffer", tensor.name);
        failure.into_inner().map_or(Ok(()), Err)
    }
}

fn store<T: Element, W: Element>(panel: &mut [W], first: usize, rows: &[T], tensor: &Tensor) -> Result<(), Failure> {
    if T::DTYPE == W::DTYPE {
        set_outputs(panel, first, cast_slice(rows), |weight| weight);
    } else if let Some(large) = rows.iter().find(|value| value.to_f32().abs() > W::LARGEST) {
        let problem = format!("{} has the value {}, which is too large for {}", tensor.name, large.to_f32(), W::DTYPE);
        return Err(Failure::new(Reason::UnsupportedModel, format!("{problem}: convert the checkpoint to bf16")));
    } else {
        set_outputs(panel, first, rows, |weight| W::from_f32(weight.to_f32()));
    }
    Ok(())
}
