//! What the CUDA kernels can run. It is data here, so that the operator refuses what the worker would.

use plimsoll_model::{CacheSpec, Heads, Op, Program};
use plimsoll_packed::PANEL;

use crate::{Quantization, SizingError};

/// An mma takes 16 dimensions at a time.
const HEAD_DIM_STEP: usize = 16;
/// The most dimensions of attention's output whose sums stay in a warp's registers.
const MAX_HEAD_PART: usize = 128;
/// The warps that share a wide head.
const WIDE_PARTS: usize = 4;
/// The row that a norm holds in registers.
const MAX_HIDDEN: usize = 16_384;

/// How many thread blocks share the output of a head. Each works out all the scores.
pub const fn head_parts(head_dim: usize) -> usize {
    head_dim.div_ceil(MAX_HEAD_PART)
}

/// Whether attention with these `heads` takes the kernels in which a thread block's warps share each head.
pub fn is_wide(cache: &CacheSpec, heads: Heads) -> bool {
    cache.latent.is_some() || heads.head_dim > 2 * MAX_HEAD_PART
}

/// How many parts a head's output is in, and the width of one.
pub fn output_parts(cache: &CacheSpec, heads: Heads) -> (usize, usize) {
    let parts = if is_wide(cache, heads) { WIDE_PARTS } else { head_parts(heads.head_dim) };
    (parts, cache.latent.unwrap_or(heads.head_dim) / parts)
}

/// Refuses a program that the kernels cannot run.
pub fn check_for_gpu(program: &Program, quantize: Option<Quantization>) -> Result<(), SizingError> {
    let (cache, hidden) = (&program.cache, program.hidden);
    let is_possible = |&heads: &Heads| {
        let (parts, dim) = output_parts(cache, heads);
        dim <= MAX_HEAD_PART && [dim * parts, heads.head_dim].iter().all(|it| it.is_multiple_of(HEAD_DIM_STEP * parts))
    };
    let mut linear_dims = cache.state.iter().flat_map(|state| [state.heads.key_dim, state.heads.value_dim]);
    let is_ragged = |op: &Op| matches!(op, Op::ProjectHeads(it) if !it.widths[0].is_multiple_of(2 * HEAD_DIM_STEP));
    let is_narrow = |dim: usize| dim <= MAX_HEAD_PART && dim.is_multiple_of(HEAD_DIM_STEP);
    let encoder_head = |op: &Op| if let Op::Bidirectional(it) = op { Some(it.heads.head_dim) } else { None };
    let problem = if cache.latent.is_some() && (!is_possible(&cache.heads[0]) || program.ops().any(is_ragged)) {
        "on a GPU, kv_lora_rank and qk_rope_head_dim must be multiples of 64, and qk_nope_head_dim of 32".into()
    } else if let Some(Heads { head_dim, .. }) = cache.distinct_heads().find(|it| !is_possible(it)) {
        format!(
            "head_dim is {head_dim}, but on a GPU it must be a multiple of 16 up to 128, of 32 up to 256, or of 64 up to 512"
        )
    } else if let Some(dim) = program.ops().find_map(encoder_head).filter(|&dim| !is_narrow(dim)) {
        format!("attention heads are {dim} wide, but an encoder's must be a multiple of 16 on a GPU")
    } else if cache.distinct_heads().filter(|&it| !is_wide(cache, it)).count() > 1 {
        "on a GPU, layers may have heads of two sizes only if one is over 256 wide".into()
    } else if program.attends().any(|it| it.sinks.is_some() && is_wide(cache, it.heads)) {
        "on a GPU, heads that have sinks must be at most 256 wide".into()
    } else if hidden > MAX_HIDDEN {
        format!("hidden_size is {hidden}, but on a GPU it must be at most {MAX_HIDDEN}")
    } else if let Some(dim) = linear_dims.find(|&dim| !is_narrow(dim)) {
        format!("a linear attention head is {dim} wide, but on a GPU it must be a multiple of 16 up to 128")
    } else if quantize.is_some() && !program.is_aligned_to(PANEL) {
        format!("partial_rotary_factor divides a head where int8 on a GPU cannot: at other than a multiple of {PANEL}")
    } else {
        return Ok(());
    };
    Err(SizingError::CpuOnly(problem))
}
