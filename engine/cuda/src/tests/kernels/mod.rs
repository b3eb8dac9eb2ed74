//! Each kernel alone, with a guarded allocation for each matrix: the self-test's checks, strictly and on harder cases.

mod attention;
mod experts;
mod gemm;
mod pointwise;
mod recur;
mod sampler;

use plimsoll_model::Model;
use plimsoll_plan::{Dtype, Layout, Limits, Processor, Tokens};

use super::{formats, models, on_every_gpu, settings};
use crate::Gpu;
use crate::compile::Formats;
use crate::error::Result;
use crate::self_test::SelfTest;
use crate::step::decoder::Decoder;
use crate::step::launch::Kernels;
use crate::tuning::rig::{Rig, Span};

/// The kernels, and buffers that are only just large enough for a step.
pub(super) struct Bench {
    pub decoder: Decoder,
    layout: Layout,
    limits: Limits,
}

fn for_every_model(body: impl Fn(&Gpu, &Model, Dtype)) {
    on_every_gpu(|gpu| models().iter().for_each(|(model, cached)| body(gpu, model, *cached)));
}

impl Bench {
    pub(super) fn new(gpu: &Gpu, model: &Model, cached: Dtype, spans: &[Span], rows: usize) -> Self {
        Self::in_formats(gpu, model, formats(model, cached, gpu.card().capability), spans, rows)
    }

    fn in_formats(gpu: &Gpu, model: &Model, formats: Formats, spans: &[Span], rows: usize) -> Self {
        let contexts = || spans.iter().map(|(position, length)| Tokens(position + length).blocks().tokens());
        let (max_context, kv_tokens) = (contexts().max().unwrap(), Tokens(contexts().map(|it| it.0).sum()));
        let limits = Limits::paged(max_context, spans.len(), Tokens(rows), kv_tokens);
        let program = &model.program();
        let kv_tokens = if program.is_encoder() { Tokens(0) } else { kv_tokens };
        let adapter_slots = if model.takes_adapters { 3 } else { 0 };
        let limits = Limits { kv_tokens, adapter_slots, ..limits }.with_groups_of(&program.cache);
        let layout = Layout::new(program, &limits, Processor::Gpu, formats.cached, formats.quantize);
        let kernels = Kernels::load(gpu, program, formats, &settings()).unwrap();
        let mut decoder = Decoder::new(kernels, &layout, true).unwrap();
        decoder.prepare_gemms().unwrap();
        Self { decoder, layout, limits }
    }

    pub(super) fn rig(&self) -> Rig<'_> {
        Rig::new(&self.decoder, &self.layout, &self.limits, &settings()).unwrap()
    }

    #[track_caller]
    fn test<T>(&self, check: impl FnOnce(&SelfTest) -> Result<T>) -> T {
        check(&SelfTest::strict(&self.rig())).unwrap()
    }
}
