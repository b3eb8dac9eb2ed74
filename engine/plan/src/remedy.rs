//! Explains a plan that does not fit, and words the settings that do.

use std::fmt;

use crate::fit::Problem;
use crate::{Bytes, Item, Plan, Setting, Terms, Tokens};

/// Which memory is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// One GPU's.
    Device,
    /// The machine's.
    Host,
}

/// Settings that together make the plan fit. It displays as flags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy {
    /// What to change. Under [`HostLimit::Worker`](crate::HostLimit::Worker), host memory is the worker's alone.
    pub settings: Vec<Setting>,
    /// The context that the plan then has.
    pub context: Tokens,
}

/// By how much a plan does not fit, and the remedies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The memory that is too small. If both are, the device.
    pub memory: Memory,
    /// What the smallest allowed plan takes. Under [`HostLimit::Worker`] it leaves the sidecar out.
    pub needed: Bytes,
    /// What there is.
    pub available: Bytes,
    /// The remedies, each enough by itself.
    pub remedies: Vec<Remedy>,
    weights: Bytes,
    cache: Bytes,
    kv_tokens: Tokens,
    states: Bytes,
    slots: usize,
    held_by_others: Bytes,
}

impl Shortfall {
    pub(crate) fn new(problem: &Problem, plan: &Plan) -> Self {
        let (memory, ledger) = match &plan.device {
            Some(device) if !device.fits() => (Memory::Device, device),
            _ => (Memory::Host, &plan.host),
        };
        Self {
            memory,
            needed: problem.limited(ledger),
            available: ledger.budget_bytes - (ledger.total_bytes - problem.limited(ledger)),
            remedies: problem.remedies(plan),
            weights: ledger.item(Item::Weights),
            cache: ledger.item(Item::KvCache),
            kv_tokens: plan.limits.kv_tokens,
            states: ledger.item(Item::States),
            slots: plan.limits.state_slots,
            held_by_others: problem.card.map(|card| card.held_by_others).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { needed, available, weights, cache, kv_tokens, states, slots, .. } = *self;
        let memory = match self.memory {
            Memory::Device => "device",
            Memory::Host => "host",
        };
        write!(f, "needs {needed} of {memory} memory but has {available}, which is {} too little", needed - available)?;
        if weights > Bytes(0) {
            write!(f, " (weights {weights}, KV cache {cache} for {kv_tokens} tokens, ")?;
            if states > Bytes(0) {
                write!(f, "states {states} in {slots} slots, ")?;
            }
            write!(f, "the rest {})", needed - weights - cache - states)?;
        }
        if self.memory == Memory::Device && self.held_by_others > Bytes(0) {
            write!(f, "; other processes hold about {} of the card", self.held_by_others)?;
        }
        Ok(())
    }
}

impl Remedy {
    /// What the reader would write.
    pub fn describe(&self, terms: Terms) -> String {
        self.settings.iter().map(|setting| setting.describe(terms)).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.describe(Terms::Flags))
    }
}
