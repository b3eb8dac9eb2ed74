//! Chooses between the CPU and a GPU. A worker that was asked for a GPU never falls back to the CPU.

use plimsoll_cuda::{Gpu, Probed};
use plimsoll_plan::{Device, GpuInfo, Sizing, SizingError};
use plimsoll_protocol::{Failure, Reason};

/// The smallest card that `sizing` is served on, or `None` for the CPU. Finding it takes none of its memory.
pub fn choose_card(sizing: &Sizing) -> Result<Option<GpuInfo>, Failure> {
    match (sizing.device, sizing.wants_gpu()) {
        (Device::Cpu, false) => Ok(None),
        (Device::Cpu, true) => Err(SizingError::GpuSettingsOnCpu.into()),
        (_, true) => {
            let found = Probed::find_several(sizing.gpu_count())?;
            found.iter().map(Probed::usable).collect::<Result<Vec<_>, _>>().map(GpuInfo::tightest)
        }
        (_, false) => match Probed::find() {
            Ok(found) => found.usable().map(Some).map_err(|failure| Failure {
                message: format!("{failure}. To use the CPU, give --device cpu"),
                ..failure
            }),
            Err(absence) => {
                tracing::info!("using the CPU, since {absence}");
                Ok(None)
            }
        },
    }
}

/// The card that a plan for `sizing` is about, if it is the one in this machine. A plan needs none to be there.
pub fn card_to_plan_for(sizing: &Sizing) -> Result<Option<GpuInfo>, Failure> {
    let is_described = sizing.gpu_type.is_some() || sizing.device_memory.is_some();
    if is_described || sizing.device == Device::Cpu {
        return Ok(None);
    }
    match Probed::find() {
        // Only a context can see what other processes hold. With too few cards here, the first stands for the others.
        Ok(_) => {
            let gpus = Gpu::open_several(sizing.gpu_count()).or_else(|_| Gpu::open_several(1))?;
            Ok(GpuInfo::tightest(gpus.iter().map(Gpu::card)))
        }
        Err(absence) if sizing.wants_gpu() => {
            Err(Failure::new(Reason::InvalidSizing, format!("{}, since {absence}", SizingError::GpuNotDescribed)))
        }
        Err(_) => Ok(None),
    }
}
