//! What the CUDA kernels can run. It is data here, so that the operator refuses what the worker would.

use plimsoll_model::Program;
use plimsoll_packed::PANEL;

use crate::{Quantization, SizingError};

/// An mma takes 16 dimensions at a time.
const HEAD_DIM_STEP: usize = 16;
/// The most dimensions of attention's output whose sums stay in a warp's registers.
const MAX_HEAD_PART: usize = 128;
/// The row that a norm holds in registers.
const MAX_HIDDEN: usize = 16_384;

/// How many thread blocks share the output of a head. Each works out all the scores.
pub const fn head_parts(head_dim: usize) -> usize {
    head_dim.div_ceil(MAX_HEAD_PART)
}

/// Refuses a program that the kernels cannot run.
pub fn check_for_gpu(program: &Program, quantize: Option<Quantization>) -> Result<(), SizingError> {
    let (head_dim, hidden) = (program.cache.heads.head_dim, program.hidden);
    let mut delta_dims = program.cache.state.iter().flat_map(|state| [state.heads.key_dim, state.heads.value_dim]);
    let problem = if head_parts(head_dim) > 2 || !head_dim.is_multiple_of(HEAD_DIM_STEP * head_parts(head_dim)) {
        format!("head_dim is {head_dim}, but on a GPU it must be a multiple of 16 up to 128, or of 32 up to 256")
    } else if hidden > MAX_HIDDEN {
        format!("hidden_size is {hidden}, but on a GPU it must be at most {MAX_HIDDEN}")
    } else if let Some(dim) = delta_dims.find(|dim| *dim > MAX_HEAD_PART || !dim.is_multiple_of(HEAD_DIM_STEP)) {
        format!("a linear attention head is {dim} wide, but on a GPU it must be a multiple of 16 up to 128")
    } else if quantize.is_some() && !program.is_aligned_to(PANEL) {
        format!("partial_rotary_factor divides a head where int8 on a GPU cannot: at other than a multiple of {PANEL}")
    } else {
        return Ok(());
    };
    Err(SizingError::CpuOnly(problem))
}
