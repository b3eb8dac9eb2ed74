//! The time that events measure. It is a model, under which choosing the fastest of several ways has a known answer.
//!
//! A card does one thing at a time. Whatever the sizes, any two launches take longer than any one, but for those in FP8.

use std::time::Duration;

use super::Work;

const LAUNCH: Duration = Duration::from_nanos(4000);
const PROGRAMMATIC_LAUNCH: Duration = Duration::from_nanos(3000);
const FP8_LAUNCH: Duration = Duration::from_nanos(1000);
/// Of the second algorithm that the heuristic offers.
const FASTEST_MATMUL: Duration = Duration::from_nanos(3600);
const OTHER_MATMUL: Duration = Duration::from_nanos(4400);

impl Work {
    pub(super) fn duration(&self) -> Duration {
        match self {
            Self::Kernel(launch) if launch.kernel.has_fp8 => FP8_LAUNCH,
            Self::Kernel(launch) if launch.is_programmatic => PROGRAMMATIC_LAUNCH,
            Self::Matmul(product) if product.algorithm.rank == 2 => FASTEST_MATMUL,
            Self::Matmul(_) => OTHER_MATMUL,
            Self::Kernel(_) | Self::Copy { .. } | Self::Staged { .. } | Self::Fill { .. } | Self::Collective(_) => {
                LAUNCH
            }
            Self::Graph(_) | Self::Wait(_) | Self::Stamp(_) | Self::Crash | Self::Hang => Duration::ZERO,
        }
    }
}
