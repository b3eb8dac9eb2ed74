//! Streams the weights to the device through two pinned buffers, so that reading and copying overlap.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plimsoll_checkpoint::{Place, Tensor, Weights};
use plimsoll_packed::{PANEL, Vector, vectors};
use plimsoll_plan::{Bytes, Dtype, STAGING};
use plimsoll_protocol::{Failure, Progress, Reason};

use crate::arena::Arena;
use crate::batch::size;
use crate::driver::{Pinned, Stream};
use crate::error::Result;

/// Values that are converted at a time, within the first-level cache.
const CONVERT_AT_ONCE: usize = 2048;

/// Puts the matrices in the arena in `format` unless they are in 4 bits, and the norms and biases in `f32`.
pub(crate) fn load_weights(
    stream: Stream,
    arena: &Arena,
    weights: &Weights,
    format: Dtype,
    on_progress: &mut dyn FnMut(Progress),
) -> Result {
    let pinned = [Pinned::new(stream, STAGING)?, Pinned::new(stream, STAGING)?];
    let mut uploader = Uploader { arena, weights, pinned };
    let mut progress = Progress { done_bytes: Bytes(0), total_bytes: weights.size() };
    for tensor in weights.tensors() {
        match tensor.group {
            Some(group) => uploader.send_tiles(tensor, group)?,
            None if tensor.place.kind.is_vector() => uploader.send_rows(tensor, Dtype::F32)?,
            None => uploader.send_rows(tensor, format)?,
        }
        progress.done_bytes = progress.done_bytes + tensor.size();
        on_progress(progress);
    }
    stream.wait()
}

struct Uploader<'a> {
    arena: &'a Arena,
    weights: &'a Weights,
    /// The one to fill, and the one that is being copied.
    pinned: [Pinned; 2],
}

impl Uploader<'_> {
    fn send_rows(&mut self, tensor: &Tensor, format: Dtype) -> Result {
        let Place { kind, copy, first_row } = tensor.place;
        let stored_row = (tensor.dtype.size() * tensor.width).as_usize();
        let device_row = (format.size() * self.arena.buffer(kind).width).as_usize();
        let rows_at_once = (STAGING.as_usize() / stored_row.max(device_row)).min(tensor.rows).max(1);
        let is_ready = (tensor.dtype, stored_row) == (format, device_row);
        // Of `f32`, to be aligned for any format.
        let mut unconverted = vec![0f32; if is_ready { 0 } else { (rows_at_once * stored_row).div_ceil(4) }];
        for first in (0..tensor.rows).step_by(rows_at_once) {
            let rows = rows_at_once.min(tensor.rows - first);
            let staged = &mut self.pinned[0].bytes()?[..rows * device_row];
            if is_ready {
                self.weights.read(tensor, first, staged)?;
            } else {
                let stored = &mut bytemuck::cast_slice_mut(&mut unconverted)[..rows * stored_row];
                self.weights.read(tensor, first, stored)?;
                let mut pairs = stored.chunks_exact(stored_row).zip(staged.chunks_exact_mut(device_row));
                pairs.try_for_each(|(stored, staged)| convert_row(tensor, stored, format, staged))?;
            }
            self.pinned[0].upload(0..rows * device_row, self.arena.row(kind, copy, first_row + first))?;
            self.swap()?;
        }
        Ok(())
    }

    fn send_tiles(&mut self, tensor: &Tensor, group: usize) -> Result {
        let Place { kind, copy, first_row } = tensor.place;
        for tile in tensor.tiles() {
            let (panels, stride) = (tile.outputs.len() / PANEL, vectors(tile.inputs.len(), group));
            self.weights.read_tile(tensor, &tile, bytemuck::cast_slice_mut(self.pinned[0].bytes()?), stride)?;
            // Whole panels lie end to end on the device too.
            let at_once = if stride == self.arena.buffer(kind).width { panels } else { 1 };
            let (skipped, run) = (size::<Vector>(vectors(tile.inputs.start, group)), size::<Vector>(stride).as_usize());
            for panel in (0..panels).step_by(at_once) {
                let to = self.arena.row(kind, copy, first_row + tile.outputs.start + panel * PANEL) + skipped;
                self.pinned[0].upload(panel * run..(panel + at_once) * run, to)?;
            }
            self.swap()?;
        }
        Ok(())
    }

    fn swap(&mut self) -> Result {
        self.pinned[0].mark()?;
        self.pinned.swap(0, 1);
        Ok(())
    }
}

/// Converts a row to `format`, and pads it with zeros.
fn convert_row(tensor: &Tensor, stored: &[u8], format: Dtype, staged: &mut [u8]) -> Result<(), Failure> {
    let (stored_size, staged_size) = (tensor.dtype.size().as_usize(), format.size().as_usize());
    let (staged, padding) = staged.split_at_mut(tensor.width * staged_size);
    padding.fill(0);
    let mut wide = [0f32; CONVERT_AT_ONCE];
    for (from, to) in stored.chunks(CONVERT_AT_ONCE * stored_size).zip(staged.chunks_mut(CONVERT_AT_ONCE * staged_size))
    {
        let wide = &mut wide[..from.len() / stored_size];
        match tensor.dtype {
            Dtype::Bf16 => {
                let halves = wide.iter_mut().zip(bytemuck::cast_slice::<_, u16>(from));
                halves.for_each(|(value, &upper)| *value = f32::from_bits(u32::from(upper) << 16));
            }
            Dtype::F16 => bytemuck::cast_slice::<_, f16>(from).convert_to_f32_slice(wide),
            Dtype::F32 => wide.copy_from_slice(bytemuck::cast_slice(from)),
            Dtype::Fp8 => unreachable!("no checkpoint in fp8 is opened"),
        }
        match format {
            Dtype::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(wide),
            Dtype::F16 => {
                check_fits_f16(tensor, wide)?;
                bytemuck::cast_slice_mut::<_, f16>(to).convert_from_f32_slice(wide);
            }
            Dtype::F32 => to.copy_from_slice(bytemuck::cast_slice(wide)),
            Dtype::Fp8 => unreachable!("only a cache is in fp8"),
        }
    }
    Ok(())
}

fn check_fits_f16(tensor: &Tensor, values: &[f32]) -> Result<(), Failure> {
    let limit = f16::MAX.to_f32_const();
    // With no early exit, the compiler vectorises it.
    if !values.iter().fold(false, |any, value| any | (value.abs() > limit)) {
        return Ok(());
    }
    let problem = format!("{} has a value beyond {limit}, which is too large for f16", tensor.name);
    Err(Failure::new(Reason::UnsupportedModel, format!("{problem}: use a checkpoint in bf16, on sm_80 or later")))
}
