//! Chooses the limits that the user left open.

use plimsoll_model::{Model, Program, Task};
use serde::{Deserialize, Serialize};

use crate::ledger::disk;
use crate::sizing::Target;
use crate::{
    Blocks, BufferKind, Bytes, Dtype, GpuInfo, HostLimit, Item, Layout, Ledger, Limits, Measured, Processor,
    Quantization, RequestBudget, Shortfall, Sizing, SizingError, Tokens,
};

const DEFAULT_SEQUENCES: usize = 256;
/// With a state for each, more would take memory that a CPU is too slow to use.
const CPU_SEQUENCES_WITH_STATE: usize = 32;
/// Inputs are short and many, and a GPU has two steps of them at a time.
const GPU_SEQUENCES_TO_POOL: usize = 1024;
/// Steps and request buffers shrink by these factors in turn, until a useful context fits.
const THRIFT: [usize; 3] = [1, 2, 4];
/// Below this, a longer context is worth more than large steps and deep queues.
pub(crate) const USEFUL_CONTEXT: Tokens = Tokens(4096);
/// A plan that leaves less than this is refused, unless the user asked for it.
pub(crate) const LEAST_CONTEXT: Tokens = Tokens(256);
/// In memory that others use too, with no limit on it, the cache holds this much, or one full context.
const CACHE_WITHOUT_LIMIT: Tokens = Tokens(16_384);
/// Every decode step reads all of the cache that is in use, so a CPU gains nothing from more than this.
const CPU_CACHE_WITH_LIMIT: Tokens = Tokens(65_536);

/// The memory plan, as `plimsoll plan --json` and `/report` show it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// Whether every memory holds its items. If not, the figures are those of the smallest plan allowed.
    pub fits: bool,
    /// If it does not fit, by how much.
    pub reason: Option<String>,
    /// If it does not fit, flags that make it fit. Each entry is enough by itself.
    pub suggestions: Vec<String>,
    /// The disk that a download needs.
    pub disk_bytes: Bytes,
    /// What the model is served for.
    #[serde(default)]
    pub task: Task,
    /// What is served.
    pub limits: Limits,
    /// The format of the KV cache.
    pub kv_dtype: Dtype,
    /// What the weights are rounded to as they load.
    #[serde(default)]
    pub quantize: Option<Quantization>,
    /// What open requests may hold.
    pub requests: RequestBudget,
    /// One GPU's memory, or nothing on the CPU.
    pub device: Option<Ledger>,
    /// The memory of the sidecar and the worker together.
    pub host: Ledger,
    /// On a GPU that has warmed up, what was planned beside what was measured.
    pub measured: Option<Measured>,
}

impl Plan {
    /// The host memory of the sidecar.
    pub fn sidecar_bytes(&self) -> Bytes {
        self.host.item(Item::Sidecar)
    }

    /// The host memory of the worker.
    pub fn worker_bytes(&self) -> Bytes {
        self.host.total_bytes - self.sidecar_bytes()
    }
}

/// A plan, with the layout that it sums.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planned {
    /// The sums.
    pub plan: Plan,
    /// What the back end allocates.
    pub layout: Layout,
    /// The plan's reason and suggestions as data, if it does not fit.
    pub shortfall: Option<Shortfall>,
    /// The most that the KV cache may grow to once the allowances are measured. The host's sums have room for it.
    pub max_kv_tokens: Tokens,
}

/// Plans `model` under `sizing`. A model that does not fit is an answer, not an error: see [`Plan::fits`].
pub fn plan(model: &Model, sizing: &Sizing, host: HostLimit) -> Result<Planned, SizingError> {
    plan_on(model, sizing, host, None)
}

/// The same, for the `card` that is really there if there is one.
pub fn plan_on(model: &Model, sizing: &Sizing, host: HostLimit, card: Option<GpuInfo>) -> Result<Planned, SizingError> {
    let problem = Problem::new(model, sizing, host, card)?;
    Ok(problem.explain(problem.solve()))
}

/// A checked request for a plan.
///
/// It is solved for the size of the KV cache. An encoder has none, and that figure is then its context.
#[derive(Clone)]
pub(crate) struct Problem {
    pub model: Model,
    /// That of the first GPU, or of the CPU.
    pub program: Program,
    disk: Bytes,
    pub sizing: Sizing,
    pub host: HostLimit,
    pub card: Option<GpuInfo>,
    pub target: Target,
    /// Unless the user has given them.
    usual_sequences: usize,
}

