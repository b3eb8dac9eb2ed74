//! What a decode step takes, and what one more row adds to it.

use plimsoll_model::Program;
use plimsoll_plan::{Item, Plan};

/// A model of a decode step's time, in any one unit. Only the ratios matter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCost {
    /// Of any step: reading the weights.
    pub fixed: f32,
    /// Of each row: multiplying by them.
    pub row: f32,
    /// Of each key that a row attends to.
    pub key: f32,
    /// Of a step that has drafts, if the back end must then stand idle until the host has seen the results.
    pub stall: f32,
}

/// Two cores. More have more arithmetic for each byte that they read, and so draft less than they could.
mod cpu {
    pub(super) const BYTES_A_SECOND: f32 = 38e9;
    pub(super) const MULTIPLICATIONS_A_SECOND: f32 = 85e9;
}

/// Round figures for a data-centre card, which are assumed and not measured.
mod gpu {
    pub(super) const BYTES_A_SECOND: f32 = 1.6e12;
    pub(super) const MULTIPLICATIONS_A_SECOND: f32 = 100e12;
    pub(super) const SECONDS_TO_START_A_LAYERS_KERNELS: f32 = 30e-6;
    pub(super) const SECONDS_TO_THE_HOST_AND_BACK: f32 = 150e-6;
}

impl StepCost {
    /// In seconds, for a whole model as it is planned. If that is on GPUs, `gpus` share it.
    pub fn of(program: &Program, plan: &Plan, gpus: usize) -> Self {
        let ledger = plan.device.as_ref().unwrap_or(&plan.host);
        let [weights, cache] = [Item::Weights, Item::KvCache].map(|item| ledger.item(item).0 as f32);
        let (counts, layers) = (program.weight_counts(), program.layers.len() as f32);
        // A row is taken to bring experts of its own, which is so for the small steps that drafts are for.
        let share = |count: usize| weights * count as f32 / counts.all as f32;
        let (parameters, routed, weights) =
            (counts.active() as f32, share(counts.routed), weights - share(counts.experts));
        match plan.device {
            None => Self {
                fixed: weights / cpu::BYTES_A_SECOND,
                row: parameters / cpu::MULTIPLICATIONS_A_SECOND + routed / cpu::BYTES_A_SECOND,
                key: 2.0 * layers * program.cache.heads[0].query_width() as f32 / cpu::MULTIPLICATIONS_A_SECOND,
                stall: 0.0,
            },
            Some(_) => Self {
                fixed: weights / gpu::BYTES_A_SECOND + layers * gpu::SECONDS_TO_START_A_LAYERS_KERNELS,
                row: parameters / gpus as f32 / gpu::MULTIPLICATIONS_A_SECOND + routed / gpu::BYTES_A_SECOND,
                // Each row reads its keys and values for itself.
                key: cache / plan.limits.kv_tokens.0 as f32 / gpu::BYTES_A_SECOND,
                stall: gpu::SECONDS_TO_THE_HOST_AND_BACK,
            },
        }
    }

    pub(crate) fn of_row(&self, keys: usize) -> f32 {
        self.row + self.key * keys as f32
    }
}
