//! One model on each of the known cards.

use plimsoll_model::Model;
use serde::Serialize;

use crate::{GPU_COUNTS, GpuType, HostLimit, Plan, Sizing, SizingError, plan};

/// How a model does on one type of card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    /// The card.
    pub gpu_type: GpuType,
    /// How many: as given, or else the fewest that fit, or else the most that can share the model.
    pub gpus: usize,
    /// The plan for them.
    pub plan: Plan,
}

/// Plans `model` for each known card, smallest first. A card that `sizing` cannot apply to is left out.
pub fn compare(model: &Model, sizing: &Sizing) -> Result<Vec<Comparison>, SizingError> {
    let on = |gpu_type, gpus| {
        let sizing = Sizing { gpu_type: Some(gpu_type), gpus: Some(gpus), ..*sizing };
        plan(model, &sizing, HostLimit::Unknown).map(|planned| Comparison { gpu_type, gpus, plan: planned.plan })
    };
    // The largest card can do all that any can, so what it refuses is a fault of the sizing.
    on(GpuType::LARGEST, sizing.gpus.unwrap_or(1))?;
    let fewest = |gpu_type| {
        let counts = GPU_COUNTS.into_iter().filter(|&count| sizing.gpus.is_none_or(|given| given == count));
        counts.filter_map(|count| on(gpu_type, count).ok()).reduce(|few, more| if few.plan.fits { few } else { more })
    };
    Ok(GpuType::ALL.into_iter().filter_map(fewest).collect())
}