impl Problem {
    pub(crate) fn new(
        model: &Model,
        sizing: &Sizing,
        host: HostLimit,
        card: Option<GpuInfo>,
    ) -> Result<Self, SizingError> {
        let host = sizing.host_memory.map_or(host, HostLimit::Shared);
        let sizing = Sizing { host_memory: None, ..*sizing };
        let model = sizing.adapt(model.clone())?;
        let (target, program) = sizing.check(&model, card)?;
        let disk = if program.shard.gpus == 1 { disk(&program) } else { disk(&model.program()) };
        let pools_on_gpu = program.is_encoder() && target.processor() == Processor::Gpu;
        let usual_sequences = if pools_on_gpu { GPU_SEQUENCES_TO_POOL } else { DEFAULT_SEQUENCES };
        let mut problem = Self { model, program, disk, target, sizing, host, card, usual_sequences };
        if problem.program.cache.state.is_some() && sizing.max_sequences.is_none() {
            problem.usual_sequences = problem.fit_sequences();
        }
        Ok(problem)
    }

    /// The most that fit, where each takes a state. Short requests run out of slots first, and long ones out of KV
    /// cache. Not knowing which will come, it leaves the cache as many bytes as the states take, if it can use them.
    fn fit_sequences(&self) -> usize {
        let fits = |usual_sequences| {
            let problem = Self { usual_sequences, ..self.clone() };
            let least = problem.cache_for(USEFUL_CONTEXT);
            let Planned { layout, .. } = problem.sum(least, 1);
            let like_bytes =
                Blocks(layout.buffer(BufferKind::States).total().as_usize() / block_bytes(&layout, least)).tokens();
            let cache = self.sizing.kv_tokens.unwrap_or(like_bytes.min(problem.most_cache(1)).max(least));
            problem.sum(cache, 1).plan.fits
        };
        let most = if self.target.processor() == Processor::Cpu { CPU_SEQUENCES_WITH_STATE } else { DEFAULT_SEQUENCES };
        largest(1, most, fits).unwrap_or(1)
    }

    /// Gives a plan that does not fit its reason and its suggestions.
    pub(crate) fn explain(&self, mut planned: Planned) -> Planned {
        if !planned.plan.fits {
            let shortfall = Shortfall::new(self, &planned.plan);
            planned.plan.reason = Some(shortfall.to_string());
            planned.plan.suggestions = shortfall.remedies.iter().map(ToString::to_string).collect();
            planned.shortfall = Some(shortfall);
        }
        planned
    }

    /// The most generous plan that fits, or else the smallest that is allowed.
    pub(crate) fn solve(&self) -> Planned {
        let thrift = self.thrift();
        if let Some(given) = self.sizing.kv_tokens {
            return self.sum(given, thrift);
        }
        let least = self.cache_for(LEAST_CONTEXT).blocks().0;
        let most = self.most_cache(thrift).blocks().0.max(least);
        let blocks = largest(least, most, |blocks| self.sum(Blocks(blocks).tokens(), thrift).plan.fits);
        self.sum(Blocks(blocks.unwrap_or(least)).tokens(), thrift)
    }

    /// The least thrift that leaves room for a useful context.
    pub(crate) fn thrift(&self) -> usize {
        let (useful, thriftiest) = (self.cache_for(USEFUL_CONTEXT), THRIFT[THRIFT.len() - 1]);
        THRIFT.into_iter().find(|&thrift| self.sum(useful, thrift).plan.fits).unwrap_or(thriftiest)
    }

    /// The smallest cache that gives a context of `wanted`, unless the user has settled either.
    pub(crate) fn cache_for(&self, wanted: Tokens) -> Tokens {
        let context = self.sizing.max_context.unwrap_or(wanted.min(self.model.max_positions));
        self.sizing.kv_tokens.unwrap_or(context.blocks().tokens())
    }

    /// The largest cache that the model can use.
    fn most_cache(&self, thrift: usize) -> Tokens {
        let limits = self.limits(self.model.max_positions, thrift);
        let (max_context, all_full) = (limits.max_context, limits.all_full());
        let is_unbounded = self.sizing.shares_gpu(self.card)
            && self.sizing.device_memory.is_none()
            && self.sizing.max_sequences.is_none();
        match (self.target, self.host) {
            _ if self.program.is_encoder() => max_context,
            (Target::Gpus { .. }, _) if is_unbounded => all_full.min(max_context.max(CACHE_WITHOUT_LIMIT)),
            (Target::Gpus { .. }, _) => all_full,
            (_, HostLimit::Unknown | HostLimit::Machine(_)) => all_full.min(max_context.max(CACHE_WITHOUT_LIMIT)),
            (_, HostLimit::Shared(_) | HostLimit::Worker(_)) => all_full.min(max_context.max(CPU_CACHE_WITH_LIMIT)),
        }
    }

