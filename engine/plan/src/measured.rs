//! Puts what a warm-up measured in the place of the allowances, and sizes the KV cache from what is left.

use plimsoll_model::Model;
use serde::{Deserialize, Serialize};

use crate::fit::{LEAST_CONTEXT, Problem, largest};
use crate::{
    Blocks, Bytes, GpuInfo, HostLimit, Item, Ledger, Limits, MARGIN, Planned, RuntimeMemory, Sizing, SizingError,
    Tokens,
};

/// The plan that was made before start-up, beside what was then found. The plan's own figures are those served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measured {
    /// The allowance for the driver and its libraries, with the margin.
    pub planned_runtime_bytes: Bytes,
    /// What the context, the kernels, cuBLASLt and NCCL really took. On a shared card, this and the next are the allowances.
    pub runtime_bytes: Bytes,
    /// The budget of the graphs.
    #[serde(default)]
    pub planned_graph_bytes: Bytes,
    /// What they really took.
    #[serde(default)]
    pub graph_bytes: Bytes,
    /// What is kept free.
    pub margin_bytes: Bytes,
    /// What other processes held of the card.
    pub other_processes_bytes: Bytes,
    /// The KV cache that was planned. The one that is served may be smaller or larger.
    pub planned_kv_tokens: Tokens,
}

impl Planned {
    /// This plan, once all but its KV cache is allocated and the driver has taken `runtime` of `card`.
    /// The cache shrinks if it must, and the context with it, unless `sizing` has fixed them. Then state slots do.
    /// It grows if it can, up to [`Planned::max_kv_tokens`]. The context does not: buffers are allocated for it.
    pub fn with_measured(
        &self,
        model: &Model,
        sizing: &Sizing,
        card: GpuInfo,
        runtime: RuntimeMemory,
    ) -> Result<Self, SizingError> {
        let allowed = |item| self.plan.device.as_ref().map(|device| device.item(item)).unwrap_or_default();
        // Models that start together would each take the others for the driver. Only the sum is known.
        let (held_by_others, runtime) = if sizing.shares_gpu(Some(card)) {
            let allowance = RuntimeMemory { driver: allowed(Item::Runtime) - MARGIN, graphs: allowed(Item::Graphs) };
            (card.held_by_others + runtime.total() - allowance.total(), allowance)
        } else {
            (card.held_by_others, runtime)
        };
        let card = GpuInfo { held_by_others, runtime: Some(runtime), ..card };
        let planned = self.plan.limits;
        // The step is allocated by now. A remedy that counted on a smaller one would not fit on the next start.
        let allocated = Sizing { max_step_tokens: Some(planned.max_step_tokens), ..*sizing };
        let problem = Problem::new(model, &allocated, HostLimit::Unknown, Some(card))?;
        let with_pools = |kv_tokens: Tokens, max_sequences| {
            let limits =
                Limits { kv_tokens, max_sequences, max_context: planned.max_context.min(kv_tokens), ..planned };
            let limits = if planned.has_cache() { limits.with_groups_of(&problem.program.cache) } else { planned };
            let mut settled = Self { layout: self.layout.with_cache(&limits), ..self.clone() };
            settled.plan.limits = limits;
            settled.plan.device = Ledger::device(&problem.target, &settled.layout);
            settled.plan.fits = settled.plan.device.as_ref().is_some_and(Ledger::fits);
            settled
        };
        let cache = |blocks| Blocks(blocks).tokens().min(self.max_kv_tokens);
        let least = problem.cache_for(LEAST_CONTEXT).blocks().0;
        let fewest = sizing.max_sequences.unwrap_or(1);
        let sequences = largest(fewest, planned.max_sequences, |count| with_pools(cache(least), count).plan.fits);
        let with_cache = |kv_tokens| with_pools(kv_tokens, sequences.unwrap_or(planned.max_sequences));
        let blocks = largest(least, self.max_kv_tokens.blocks().0, |blocks| with_cache(cache(blocks)).plan.fits);

        let mut settled = with_cache(cache(blocks.unwrap_or(least)));
        settled.plan.measured = Some(Measured {
            planned_runtime_bytes: allowed(Item::Runtime),
            runtime_bytes: runtime.driver,
            planned_graph_bytes: allowed(Item::Graphs),
            graph_bytes: runtime.graphs,
            margin_bytes: MARGIN,
            other_processes_bytes: card.held_by_others,
            planned_kv_tokens: planned.kv_tokens,
        });
        Ok(problem.explain(settled))
    }
}
