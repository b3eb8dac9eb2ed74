//! Finds the settings that make a plan fit. Each is planned before it is offered.

use crate::GPU_COUNTS;
use crate::fit::{Problem, USEFUL_CONTEXT, largest};
use crate::sizing::MIN_POSITIONS;
use crate::{
    Bytes, Dtype, GpuInfo, GpuType, HostLimit, Item, Ledger, Plan, Quantization, Remedy, Setting, Sizing, Tokens,
};

impl Problem {
    /// The remedies for `smallest`, which does not fit. Those that cost accuracy come last.
    pub(crate) fn remedies(&self, smallest: &Plan) -> Vec<Remedy> {
        let mut remedies = self.ask_for_less();
        if remedies.is_empty() {
            remedies.extend(self.let_all_be_fitted());
        }
        remedies.extend(self.give_more(smallest));
        remedies.extend(self.share_among_more(smallest));
        remedies.extend(self.remedy(vec![Setting::Quantize(Quantization::Int8)]));
        remedies.extend(self.remedy(vec![Setting::KvDtype(Dtype::Fp8)]));
        remedies
    }

    /// The part of `ledger` that its limit applies to.
    pub(crate) fn limited(&self, ledger: &Ledger) -> Bytes {
        match self.host {
            HostLimit::Worker(_) => ledger.total_bytes - ledger.item(Item::Sidecar),
            _ => ledger.total_bytes,
        }
    }

    fn plan_with(&self, settings: &[Setting]) -> Option<Plan> {
        let (mut sizing, mut host, mut card) = (self.sizing, self.host, self.card);
        for setting in settings {
            match *setting {
                // What was measured of one card says nothing of what several take.
                Setting::Gpus(count) => {
                    (sizing.gpus, card) = (Some(count), card.map(|it| GpuInfo { runtime: None, ..it }))
                }
                Setting::OtherCard(other) => (sizing.gpu_type, sizing.device_memory, card) = (Some(other), None, None),
                Setting::HostMemory(size) if matches!(host, HostLimit::Worker(_)) => host = HostLimit::Worker(size),
                other => sizing.set(other),
            }
        }
        Some(Problem::new(&self.model, &sizing, host, card).ok()?.solve().plan)
    }

    fn remedy(&self, settings: Vec<Setting>) -> Option<Remedy> {
        let plan = self.plan_with(&settings).filter(|plan| plan.fits && !settings.is_empty())?;
        Some(Remedy { settings, context: plan.limits.max_context })
    }

    /// Lowers each of the user's settings, alone, to the largest value that fits.
    fn ask_for_less(&self) -> Vec<Remedy> {
        let Sizing { max_context, max_sequences, max_step_tokens, kv_tokens, kv_dtype, .. } = self.sizing;
        let lower = |least: usize, given: Option<usize>, setting: fn(usize) -> Setting| {
            let value = largest(least, given?, |value| self.remedy(vec![setting(value)]).is_some())?;
            self.remedy(vec![setting(value)])
        };
        let count = |tokens: Option<Tokens>| tokens.map(|tokens| tokens.0);
        let remedies = [
            lower(MIN_POSITIONS, count(max_context), |value| Setting::MaxContext(Tokens(value))),
            lower(count(max_context).unwrap_or(MIN_POSITIONS), count(kv_tokens), |value| {
                Setting::KvTokens(Tokens(value))
            }),
            lower(1, max_sequences, Setting::MaxSequences),
            lower(1, count(max_step_tokens), |value| Setting::MaxStepTokens(Tokens(value))),
            lower(1, self.sizing.adapter_slots, Setting::AdapterSlots),
            kv_dtype.and_then(|_| self.remedy(vec![Setting::KvDtype(Dtype::F16)])),
        ];
        remedies.into_iter().flatten().collect()
    }

    /// Replaces all of the user's limits with the ones that would be fitted.
    fn let_all_be_fitted(&self) -> Option<Remedy> {
        let given = self.sizing;
        let open = Sizing { max_context: None, max_sequences: None, max_step_tokens: None, kv_tokens: None, ..given };
        let fitted = Problem::new(&self.model, &open, self.host, self.card).ok()?.solve().plan.limits;
        let settings = [
            given.max_context.map(|given| Setting::MaxContext(given.min(fitted.max_context))),
            given.max_sequences.map(|given| Setting::MaxSequences(given.min(fitted.max_sequences))),
            given.max_step_tokens.map(|given| Setting::MaxStepTokens(given.min(fitted.max_step_tokens))),
            given.kv_tokens.map(|given| Setting::KvTokens(given.min(fitted.kv_tokens))),
        ];
        self.remedy(settings.into_iter().flatten().collect())
    }

    /// Raises the memories that are short: to the least that fits, and on the host also to all that the model can use.
    fn give_more(&self, smallest: &Plan) -> Vec<Remedy> {
        let too_small = smallest.device.as_ref().filter(|device| !device.fits());
        let device = too_small.and_then(|device| self.more_device_memory(whole(device.total_bytes)));
        if smallest.host.fits() {
            return self.remedy(device.into_iter().collect()).into_iter().collect();
        }
        let unlimited =
            Problem::new(&self.model, &self.sizing, HostLimit::Unknown, self.card).map(|problem| problem.solve().plan);
        let mut sizes: Vec<Bytes> =
            [smallest].into_iter().chain(&unlimited).map(|plan| whole(self.limited(&plan.host))).collect();
        sizes.dedup();
        let with_host = |size| self.remedy(device.into_iter().chain([Setting::HostMemory(size)]).collect());
        sizes.into_iter().filter_map(with_host).collect()
    }

    /// The fewest GPUs that hold it, with the host memory that they take if there is too little.
    fn share_among_more(&self, smallest: &Plan) -> Option<Remedy> {
        smallest.device.as_ref().filter(|device| !device.fits())?;
        GPU_COUNTS.into_iter().filter(|&count| count > self.sizing.gpu_count()).find_map(|count| {
            let more = Setting::Gpus(count);
            let host = Setting::HostMemory(whole(self.limited(&self.plan_with(&[more])?.host)));
            self.remedy(vec![more]).or_else(|| self.remedy(vec![more, host]))
        })
    }

    fn more_device_memory(&self, needed: Bytes) -> Option<Setting> {
        // A larger card may have a faster link, for which NCCL is allowed more.
        let on_larger = self.plan_with(&[Setting::DeviceMemory(needed)]).and_then(|plan| plan.device);
        let needed = on_larger.map_or(needed, |device| needed.max(whole(device.total_bytes)));
        // A card that only just holds the weights is poor advice while there is a larger one.
        let useful = self.sum(self.cache_for(USEFUL_CONTEXT), self.thrift()).plan.device?.total_bytes;
        let smallest_with = |least: Bytes| GpuType::ALL.into_iter().find(|card| card.usable() >= least);
        let known_card_with = |least: Bytes| smallest_with(least.max(useful)).or(smallest_with(least));
        match (self.card, self.sizing.device_memory) {
            // Where other processes fill the card, another of its own size is no advice.
            (Some(card), _) if needed > card.memory - card.held_by_others => {
                known_card_with(needed.max(card.memory + Bytes::mib(1 << 10))).map(Setting::OtherCard)
            }
            (None, None) => Some(known_card_with(needed).map_or(Setting::DeviceMemory(needed), Setting::GpuType)),
            _ => Some(Setting::DeviceMemory(needed)),
        }
    }
}

fn whole(size: Bytes) -> Bytes {
    size.rounded_up(Bytes::mib(1))
}
