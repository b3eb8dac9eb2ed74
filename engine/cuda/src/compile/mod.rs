//! From the kernels' source to loaded modules, by way of the cache or of NVRTC.

pub(crate) mod cache;
pub(crate) mod nvrtc;
mod unit;

use std::io;
use std::path::Path;

use plimsoll_model::{GPU_COUNTS, Model, Shard};
use plimsoll_plan::{ComputeCapability, Dtype, Quantization, Sizing, check_for_gpu};
use plimsoll_protocol::{DevicePhase, Failure, Reason};
pub(crate) use unit::{Formats, Unit};

use crate::driver::{Gpu, Module};
use crate::error::{Error, Result};

/// Fills the cache in `folder` with all that `model` needs on each of `capabilities`, on any number of GPUs: in its usual
/// formats, in int8, with an fp8 cache, and with adapters. It needs NVRTC but no driver, and serving from that cache needs no NVRTC.
pub fn precompile(folder: &Path, model: &Model, capabilities: &[ComputeCapability]) -> Result<(), Failure> {
    let model = &Sizing { adapter_slots: Some(1), ..Sizing::default() }.adapt(model.clone())?;
    check_for_gpu(&model.program(), None)?;
    let shards = GPU_COUNTS.into_iter().filter_map(|gpus| Shard::new(model, 0, gpus).ok());
    for (program, &capability) in shards.flat_map(|shard| capabilities.iter().map(move |on| (model.lower(shard), on))) {
        let format = capability.format_for(model.dtype);
        for (cached, quantize) in [(format, None), (Dtype::Fp8, Some(Quantization::Int8))] {
            let formats = Formats { activation: format, cached, quantize };
            Unit::needed(&program, formats, capability).try_for_each(|unit| keep(folder, &unit))?;
        }
    }
    Ok(())
}

/// Those that `PLIMSOLL_CUDA_ARCHITECTURES` lists, as in `sm_89 sm_90`, or else [`ComputeCapability::PRECOMPILED`].
pub fn capabilities_to_precompile() -> Result<Vec<ComputeCapability>, String> {
    let all = ComputeCapability::PRECOMPILED;
    let Ok(names) = std::env::var("PLIMSOLL_CUDA_ARCHITECTURES") else { return Ok(all.into()) };
    let unknown =
        |name| format!("PLIMSOLL_CUDA_ARCHITECTURES has {name}, which is none of {:?}", all.map(|it| it.to_string()));
    names
        .split_whitespace()
        .map(|name| all.into_iter().find(|it| it.to_string() == name).ok_or_else(|| unknown(name)))
        .collect()
}

/// Sees that `unit` is in the cache.
pub(crate) fn keep(folder: &Path, unit: &Unit) -> Result<(), Failure> {
    let _lock = cache::lock(folder, &unit.file_name());
    if cache::read(folder, &unit.file_name()).is_some() {
        return Ok(());
    }
    let compiled = nvrtc::compile(unit, None).map_err(|error| error.during(DevicePhase::LoadingKernels))?;
    store(folder, unit, &compiled)
        .map_err(|error| Failure::new(Reason::EngineError, format!("cannot write to {}: {error}", folder.display())))
}

/// The log says what each kernel takes of registers and shared memory.
fn store(folder: &Path, unit: &Unit, compiled: &nvrtc::Compiled) -> io::Result<()> {
    cache::write(folder, &unit.log_name(), compiled.log.as_bytes())?;
    cache::write(folder, &unit.file_name(), &compiled.image)
}

pub(crate) fn load(gpu: &Gpu, unit: &Unit, folder: Option<&Path>) -> Result<Module> {
    let cached = || cache::read(folder?, &unit.file_name());
    let mut _lock = None;
    let image = cached().or_else(|| {
        _lock = cache::lock(folder?, &unit.file_name());
        cached()
    });
    if let Some(image) = image {
        // SAFETY: its checksum shows it to be all that NVRTC made.
        match unsafe { Module::load(&image) } {
            // It may come from an NVRTC that is newer than this driver.
            Err(Error::Call { status, .. }) => {
                tracing::warn!("compiling {unit} again: the cached one gave {status}")
            }
            outcome => return outcome,
        }
    }
    let compiled = nvrtc::compile(unit, Some(gpu.driver()))?;
    tracing::debug!("compiled {unit}:\n{}", compiled.log);
    if let Some(folder) = folder
        && let Err(error) = store(folder, unit, &compiled)
    {
        tracing::debug!("cannot keep {unit} in {}: {error}", folder.display());
    }
    // SAFETY: it is what NVRTC has just made.
    unsafe { Module::load(&compiled.image) }
}
