//! What one GPU holds, and its part in each stage of start-up.

use std::sync::{Arc, Mutex, PoisonError};

use plimsoll_checkpoint::Weights;
use plimsoll_model::Program;
use plimsoll_plan::{Bytes, GpuInfo, Layout, Limits};
use plimsoll_protocol::DevicePhase::{Allocating, LoadingKernels};
use plimsoll_protocol::{Failure, KernelReport, Progress};

use crate::compile::Formats;
use crate::driver::arena::Arena;
use crate::driver::free_memory;
use crate::error::{Result, during};
use crate::gemm::Blas;
use crate::parallel::peers::Link;
use crate::self_test::SelfTest;
use crate::start::kept::{Exported, Kept};
use crate::start::load::load_weights;
use crate::step::backend::Runner;
use crate::step::decoder::Decoder;
use crate::step::launch::Kernels;
use crate::tuning::rig::Rig;
use crate::{Gpu, Settings, tuning};

/// What every rank is made from.
pub(crate) struct Blueprint {
    /// By rank.
    pub parts: Vec<(Program, Weights)>,
    pub layout: Layout,
    pub limits: Limits,
    pub formats: Formats,
    pub settings: Settings,
    /// If weights are kept: each rank's earlier ones, until it takes them, and the memory that start-up may borrow.
    pub kept: Option<(Mutex<Vec<Option<Exported>>>, Bytes)>,
}

pub(crate) struct Rank {
    pub runner: Runner,
    pub index: usize,
    pub report: KernelReport,
    cache: Option<Arena>,
    kept: Option<Kept>,
    card: GpuInfo,
    blueprint: Arc<Blueprint>,
}

impl Rank {
    /// Loads the kernels, and allocates all but the KV cache.
    pub(crate) fn new(gpu: &Gpu, blueprint: &Arc<Blueprint>) -> Result<Self, Failure> {
        let Blueprint { parts, layout, formats, settings, .. } = &**blueprint;
        let (index, stream) = (gpu.rank(), gpu.stream);
        let kernels = during(LoadingKernels, || {
            // The first rank compiles them, and the others find them in the cache.
            static COMPILER: Mutex<()> = Mutex::new(());
            let _turn = COMPILER.lock().unwrap_or_else(PoisonError::into_inner);
            Blas::check(gpu)?;
            Kernels::load(gpu, &parts[index].0, *formats, settings)
        })?;
        let (kept, runner) = during(Allocating, || {
            let open = |(earlier, room): &(Mutex<Vec<Option<_>>>, _)| {
                let own = earlier.lock().unwrap_or_else(PoisonError::into_inner).get_mut(index).and_then(Option::take);
                Kept::open(&kernels, layout, &parts[index].1, own, *room)
            };
            let kept = blueprint.kept.as_ref().map_or(Ok(None), open)?;
            let arena = match &kept {
                None => Arena::fixed(stream, layout, settings.guard_buffers),
                Some(kept) if kept.has_weights() => Arena::around(stream, layout, Arena::stand_ins(layout)?),
                Some(kept) => Arena::around(stream, layout, kept.arena(layout)),
            };
            Ok((kept, Runner::new(stream, Decoder::within(arena?, kernels)?)?))
        })?;
        let report = KernelReport { failed: settings.failed_kernels.clone(), ..KernelReport::default() };
        Ok(Self { runner, index, report, cache: None, kept, card: gpu.card(), blueprint: Arc::clone(blueprint) })
    }

    pub(crate) fn connect(&mut self, link: &Arc<Link>) -> Result {
        self.runner.decoder.peers = Some(link.connect(self.index, self.runner.stream)?);
        Ok(())
    }

    /// Chooses the variant of each kernel.
    pub(crate) fn tune(&mut self) -> Result {
        let Blueprint { layout, limits, settings, .. } = &*self.blueprint;
        let rig = Rig::small(&self.runner.decoder, layout, limits, settings)?;
        self.runner.choices = tuning::choose(&rig, settings, &mut self.report)?;
        Ok(())
    }

    /// Tests the chosen variants, and replaces those that fail. It overwrites the weights' buffers.
    pub(crate) fn test_kernels(&mut self) -> Result {
        let Blueprint { layout, limits, settings, .. } = &*self.blueprint;
        let Runner { decoder, choices, .. } = &mut self.runner;
        let rig = Rig::small(decoder, layout, limits, settings)?;
        SelfTest::new(&rig).run(choices, &mut self.report)?;
        self.report.choices = choices.describe(decoder);
        Ok(())
    }

    /// It takes minutes and no device memory, so whatever changes meanwhile is another process's doing.
    pub(crate) fn load_weights(&mut self, on_progress: &mut dyn FnMut(Progress)) -> Result {
        let (Runner { stream, decoder, .. }, Blueprint { parts, formats, layout, .. }) =
            (&mut self.runner, &*self.blueprint);
        decoder.write_frequencies()?;
        if let Some(kept) = self.kept.as_ref().filter(|kept| kept.has_weights()) {
            decoder.arena.replace_weights(kept.arena(layout));
            return Ok(());
        }
        let free_before = free_memory()?;
        load_weights(*stream, &decoder.arena, &parts[self.index].1, *formats, on_progress)?;
        self.card.held_by_others = self.card.held_by_others + free_before - free_memory()?;
        Ok(())
    }

    pub(crate) fn export_weights(&mut self) -> Result<Option<Exported>> {
        let (kernels, Blueprint { layout, parts, .. }) = (&self.runner.decoder.kernels, &*self.blueprint);
        self.kept.as_mut().map_or(Ok(None), |kept| kept.export(kernels, layout, &parts[self.index].1))
    }

    pub(crate) fn allocate_cache(&mut self, layout: &Layout) -> Result {
        let Runner { stream, decoder, .. } = &self.runner;
        self.cache = Some(decoder.arena.attach_cache(
            *stream,
            decoder.program(),
            layout,
            self.blueprint.settings.guard_buffers,
        )?);
        Ok(())
    }

    /// What the driver and the libraries have taken.
    pub(crate) fn runtime(&self) -> Result<Bytes> {
        let arenas = self.cache.iter().chain([&self.runner.decoder.arena]).map(Arena::size).sum();
        Ok(self.card.memory - self.card.held_by_others - free_memory()? - arenas)
    }

    /// Frees the cache of the warm-up, and gives the card and the runtime as they then are.
    pub(crate) fn measure(&mut self) -> Result<(GpuInfo, Bytes)> {
        self.cache = None;
        Ok((self.card, self.runtime()?))
    }
}
