//! Launches the kernels that only an encoder has.

use plimsoll_model::Value::{Attended, Intermediate, Normed, Qkv, Residual};
use plimsoll_model::{Activate, Attend, Bidirectional, LayerNorm, Param, Program, Role, padded};

use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::step::attention::prefill_shared_bytes;
use crate::step::launch::{Launcher, SMALL_BLOCK, VECTOR, WARP};

/// Those of `kernels/encoder.cu`, and its attention.
pub(crate) struct EncoderKernels {
    embed_input: Function,
    layer_norm: Function,
    activate: Function,
    attend: Function,
}

impl EncoderKernels {
    pub(crate) fn new(program: &Program, [attention, own]: [Result<Module>; 2]) -> Result<Self> {
        let (shared, own) = (prefill_shared_bytes(program.cache.heads[0].head_dim, false), own?);
        Ok(Self {
            embed_input: own.function("embed_input")?,
            layer_norm: own.function("layer_norm")?,
            activate: own.function("activate")?,
            attend: attention?.function("attend_prefill")?.with_shared(shared)?,
        })
    }
}

impl Launcher<'_> {
    fn encoder(&self) -> &EncoderKernels {
        self.kernels.encoder.as_ref().expect("the program is an encoder's")
    }

    pub(crate) fn embed_input(&self, positions: Param, types: Param) -> Result {
        let (arena, hidden) = (self.arena, self.program.hidden);
        let arguments: [&dyn Argument; _] = [
            &self.rows,
            &arena.address(Role::Embedding),
            &arena.param(positions),
            &arena.param(types),
            &hidden,
            &padded(hidden),
            &arena.address(Residual),
        ];
        self.encoder().embed_input.launch(self.queue, [self.counts.rows, 1, 1], SMALL_BLOCK, &arguments)
    }

    pub(crate) fn layer_norm(&self, &LayerNorm { bias, scales, shifts }: &LayerNorm) -> Result {
        let (arena, &Program { hidden, norm_epsilon, .. }) = (self.arena, self.program);
        let arguments: [&dyn Argument; _] = [
            &arena.param(bias),
            &arena.param(scales),
            &arena.param(shifts),
            &hidden,
            &padded(hidden),
            &(hidden as f32).recip(),
            &norm_epsilon,
            &arena.address(Residual),
            &arena.address(Normed),
        ];
        let threads = hidden.div_ceil(VECTOR).next_multiple_of(WARP).min(SMALL_BLOCK);
        self.encoder().layer_norm.launch(self.queue, [self.counts.rows, 1, 1], threads, &arguments)
    }

    pub(crate) fn activate(&self, &Activate { bias, activation }: &Activate) -> Result {
        let arguments: [&dyn Argument; _] =
            [&self.arena.param(bias), &(activation as usize), &self.arena.address(Intermediate)];
        self.on_vectors(&self.encoder().activate, Intermediate.into(), self.counts.rows, &arguments)
    }

    pub(crate) fn attend_both_ways(&self, &Bidirectional { heads, bias }: &Bidirectional) -> Result {
        let (arena, no_cache) = (self.arena, Address::NULL);
        let arguments: [&dyn Argument; _] = [
            &(self.rows + self.offsets.tiles),
            &no_cache,
            &no_cache,
            &0usize,
            &Attend::NO_WINDOW.0,
            &arena.address(Qkv),
            &arena.address(Attended),
            &arena.param(bias),
        ];
        self.encoder().attend.launch(self.queue, [self.counts.tiles, heads.heads, 1], SMALL_BLOCK, &arguments)
    }
}
