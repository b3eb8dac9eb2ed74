//! Puts weights, as they are stored, into the form that the device keeps them in.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use plimsoll_checkpoint::Tensor;
use plimsoll_packed::{PANEL, Vector, int8};
use plimsoll_plan::Dtype;
use plimsoll_protocol::{Failure, Reason};

/// Values that are converted at a time, within the first-level cache.
const AT_ONCE: usize = 2048;

/// Converts a row to `format`, and pads it with zeros.
pub(crate) fn convert_row(tensor: &Tensor, stored: &[u8], format: Dtype, staged: &mut [u8]) -> Result<(), Failure> {
    let size = format.size().as_usize();
    staged[tensor.width * size..].fill(0);
    widen(tensor, stored, format, |first, wide| {
        let to = &mut staged[first * size..][..wide.len() * size];
        match format {
            Dtype::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(wide),
            Dtype::F16 => bytemuck::cast_slice_mut::<_, f16>(to).convert_from_f32_slice(wide),
            Dtype::F32 | Dtype::Fp8 => unreachable!("matrices are kept in 16 bits"),
        }
    })
}

/// Rounds all of `tensor` to 8 bits, in panels that lie end to end. The last is filled up with zeros.
pub(crate) fn round_rows(tensor: &Tensor, stored: &[u8], format: Dtype, panels: &mut [Vector]) -> Result<(), Failure> {
    let (stored_row, stride) = ((tensor.dtype.size() * tensor.width).as_usize(), int8::vectors(tensor.width));
    panels[tensor.rows / PANEL * stride..tensor.rows.div_ceil(PANEL) * stride].fill([0; PANEL]);
    stored.chunks_exact(stored_row).enumerate().try_for_each(|(row, stored)| {
        widen(tensor, stored, format, |first, wide| {
            let groups = &mut panels[row / PANEL * stride + int8::vectors(first)..][..int8::vectors(wide.len())];
            int8::set_output(groups, row % PANEL, wide, |weight| weight);
        })
    })
}

/// Hands a row to `take` in runs of `f32`, each with the index of its first value, unless `format` cannot hold them.
fn widen(tensor: &Tensor, stored: &[u8], format: Dtype, mut take: impl FnMut(usize, &[f32])) -> Result<(), Failure> {
    let (size, mut wide) = (tensor.dtype.size().as_usize(), [0f32; AT_ONCE]);
    for (run, from) in stored.chunks(AT_ONCE * size).enumerate() {
        let wide = &mut wide[..from.len() / size];
        match tensor.dtype {
            Dtype::Bf16 => {
                let halves = wide.iter_mut().zip(bytemuck::cast_slice::<_, u16>(from));
                halves.for_each(|(value, &upper)| *value = f32::from_bits(u32::from(upper) << 16));
            }
            Dtype::F16 => bytemuck::cast_slice::<_, f16>(from).convert_to_f32_slice(wide),
            Dtype::F32 => wide.copy_from_slice(bytemuck::cast_slice(from)),
            Dtype::Fp8 => unreachable!("rows in fp8 are decoded"),
        }
        if format == Dtype::F16 {
            check_fits_f16(tensor, wide)?;
        }
        take(run * AT_ONCE, wide);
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