    /// What a fitted cache on a GPU would come to if none of the allowances were needed.
    fn max_kv_tokens(&self, limits: &Limits, layout: &Layout) -> Tokens {
        let may_grow = limits.has_cache() && !self.sizing.shares_gpu(self.card);
        let (Target::Gpus { runtime, .. }, None, true) = (self.target, self.sizing.kv_tokens, may_grow) else {
            return limits.kv_tokens;
        };
        let blocks = limits.kv_tokens.blocks().0;
        let block = block_bytes(layout, limits.kv_tokens);
        let grown = Blocks(blocks + runtime.total().as_usize().div_ceil(block)).tokens();
        grown.min(limits.all_full()).max(limits.kv_tokens)
    }

    fn limits(&self, kv_tokens: Tokens, thrift: usize) -> Limits {
        let Sizing { max_context, max_sequences, max_step_tokens, .. } = self.sizing;
        // Large enough to keep the processor busy, small enough that a prefill does not hold up the streams.
        let is_encoder = self.program.is_encoder();
        let usual_step = match (self.target.processor(), is_encoder) {
            (Processor::Cpu, false) => 256,
            (Processor::Cpu, true) => 512,
            (Processor::Gpu, false) => 2048,
            (Processor::Gpu, true) => 8192,
        };
        let one_step = max_step_tokens.filter(|_| is_encoder).unwrap_or(kv_tokens);
        let max_context = max_context.unwrap_or(kv_tokens.min(self.model.max_positions).min(one_step));
        let least_step = max_sequences.unwrap_or(1).max(if is_encoder { max_context.0 } else { 0 });
        let max_step_tokens = max_step_tokens.unwrap_or(Tokens((usual_step / thrift).max(least_step)));
        let max_sequences = max_sequences.unwrap_or(self.usual_sequences.min(max_step_tokens.0));
        let paged =
            Limits::paged(max_context, max_sequences, max_step_tokens, if is_encoder { Tokens(0) } else { kv_tokens });
        Limits { adapter_slots: self.sizing.adapter_slots.unwrap_or(0), ..paged }.with_groups_of(&self.program.cache)
    }

    pub(crate) fn sum(&self, kv_tokens: Tokens, thrift: usize) -> Planned {
        let limits = self.limits(kv_tokens, thrift);
        let processor = self.target.processor();
        let kv_dtype = match self.target {
            Target::Cpu => self.sizing.kv_dtype.unwrap_or(Dtype::F16),
            Target::Gpus { kv_dtype, .. } => kv_dtype,
        };
        let quantize = self.sizing.quantize;
        let layout = Layout::new(&self.program, &limits, processor, kv_dtype, quantize);
        let requests = RequestBudget::new(&limits, processor, self.program.pool().map(|pool| pool.width), thrift);
        let device = Ledger::device(&self.target, &layout);
        let max_kv_tokens = self.max_kv_tokens(&limits, &layout);
        let host = Ledger::host(&self.program, &self.target, &layout, &limits, max_kv_tokens, &requests, self.host);
        let fits = host.fits() && device.as_ref().is_none_or(Ledger::fits);
        let plan = Plan {
            fits,
            reason: None,
            suggestions: Vec::new(),
            disk_bytes: self.disk,
            task: self.model.task(),
            limits,
            kv_dtype,
            quantize,
            requests,
            device,
            host,
            measured: None,
        };
        Planned { plan, layout, shortfall: None, max_kv_tokens }
    }
}

/// What a block of the KV cache takes, in a `layout` that has `kv_tokens`.
fn block_bytes(layout: &Layout, kv_tokens: Tokens) -> usize {
    let cache = layout.buffers().iter().filter(|buffer| buffer.kind.item() == Item::KvCache);
    cache.map(|buffer| buffer.size() * buffer.copies).sum::<Bytes>().as_usize() / kv_tokens.blocks().0
}

/// The largest value in `least..=most` that `fits`, which must hold for all smaller values too.
pub(crate) fn largest(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    if least > most || !fits(least) {
        return None;
    }
    while least < most {
        let middle = least + (most - least).div_ceil(2);
        if fits(middle) { least = middle } else { most = middle - 1 }
    }
    Some(least)
}
