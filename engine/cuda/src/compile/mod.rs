//! From the kernels' source to loaded modules, by way of the cache or of NVRTC.

pub(crate) mod cache;
pub(crate) mod nvrtc;
mod unit;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use plimsoll_model::{GPU_COUNTS, Model, Shard};
use plimsoll_plan::{ComputeCapability, Dtype, Quantization, Sizing, check_for_gpu};
use plimsoll_protocol::{DevicePhase, Failure, Reason};
use rayon::prelude::*;
pub(crate) use unit::{Formats, Unit};

use crate::Settings;
use crate::driver::{Gpu, Module};
use crate::error::{Error, Result};

/// Fills the cache in `folder` with all that `models` need on each of `capabilities`, on any number of GPUs: in their usual
/// formats, in int8, with an fp8 cache, and with adapters. It needs NVRTC but no driver, and serving from that cache needs no NVRTC.
pub fn precompile(folder: &Path, models: &[Model], capabilities: &[ComputeCapability]) -> Result<(), Failure> {
    let mut units = BTreeMap::new();
    for model in models {
        let model = &Sizing { adapter_slots: Some(1), ..Sizing::default() }.adapt(model.clone())?;
        check_for_gpu(&model.program(), None)?;
        let programs =
            GPU_COUNTS.into_iter().filter_map(|gpus| Shard::new(model, 0, gpus).ok()).map(|it| model.lower(it));
        for program in programs {
            for &capability in capabilities {
                let activation = capability.format_for(model.dtype);
                for (cached, quantize) in [(activation, None), (Dtype::Fp8, Some(Quantization::Int8))] {
                    let needed = Unit::needed(&program, Formats { activation, cached, quantize }, capability);
                    units.extend(needed.map(|unit| (unit.file_name(), unit)));
                }
            }
        }
    }
    units.par_iter().try_for_each(|(_, unit)| keep(folder, unit))
}

/// Those that `PLIMSOLL_CUDA_ARCHITECTURES` lists, as in `sm_89 sm_90`, or else [`ComputeCapability::PRECOMPILED`].
pub fn capabilities_to_precompile() -> Result<Vec<ComputeCapability>, String> {
    let all = ComputeCapability::PRECOMPILED;
    let names = std::env::var("PLIMSOLL_CUDA_ARCHITECTURES").unwrap_or_default();
    if names.trim().is_empty() {
        return Ok(all.into());
    }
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

pub(crate) fn load(gpu: &Gpu, unit: &Unit, settings: &Settings) -> Result<Module> {
    let (folder, name, mut _lock) = (settings.kernel_cache.as_deref(), &unit.file_name(), None);
    let cached = |folder: Option<&Path>| cache::read(folder?, name);
    let image = cached(folder).or_else(|| cached(settings.precompiled.as_deref())).or_else(|| {
        _lock = cache::lock(folder?, name);
        cached(folder)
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
    tracing::info!("compiling {unit}");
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
