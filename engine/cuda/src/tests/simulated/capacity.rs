//! What is advertised is served: for random shapes, cards and counts of them, a plan that fits is filled.

use std::cmp::Ordering;
use std::fs;

use fastrand::Rng;
use plimsoll_checkpoint::Weights;
use plimsoll_model::{Model, ModelShape};
use plimsoll_plan::{Bytes, ComputeCapability, GpuInfo, HostLimit, Item, Limits, Planned, Sizing, Tokens, plan_on};
use plimsoll_protocol::{Event, Finish, Generation, RequestId};
use plimsoll_scheduler::Scheduler;

use super::{state, statistics};
use crate::tests::{RAGGED, settings, simulate, with_experts};
use crate::{Gpu, Loader, Settings, WarmedUp};

const CASES: u64 = 16;
/// The driver rounds the cache up by less than this.
const ROUNDING: Bytes = Bytes::mib(2);

struct Case {
    model: Model,
    sizing: Sizing,
    /// Of each card. It, and nothing else, limits the cache.
    memory: Bytes,
    /// Whether it is small enough for the kernels to run, with a guard round each matrix.
    computes: bool,
}

impl Case {
    fn new(seed: u64, rng: &mut Rng) -> Self {
        let (gpus, computes) = (1 << (seed % 4), seed % 5 == 1);
        let scale = if computes { 1 } else { 16 };
        let quantization_group = rng.bool().then_some(64);
        let mut width = |most: usize| rng.usize(1..most * scale).next_multiple_of(quantization_group.unwrap_or(1));
        let (hidden, intermediate) = (width(100), width(200));
        let (kv_heads, max_sequences) = (1 << rng.usize(..if computes { 2 } else { 5 }), rng.usize(4..=8));
        let kv_tokens = Tokens(rng.usize(500..=500 + 100 * scale));
        let shape = ModelShape {
            layers: rng.usize(1..=scale),
            hidden,
            intermediate,
            heads: kv_heads.max(gpus) * [1, 3][rng.usize(..2)],
            kv_heads,
            vocab: rng.usize(20..300 * scale),
            max_positions: Tokens(rng.usize(kv_tokens.0 / 2 + 100..2 * kv_tokens.0)),
            tied_embeddings: rng.bool(),
            quantization_group,
            ..RAGGED
        };
        let model = if seed % 3 == 2 { with_experts(shape, 6, 2) } else { shape.model() };
        let max_step_tokens = Some(Tokens(rng.usize(64..400)));
        let sizing =
            Sizing { gpus: Some(gpus), max_sequences: Some(max_sequences), max_step_tokens, ..Sizing::default() };
        let ample = GpuInfo {
            capability: ComputeCapability(80),
            memory: Bytes(1 << 34),
            held_by_others: Bytes(0),
            runtime: None,
        };
        let wanted = plan_on(&model, &Sizing { kv_tokens: Some(kv_tokens), ..sizing }, HostLimit::Unknown, Some(ample));
        Self { model, sizing, memory: wanted.unwrap().plan.device.unwrap().total_bytes, computes }
    }

    fn load(&self, gpus: &[Gpu], Planned { plan, layout, .. }: &Planned, graphs: bool) -> WarmedUp {
        let Self { ref model, computes, .. } = *self;
        let (weights, settings) =
            (&Weights::random(model), &Settings { graphs, guard_buffers: computes, ..settings() });
        let (gpu, limits) = (&gpus[0], &plan.limits);
        Loader { gpu, model, weights, layout, limits, settings, keeping: None, on_progress: &mut |_| {} }
            .load_with(&gpus[1..])
            .unwrap()
    }

    fn fill(&self, rng: &mut Rng) {
        let gpus = Gpu::open_several(self.sizing.gpu_count()).unwrap();
        let card = GpuInfo::tightest(gpus.iter().map(Gpu::card));
        let planned = plan_on(&self.model, &self.sizing, HostLimit::Unknown, card).unwrap();
        let settle = |warm: &WarmedUp| planned.with_measured(&self.model, &self.sizing, warm.card(), warm.runtime());

        // One card loses so much after the plan is made that the cache must shrink by a part, or can grow by only that.
        let (must_shrink, graphs) = (rng.bool(), rng.bool());
        let cache = planned.plan.device.as_ref().unwrap().item(Item::KvCache);
        let roomy = settle(&self.load(&gpus, &planned, graphs)).unwrap().plan.device.unwrap();
        let spare = roomy.budget_bytes - roomy.total_bytes + roomy.item(Item::KvCache) - cache;
        let part = Bytes(cache.0 / rng.u64(3..9));
        let lost = if must_shrink { spare + part } else { spare - part };
        fs::write(state("neighbour"), format!("{}:{}", lost.0, rng.usize(..gpus.len()))).unwrap();

        let warm = self.load(&gpus, &planned, graphs);
        let Planned { plan, layout, .. } = settle(&warm).unwrap();
        let change = if must_shrink { Ordering::Less } else { Ordering::Greater };
        assert!(plan.fits && plan.limits.kv_tokens.cmp(&planned.plan.limits.kv_tokens) == change, "{plan:?}");

        let (mut backend, ready) = (warm.allocate_cache(&layout).unwrap(), statistics());
        let (mut scheduler, mut fullest) = (Scheduler::new(plan.limits, plan.requests, self.model.vocab), Tokens(0));
        let requests = overload(&plan.limits, self.model.vocab, rng);
        (1..).zip(&requests).for_each(|(id, request)| scheduler.submit(RequestId(id), request.clone()));
        while !scheduler.is_idle() {
            scheduler.step(backend.as_mut()).unwrap();
            fullest = fullest.max(scheduler.load().kv_used);
        }

        let events = scheduler.take_events();
        assert_eq!(
            events.iter().filter(|(_, event)| *event == Event::Finished(Finish::Length)).count(),
            requests.len()
        );
        assert_eq!((fullest, &statistics()["allocations"]), (plan.limits.kv_tokens, &ready["allocations"]));
        let free = backend.free_device_memory().unwrap().unwrap();
        assert!(free + ROUNDING >= plan.measured.unwrap().margin_bytes, "only {free} is free");
    }
}

/// As many requests as may run, which together outgrow the cache, and then one of the longest.
fn overload(limits: &Limits, vocab: usize, rng: &mut Rng) -> Vec<Generation> {
    let share = limits.kv_tokens.0 / limits.max_sequences;
    let sizes = (0..limits.max_sequences).map(|index| (share - 24 - index, 64)).chain([(limits.max_context.0 - 2, 2)]);
    let request = |(prompt, output)| {
        Generation::greedy(std::iter::repeat_with(|| rng.u32(..vocab as u32)).take(prompt).collect(), Tokens(output))
    };
    sizes.map(request).collect()
}

#[test]
fn a_plan_that_fits_is_filled_to_its_last_token() {
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::new(seed, rng);
        let skip = if case.computes { "" } else { "--skip-arithmetic" };
        simulate(&format!("--gpus {} --memory {} {skip}", case.sizing.gpu_count(), case.memory.0), || case.fill(rng));
    }
}
